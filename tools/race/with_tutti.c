#include "tools/race/library.h"

#include <tutti.h>

#include <err.h>
#include <stdlib.h>

static ncclComm_t comm;

static void check(ncclResult_t result) {
    if (result != ncclSuccess)
        errx(EXIT_FAILURE, "%s: %s", ncclGetErrorString(result), ncclGetLastError(NULL));
}

void library_join(int *rank, int *ranks) {
    check(tuttiCommInitFromEnv(&comm));
    check(ncclCommUserRank(comm, rank));
    check(ncclCommCount(comm, ranks));
}

void library_leave(void) {
    check(ncclCommDestroy(comm));
}

void *library_allocate(size_t bytes) {
    void *memory;
    check(tuttiMemAllocHost(&memory, bytes));
    return memory;
}

void library_call(const struct call *call) {
    switch (call->collective) {
    case ALL_REDUCE:
        check(ncclAllReduce(call->input, call->output, call->count, ncclFloat32, ncclSum, comm, NULL));
        break;
    case REDUCE_SCATTER:
        check(ncclReduceScatter(call->input, call->output, call->count, ncclFloat32, ncclSum, comm, NULL));
        break;
    case ALL_GATHER:
        check(ncclAllGather(call->input, call->output, call->count, ncclFloat32, comm, NULL));
        break;
    case BROADCAST:
        check(ncclBcast(call->output, call->count, ncclFloat32, call->root, comm, NULL));
        break;
    default:
        check(ncclAllToAll(call->input, call->output, call->count, ncclFloat32, comm, NULL));
    }
}

/* A finished call leaves nothing queued. */
void library_progress(void) {
}
