/* One-sided traffic for tests. Buffers are on the thread's GPU if it has entered one, and otherwise on the host. */
#ifndef TUTTI_TESTS_PUTS_H
#define TUTTI_TESTS_PUTS_H

#include "tests/support/gpu.h"

/* A window with guard bytes around it, a source of the same size, and what the rank expects to find in the window. */
struct test_window {
    ncclComm_t comm;
    ncclWindow_t handle;
    int rank, nranks;
    size_t size;
    char *start, *source, *expected;
};

/* The window starts as zeros. After an error, it can only be freed. */
ncclResult_t open_test_window(struct test_window *window, ncclComm_t comm, size_t size);
/* Deregisters it, unless `handle` is null. */
void free_test_window(struct test_window *window);
/* Fails the test unless the window has the expected bytes, and the guards are untouched. */
void check_test_window(const struct test_window *window);

/* These wait for the GPU. The first puts `size` bytes of one value. */
ncclResult_t put_bytes(const struct test_window *window, int peer, size_t offset, size_t size, char value);
ncclResult_t wait_for_signals(ncclComm_t comm, int peer, int count);
/* Every rank makes random puts to the next, and checks those of the one before. All pass the same seed. */
ncclResult_t try_puts(struct test_window *window, uint64_t seed);

#endif
