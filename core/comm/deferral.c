#include "core/comm/comm.h"

#include <sched.h>

static bool is_caller(const struct tutti_deferral *deferral) {
    const pthread_t caller = deferral->caller;
    return caller && pthread_equal(caller, pthread_self());
}

void tutti_deferral_begin(struct tutti_deferral *deferral) {
    deferral->caller = pthread_self();
    deferral->is_running = true;
}

void tutti_deferral_end(struct tutti_deferral *deferral, ncclResult_t result, bool used_host_buffers) {
    deferral->has_failed = result != ncclSuccess;
    deferral->needs_poll = used_host_buffers;
    deferral->is_running = false;
}

bool tutti_deferral_recheck(const struct tutti_deferral *deferral) {
    tutti_lock(TUTTI_LOCK_PENDING);
    const bool is_running = deferral->is_running;
    tutti_unlock(TUTTI_LOCK_PENDING);
    return is_running;
}

ncclResult_t tutti_deferral_poll(ncclComm_t comm) {
    struct tutti_deferral *deferral = &comm->deferral;
    const ncclResult_t state = tutti_comm_state(comm);
    if (state == ncclInProgress) {
        TUTTI_ON_GPU(comm, serve_caller);
        sched_yield(); /* the background thread may share this thread's only CPU */
        return state;
    }
    if (deferral->needs_poll)
        deferral->needs_poll = false;
    /* A revoked communicator's state is ncclSuccess, which must not pass for the result of the call. */
    if (deferral->has_failed && is_caller(deferral) && atomic_exchange(&deferral->has_failed, false))
        return tutti_health_result(&comm->health);
    return state;
}

void tutti_deferral_disown(struct tutti_deferral *deferral) {
    if (is_caller(deferral))
        deferral->caller = 0;
}
