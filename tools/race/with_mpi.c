/* MPI's default error handler ends the job, so no result needs checking. */
#include "tools/race/library.h"

#include <mpi.h>

void library_join(int *rank, int *ranks) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, rank);
    MPI_Comm_size(MPI_COMM_WORLD, ranks);
}

void library_leave(void) {
    MPI_Finalize();
}

void *library_allocate(size_t bytes) {
    void *memory;
    MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &memory);
    return memory;
}

void library_call(const struct call *call) {
    int count = (int)call->count;
    switch (call->collective) {
    case ALL_REDUCE:
        MPI_Allreduce(call->input, call->output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case REDUCE_SCATTER:
        MPI_Reduce_scatter_block(call->input, call->output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
    case ALL_GATHER:
        MPI_Allgather(call->input, count, MPI_FLOAT, call->output, count, MPI_FLOAT, MPI_COMM_WORLD);
        break;
    case BROADCAST:
        MPI_Bcast(call->output, count, MPI_FLOAT, call->root, MPI_COMM_WORLD);
        break;
    default:
        MPI_Alltoall(call->input, count, MPI_FLOAT, call->output, count, MPI_FLOAT, MPI_COMM_WORLD);
    }
}

void library_progress(void) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}
