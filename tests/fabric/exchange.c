/* One rank of a checked all-to-all, made as the collective or as a group of sends and receives. The buffers are on a
 * GPU if a HIP runtime is preloaded. The network's buffers get the sizes that they have in a larger job. It prints the
 * bytes that the rank holds for its transfers. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "core/transport/net/engine.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

/* The split is a barrier that opens no connection. */
static void size_for(ncclComm_t comm, int nranks) {
    struct tutti_topology large = comm->topology;
    ncclComm_t none;
    large.nranks = nranks;
    tutti_topology_price(&large, &comm->settings, large.rails.slowest_rank,
                         comm->control.oob.peer_infos->nics.latency_us);
    comm->topology.sizes = comm->gpu_topology.sizes = comm->host->plans.topology.sizes = large.sizes;
    if (comm->gpu)
        comm->gpu->plans.topology.sizes = large.sizes;
    require(!ncclCommSplit(comm, NCCL_SPLIT_NOCOLOR, 0, &none, NULL), "cannot meet");
}

static size_t pool_bytes(const struct tutti_pool *pool) {
    return pool->slot_count * pool->slot_bytes;
}

/* None of this memory is freed before the communicator is. */
static size_t count_held(ncclComm_t comm) {
    const struct tutti_gpu *gpu = stream ? (const struct tutti_gpu *)comm->gpu : NULL;
    struct tutti_engine *engine = comm->peers.engines[gpu != NULL];
    size_t bytes = 0;
    pthread_mutex_lock(&engine->lock);
    TUTTI_FOR_EACH (net, &engine->nets, node)
        bytes += sizeof *net + net->slots.region.size;
    for (int i = 0; i < 2 * TUTTI_CONN_KINDS; i++)
        bytes += pool_bytes(&engine->pools[i / 2][i % 2]);
    pthread_mutex_unlock(&engine->lock);
    for (int i = 0; gpu && i < 4; i++) {
        const struct tutti_staging *ring = gpu->staging.rings[i / 2][i % 2];
        bytes += (ring ? ring->slab.memory.region.size : 0) + (i < 2 ? pool_bytes(&gpu->staging.pools[i]) : 0);
    }
    for (int i = 0; gpu && i < gpu->connections.open_count; i++)
        bytes += gpu->connections.open[i]->own ? gpu->connections.open[i]->own->size : 0;
    return bytes + (gpu && gpu->program.workspace ? gpu->program.workspace->size : 0);
}

int main(int argc, char **argv) {
    size_t block = argc == 4 ? strtoul(argv[2], NULL, 10) : 0;
    if (!block) {
        fputs("usage: fabric_exchange collective|sends BYTES_FOR_EACH_PEER RANKS_TO_SIZE_FOR\n", stderr);
        return 2;
    }
    ncclComm_t comm;
    int rank = 0, nranks = 0;
    find_gpu();
    require(!tuttiCommInitFromEnv(&comm) && !ncclCommUserRank(comm, &rank) && !ncclCommCount(comm, &nranks),
            "cannot join");
    size_for(comm, (int)strtol(argv[3], NULL, 10));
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
    printf("%zu\n", count_held(comm));
    require(!ncclCommDestroy(comm), "cannot destroy the communicator");
    return 0;
}
