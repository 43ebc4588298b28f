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

static void all_reduce_pieces(const struct call *call) {
    size_t count = call->count / call->pieces;
    if (call->grouped)
        check(ncclGroupStart());
    for (size_t first = 0; first < call->count; first += count)
        check(ncclAllReduce((float *)call->input + first, (float *)call->output + first, count, ncclFloat32, ncclSum,
                            comm, NULL));
    if (call->grouped)
        check(ncclGroupEnd());
}

static void all_reduce_queued(const struct call *call) {
    tuttiRequest_t request;
    check(ncclGroupStart());
    check(ncclAllReduce(call->input, call->output, call->count, ncclFloat32, ncclSum, comm, NULL));
    check(tuttiGroupEndQueued(&request, NULL, NULL));
    check(tuttiRequestWait(request));
}

void library_call(const struct call *call) {
    static const ncclDataType_t types[] = {[FLOAT32] = ncclFloat32, [BFLOAT16] = ncclBfloat16, [FLOAT16] = ncclFloat16};
    switch (call->collective) {
    case ALL_REDUCE:
        if (call->pieces)
            all_reduce_pieces(call);
        else if (call->queued)
            all_reduce_queued(call);
        else
            check(ncclAllReduce(call->input, call->output, call->count, types[call->element], ncclSum, comm, NULL));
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
