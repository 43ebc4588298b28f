/* One rank of a checked all-to-all, made as the collective or as a group of sends and receives. The buffers are on a
 * GPU if a HIP runtime is preloaded. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>

enum { CALLS = 2, COPY_ANY_WAY = 4 };

static int (*hip_allocate)(void **, size_t), (*hip_wait)(hipStream_t);
static int (*hip_copy)(void *, const void *, size_t, int, hipStream_t);
static hipStream_t stream;

static void require(bool holds, const char *what) {
    if (holds)
        return;
    fprintf(stderr, "%s: %s\n", what, ncclGetLastError(NULL));
    exit(1);
}

static void find_gpu(void) {
    int (*create_stream)(hipStream_t *, unsigned) = dlsym(RTLD_DEFAULT, "hipStreamCreateWithFlags");
    hip_allocate = dlsym(RTLD_DEFAULT, "hipMalloc");
    hip_copy = dlsym(RTLD_DEFAULT, "hipMemcpyAsync");
    hip_wait = dlsym(RTLD_DEFAULT, "hipStreamSynchronize");
    require(!create_stream || create_stream(&stream, 0) == 0, "cannot make a stream");
}

static char *allocate(size_t size) {
    void *memory = stream ? NULL : malloc(size);
    require(stream ? hip_allocate(&memory, size) == 0 : memory != NULL, "cannot allocate a buffer");
    return memory;
}

static void copy(void *to, const void *from, size_t size) {
    if (stream)
        require(hip_copy(to, from, size, COPY_ANY_WAY, stream) == 0 && hip_wait(stream) == 0, "cannot copy");
    else
        memcpy(to, from, size);
}

static ncclResult_t send_to_all(const char *input, char *output, size_t block, int nranks, ncclComm_t comm) {
    ncclResult_t result = ncclGroupStart();
    for (int peer = 0; peer < nranks && !result; peer++)
        result = ncclSend(input + (size_t)peer * block, block, ncclInt8, peer, comm, stream)
                     ?: ncclRecv(output + (size_t)peer * block, block, ncclInt8, peer, comm, stream);
    return ncclGroupEnd() ?: result;
}

int main(int argc, char **argv) {
    size_t block = argc == 3 ? strtoul(argv[2], NULL, 10) : 0;
    if (!block) {
        fputs("usage: fabric_exchange collective|sends BYTES_FOR_EACH_PEER\n", stderr);
        return 2;
    }
    ncclComm_t comm;
    int rank = 0, nranks = 0;
    find_gpu();
    require(!tuttiCommInitFromEnv(&comm) && !ncclCommUserRank(comm, &rank) && !ncclCommCount(comm, &nranks),
            "cannot join");
    static char *input, *output, *seen; /* last as long as the process */
    input = allocate(block * (size_t)nranks);
    output = allocate(block * (size_t)nranks);
    seen = malloc(block);
    require(seen != NULL, "cannot allocate a buffer");
    for (int call = 0; call < CALLS; call++) {
        for (int peer = 0; peer < nranks; peer++)
            copy(input + (size_t)peer * block, memset(seen, 3 * rank + peer + call, block), block);
        require(!(strcmp(argv[1], "sends") == 0 ? send_to_all(input, output, block, nranks, comm)
                                                : ncclAllToAll(input, output, block, ncclInt8, comm, stream)),
                "the call failed");
        for (int peer = 0; peer < nranks; peer++) {
            copy(seen, output + (size_t)peer * block, block);
            require(*seen == (char)(3 * peer + rank + call) && memcmp(seen, seen + 1, block - 1) == 0, "wrong bytes");
        }
    }
    require(!ncclCommDestroy(comm), "cannot destroy the communicator");
    return 0;
}
