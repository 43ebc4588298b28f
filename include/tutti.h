/* What Tutti offers beyond RCCL's API. */
#ifndef TUTTI_H
#define TUTTI_H

#include "rccl/rccl.h"

#define TUTTI_VERSION "0.1.0"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Joins the job that srun, mpirun, mpiexec, torchrun or `tutti run` has started. A process that no launcher started is
 * a job of one rank. ncclCommUserRank and ncclCommCount then give the rank and the size. */
ncclResult_t tuttiCommInitFromEnv(ncclComm_t *comm);

/* For one communicator, and those that are made from it. Start from TUTTI_OPTIONS_INITIALIZER. */
typedef struct tuttiOptions {
    size_t size;
    int timeout;  /* seconds, in place of TUTTI_TIMEOUT; 0 for no limit, and -1 to keep the setting */
    int hostOnly; /* 1: it opens no GPU, and takes all buffers for ordinary host memory */
} tuttiOptions_t;

#define TUTTI_OPTIONS_INITIALIZER                                                                                      \
    { sizeof(tuttiOptions_t), -1, 0 }

/* tuttiCommInitFromEnv and ncclCommInitRank with options, which may be null. */
ncclResult_t tuttiCommInitFromEnvOptions(ncclComm_t *comm, const tuttiOptions_t *options);
ncclResult_t tuttiCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                               const tuttiOptions_t *options);

typedef struct tuttiRequest *tuttiRequest_t;
/* Runs on the queue's thread, or for an empty group at once. It must not wait, nor call the library but for
 * ncclGetLastError. */
typedef void (*tuttiCallback_t)(void *context, ncclResult_t result);

/* In place of ncclGroupEnd: hands the group to its communicator's host queue, and returns at once. The group must be
 * of one communicator's calls on host buffers, which belong to the queue until the group has ended. Groups in a queue
 * advance together, as the calls of one group do. `request` and `callback` may be null, and an error here means that
 * there is neither. A later call that could not be queued itself, such as a split, first waits for the queue. */
ncclResult_t tuttiGroupEndQueued(tuttiRequest_t *request, tuttiCallback_t callback, void *context);
/* Gives ncclInProgress, or the group's result. */
ncclResult_t tuttiRequestTest(tuttiRequest_t request);
/* Waits, gives the group's result, and frees the request. It may come after the communicator's end. */
ncclResult_t tuttiRequestWait(tuttiRequest_t request);

/* Page-aligned host memory that ranks on the same host reach in place. Free it with ncclMemFree. */
ncclResult_t tuttiMemAllocHost(void **ptr, size_t size);

/* Gives every rank that is still there the same list, in rising order, of those that have died or no longer have the
 * communicator. All of them call it, and `ranks` has room for all of comm's. A rank that is only stopped is waited for.
 */
ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int *ranks, int *count);

/* A flag for ncclCommShrink, which all its ranks pass. They go on even if the excluded ranks may be going on too, as
 * behind a broken link. Without it, only a majority may. */
#define TUTTI_SHRINK_MINORITY 0x100

/* Says how this rank's work on GPU streams stands: ncclSuccess if it is done, ncclInProgress, or the failure that has
 * cut it short. Any thread may ask. Unlike ncclCommGetAsyncError, it leaves a stream held after a failure. A graph's
 * replay counts only once it has failed. */
ncclResult_t tuttiCommTestGpu(ncclComm_t comm);

/* Every rank's recent calls and present waits, as JSON text for the caller to free(). Any thread of one rank may call
 * it, also while a call hangs or after a failure. A rank that does not answer within a second is shown as silent. */
ncclResult_t tuttiCommDump(ncclComm_t comm, char **json);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
