#include "tests/support/puts.h"

#include "core/comm/comm.h"
#include "tests/support/fences.h"
#include "tests/support/random.h"

#include <stdlib.h>
#include <string.h>

enum { GUARD = 256, MOST_PUTS = 3 };

static void copy(void *to, const void *from, size_t size) {
    if (on_gpu)
        gpu_copy(to, from, size);
    else
        memcpy(to, from, size);
}

static ncclResult_t finish(ncclComm_t comm, ncclResult_t result) {
    return result || !on_gpu ? result : await_gpu(comm);
}

ncclResult_t open_test_window(struct test_window *window, ncclComm_t comm, size_t size) {
    const size_t whole = GUARD + size + GUARD;
    char *buffer = on_gpu ? gpu_allocate(whole) : malloc(whole), *expected = calloc(1, whole);
    *window = (struct test_window){comm, .size = size, .start = buffer + GUARD, .expected = expected + GUARD};
    if (on_gpu)
        window->source = gpu_allocate(size);
    else
        assert_ok(tuttiMemAllocHost((void **)&window->source, size));
    copy(buffer, expected, whole);
    assert_ok(ncclCommUserRank(comm, &window->rank));
    assert_ok(ncclCommCount(comm, &window->nranks));
    return ncclCommWindowRegister(comm, window->start, size, &window->handle, NCCL_WIN_COLL_SYMMETRIC);
}

void free_test_window(struct test_window *window) {
    if (window->handle)
        assert_ok(ncclCommWindowDeregister(window->comm, window->handle));
    assert_ok(ncclMemFree(window->source));
    if (on_gpu)
        hip(hipFree, window->start - GUARD);
    else
        free(window->start - GUARD);
    free(window->expected - GUARD);
}

void check_test_window(const struct test_window *window) {
    const size_t whole = GUARD + window->size + GUARD;
    char *found = malloc(whole);
    copy(found, window->start - GUARD, whole);
    const bool is_right = memcmp(found, window->expected - GUARD, whole) == 0;
    free(found);
    if (!is_right)
        fail_msg("rank %d's window has " WRONG_VALUE, window->rank);
}

ncclResult_t put_bytes(const struct test_window *window, int peer, size_t offset, size_t size, char value) {
    char *bytes = memset(malloc(size + 1), value, size);
    copy(window->source, bytes, size);
    free(bytes);
    return finish(window->comm, ncclPutSignal(window->source, size, ncclInt8, peer, window->handle, offset, 0, 0, 0,
                                              window->comm, gpu_stream));
}

ncclResult_t wait_for_signals(ncclComm_t comm, int peer, int count) {
    return finish(comm, ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = count, .peer = peer}, comm, gpu_stream));
}

static char *draw_source(size_t size, uint64_t seed, int rank) {
    char *bytes = malloc(size + sizeof seed);
    seed += (uint64_t)rank;
    for (size_t done = 0; done < size; done += sizeof seed)
        memcpy(bytes + done, &(uint64_t){random_bits(&seed)}, sizeof seed);
    return bytes;
}

/* Later puts overwrite earlier ones. The last signal tells the origin that the window has been checked. */
ncclResult_t try_puts(struct test_window *window, uint64_t seed) {
    ncclComm_t comm = window->comm;
    const int next = (window->rank + 1) % window->nranks, last = (window->rank + window->nranks - 1) % window->nranks;
    char *own = draw_source(window->size, seed, window->rank), *coming = draw_source(window->size, seed, last);
    const int count = 1 + (int)random_below(&seed, MOST_PUTS);
    const bool is_grouped = random_below(&seed, 2);
    copy(window->source, own, window->size);
    ncclResult_t result = is_grouped ? ncclGroupStart() : ncclSuccess;
    for (int i = 0; i < count && !result; i++) {
        const size_t mask = ~(((size_t)1 << 2 * random_below(&seed, 3)) - 1); /* aligned to 1, 4 or 16 */
        const size_t size = random_below(&seed, window->size + 1) >> 8 * random_below(&seed, 3);
        const size_t from = random_below(&seed, window->size - size + 1) & mask;
        const size_t to = random_below(&seed, window->size - size + 1) & mask;
        memcpy(window->expected + to, coming + from, size);
        result =
            ncclPutSignal(window->source + from, size, ncclInt8, next, window->handle, to, 0, 0, 0, comm, gpu_stream);
    }
    result = result ?: ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = count, .peer = last}, comm, gpu_stream);
    result = finish(comm, is_grouped ? ncclGroupEnd() : result);
    free(own);
    free(coming);
    if (result || comm->revoked) /* which shows no error, though its kernels were stopped */
        return result ?: ncclInvalidUsage;
    check_test_window(window);
    return ncclSignal(last, 0, 0, 0, comm, gpu_stream) ?: wait_for_signals(comm, next, 1);
}
