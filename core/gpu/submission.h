/* A submission is the GPU operations of one batch, which may belong to several communicators. It opens all the
 * connections that they need, and then launches one kernel on each GPU. The first operation's communicator is the
 * leader, and lists all the communicators as members. */
#ifndef TUTTI_GPU_SUBMISSION_H
#define TUTTI_GPU_SUBMISSION_H

#include "core/backend/backend.h"

#define TUTTI_CAPTURE_CHANGED                                                                                          \
    "a stream's capture began or ended while a call on it was in progress. Poll ncclCommGetAsyncError first"

TAILQ_HEAD(tutti_gpu_list, tutti_gpu);

/* A rank's part in a submission. It belongs to the thread that runs calls. While the rank is `pending` (colocated.h), a
 * colocated rank's thread may also launch it. */
struct tutti_submission {
    struct tutti_gpu *leader; /* null between submissions */
    struct tutti_operations operations;
    TAILQ_ENTRY(tutti_gpu) in_submission, in_launch;
    bool launched;
    /* These describe a submission that the program's thread has left to a background thread. */
    bool is_deferred;
    bool needs_caller;         /* it uses the caller's per-thread stream, which no other thread can name */
    atomic_bool awaits_caller; /* the caller may launch it now. It changes under TUTTI_LOCK_COLOCATED. */
    pthread_t caller;
    uint64_t capture;  /* its first stream's, at the call */
    int64_t exit_time; /* tutti_exit_time, at the call */
    /* Only the leader uses these. */
    struct tutti_gpu_list members;
    bool has_colocated, is_prepared, is_launching;
};

/* These are entries of the back end's table. An operation is finished once it has been launched. */
enum tutti_progress tutti_submission_advance(struct tutti_operation *operation);
void tutti_submission_list_waits(struct tutti_operation *operation, struct tutti_waits *waits);
void tutti_submission_abandon(struct tutti_backend *backend);
void tutti_submission_defer(struct tutti_operation *operation);
void tutti_submission_serve_caller(struct tutti_backend *backend);

#endif
