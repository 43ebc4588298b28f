/* The context is the part of a communicator that the back ends and the scheduler use. The communicator owns it. */
#ifndef TUTTI_BACKEND_CONTEXT_H
#define TUTTI_BACKEND_CONTEXT_H

#include "core/backend/trace.h"
#include "core/transport/peers.h"

struct tutti_context {
    struct tutti_peers *peers;
    struct tutti_health *health;
    const struct tutti_settings *settings;
    struct tutti_control *control;
    struct tutti_trace *trace;       /* or null */
    struct tutti_profiler *profiler; /* or null */
    bool is_observed;                /* by either of those */
    bool oversubscribed;             /* more ranks may run on this rank's CPUs than there are CPUs */
    atomic_bool busy;                /* a thread is running calls on the communicator, or it is closed */
    atomic_bool ended;               /* the program's reference to the communicator is gone, or going */
    atomic_bool interrupted;         /* another thread waits for the scheduler to let go of the communicator */
    /* These three belong to the scheduler that is running the communicator's operations. */
    bool is_scheduled;
    TAILQ_ENTRY(tutti_context) in_scheduler;
    struct tutti_waits waits;
    struct tutti_call_log call_log;
};

/* Gives the calling thread sole use of a healthy communicator, until tutti_context_release. It never waits. */
static inline ncclResult_t tutti_context_acquire(struct tutti_context *context) {
    bool was_busy = atomic_exchange_explicit(&context->busy, true, memory_order_acquire);
    if (!tutti_health_result(context->health))
        return !was_busy        ? ncclSuccess
               : context->ended ? TUTTI_FAIL(ncclRemoteError, "another thread has aborted the communicator")
                                : TUTTI_FAIL(ncclInvalidUsage, "two threads are using one communicator at once");
    ncclResult_t result = tutti_health_report(context->health);
    if (!was_busy)
        atomic_store_explicit(&context->busy, false, memory_order_release);
    return result;
}

static inline void tutti_context_release(struct tutti_context *context) {
    atomic_store_explicit(&context->busy, false, memory_order_release);
}

/* Tells the watchdog of waits that have become long. Null says that they are over. */
static inline void tutti_context_set_waits(struct tutti_context *context, enum tutti_waiter waiter,
                                           const struct tutti_waits *waits) {
    if (tutti_call_log_set_waits(&context->call_log, waiter, waits))
        tutti_doorbell_ring(context->control->oob.loop.doorbell);
}

#endif
