/* A call on a non-blocking communicator that cannot finish at once is deferred: it returns ncclInProgress, and goes on
 * in the background. This module tracks that call until the program has polled for its end. A communicator has at most
 * one. Making a communicator does not count as one. */
#ifndef TUTTI_COMM_DEFERRAL_H
#define TUTTI_COMM_DEFERRAL_H

#include "core/backend/operation.h"

struct tutti_deferral {
    atomic_bool is_running;           /* it is cleared under TUTTI_LOCK_PENDING, with the communicator's `pending` */
    atomic_bool needs_poll;           /* it used host buffers, and the program has yet to see that it has ended */
    atomic_bool has_failed;           /* and its caller has not been told */
    _Atomic pthread_t caller;         /* 0 once that thread has revoked the communicator */
    struct tutti_operation operation; /* a call outside a group runs here, so that it can outlive its stack frame */
};

/* The calling thread calls the first. The caller of the second holds TUTTI_LOCK_PENDING. */
void tutti_deferral_begin(struct tutti_deferral *deferral);
void tutti_deferral_end(struct tutti_deferral *deferral, ncclResult_t result, bool used_host_buffers);
/* A group ends for all its communicators at once, so a call that seems to be running is checked under the lock. */
bool tutti_deferral_recheck(const struct tutti_deferral *deferral);
static inline bool tutti_deferral_is_running(const struct tutti_deferral *deferral) {
    return deferral->is_running && tutti_deferral_recheck(deferral);
}

/* Returns the communicator's state, for a poll by the program. */
ncclResult_t tutti_deferral_poll(ncclComm_t comm);
/* A thread that revokes its own call is not told that the call has failed. */
void tutti_deferral_disown(struct tutti_deferral *deferral);

#endif
