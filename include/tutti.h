/* This header declares what Tutti offers beyond RCCL's API. */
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

/* The options apply to one communicator, and to those made from it. Start from TUTTI_OPTIONS_INITIALIZER. */
typedef struct tuttiOptions {
    size_t size;
    int timeout;  /* seconds, in place of TUTTI_TIMEOUT; 0 for no limit, and -1 to keep the setting */
    int hostOnly; /* 1: the communicator opens no GPU, and treats all buffers as ordinary host memory */
    int blocking; /* 1: its calls block, whatever NCCL_COMM_BLOCKING says */
} tuttiOptions_t;

#define TUTTI_OPTIONS_INITIALIZER                                                                                      \
    { sizeof(tuttiOptions_t), -1, 0, 0 }

/* These are tuttiCommInitFromEnv and ncclCommInitRank with options. `options` may be null. */
ncclResult_t tuttiCommInitFromEnvOptions(ncclComm_t *comm, const tuttiOptions_t *options);
ncclResult_t tuttiCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                               const tuttiOptions_t *options);

/* Changes this rank's timeout for the communicator's calls, in seconds, or 0 for no limit. A call that is waiting
 * already has the whole new time. Any thread may call it. Communicators made from this one inherit it. */
ncclResult_t tuttiCommSetTimeout(ncclComm_t comm, int seconds);

typedef struct tuttiRequest *tuttiRequest_t;
/* A callback runs on the queue's thread or, for an empty group, at once on the caller's. It must not block, and may
 * call no function of the library except ncclGetLastError. */
typedef void (*tuttiCallback_t)(void *context, ncclResult_t result);

/* Ends a group like ncclGroupEnd, but hands it to its communicator's host queue and does not wait for peers. The group
 * may hold only one communicator's calls on host buffers. The buffers belong to the queue until the group has finished.
 * The groups in a queue advance together, as the calls of one group do. `request` and `callback` may be null. After an
 * error there is no request, and the callback does not run. A later call that cannot be queued, such as a split, first
 * waits for the queue to empty. */
ncclResult_t tuttiGroupEndQueued(tuttiRequest_t *request, tuttiCallback_t callback, void *context);
/* Returns ncclInProgress, or the group's result once it has finished. */
ncclResult_t tuttiRequestTest(tuttiRequest_t request);
/* The same, but first waits for the group, for up to about this long. Several threads may do so at once. */
ncclResult_t tuttiRequestTestWithin(tuttiRequest_t request, unsigned milliseconds);
/* Waits for the group, frees the request, and returns the result. The communicator may have been destroyed already. */
ncclResult_t tuttiRequestWait(tuttiRequest_t request);

/* Counts a collective that this rank does not make, as the library counts one with a bad argument. A binding that
 * checks arguments itself calls this, so that the peers' call cannot be paired with this rank's next. */
ncclResult_t tuttiCommRejectCollective(ncclComm_t comm);

#define TUTTI_ANY_SOURCE (-1)

/* These are ncclSend and ncclRecv with a tag, for host buffers. A tag is not negative, and 0 is that of ncclSend and
 * ncclRecv. Messages with one sender and one tag arrive in order, and others may be received in any order. A message
 * goes to the earliest receive that can take it. A receive's `peer` may be TUTTI_ANY_SOURCE, which means any other
 * rank. `source` may be null. It gets the sender's rank before the call or its group is complete. */
ncclResult_t tuttiSendTagged(const void *buffer, size_t count, ncclDataType_t type, int peer, int tag, ncclComm_t comm);
ncclResult_t tuttiRecvTagged(void *buffer, size_t count, ncclDataType_t type, int peer, int tag, int *source,
                             ncclComm_t comm);

/* Allocates page-aligned host memory that ranks on the same host access without a copy. Free it with ncclMemFree. */
ncclResult_t tuttiMemAllocHost(void **ptr, size_t size);

/* Lists, in rising order, the ranks that have died or no longer have the communicator. All surviving ranks must call
 * it, and all get the same list. `ranks` must have room for all of comm's ranks. The call waits for a rank that is only
 * stopped. */
ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int *ranks, int *count);

/* With this flag, which all its callers must pass, ncclCommShrink succeeds even if the excluded ranks may still be
 * running, as behind a broken link. Without the flag, only a majority of the ranks may shrink in that case. */
#define TUTTI_SHRINK_MINORITY 0x100

/* Returns the state of this rank's work on GPU streams: ncclSuccess if it is done, ncclInProgress, or the failure that
 * has cut it short. Any thread may call it. Unlike ncclCommGetAsyncError, it does not release a stream that is held
 * after a failure. The replay of a graph counts only once it has failed. */
ncclResult_t tuttiCommTestGpu(ncclComm_t comm);

/* Sets what this rank's messages and `tutti status` call the communicator, and each of its ranks. `jobRanks` has, by
 * rank, the numbers that the ranks have in the whole job. A null pointer keeps what there is. It is not collective. */
ncclResult_t tuttiCommSetNames(ncclComm_t comm, const char *name, const int *jobRanks);

/* Gives every rank's recent calls and current waits, as JSON text that the caller must free(). It is not collective:
 * any thread may call it, even while a call hangs or after a failure. A rank that does not answer within a second is
 * shown as silent. */
ncclResult_t tuttiCommDump(ncclComm_t comm, char **json);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
