/* Ends a communicator's work: finalize, revoke, destroy and abort. */
#include "core/comm/submit.h"

#include "core/rma/window.h"
#include "core/transport/net/net.h"
#include "core/util/backoff.h"

#include <search.h>

/* An abort gives buffered sends this long to arrive. */
#define PATIENCE_IN_ABORT (250 * TUTTI_MILLISECOND)
/* A non-blocking finalize gives them this long, and then goes on in the background. */
#define PATIENCE_IN_FINALIZE TUTTI_MILLISECOND

/* This does not acknowledge a failure, since that would release a stream that the failed kernel holds. */
ncclResult_t tutti_comm_test_gpu(ncclComm_t comm) {
    if (comm->gpu && tutti_deferral_is_running(&comm->deferral))
        return ncclInProgress;
    if (!TUTTI_ON_GPU(comm, has_unfinished_work) && !(comm->gpu && comm->deferral.has_failed))
        return ncclSuccess;
    TUTTI_ON_GPU(comm, collect_failure);
    ncclResult_t result = tutti_health_result(&comm->health);
    if (result)
        tutti_set_last_error(comm->health.message);
    return result ? result : ncclInProgress;
}

/* Waits for the GPU's work, for arrived puts, and for the sends that have been buffered. Returns false if some were
 * lost. */
static bool drain(ncclComm_t comm) {
    TUTTI_ON_GPU(comm, drain);
    tutti_windows_drain(comm->rma);
    return !comm->control.joined ||
           tutti_peers_drain(&comm->peers, tutti_deadline(comm->control.oob.loop.host_timeout));
}

/* Another thread may abort the communicator to end the waits here. */
static ncclResult_t finalize(ncclComm_t comm) {
    ncclResult_t result = tutti_context_acquire(&comm->context);
    if (!result) {
        drain(comm);
        result = tutti_health_report(&comm->health);
        comm->finalized = !result;
        tutti_context_release(&comm->context);
    }
    return result;
}

static void finish_finalize(struct tutti_group_task *task, ncclResult_t *result) {
    if (!*result)
        *result = finalize(task->comm);
}

static ncclResult_t finalize_in_background(ncclComm_t comm) {
    struct tutti_group *group = tutti_group_enter();
    struct tutti_group_task *task = tutti_group_allocate(group, sizeof *task);
    if (task)
        *task = (struct tutti_group_task){.comm = comm, .finish = finish_finalize};
    return tutti_group_leave(task ? tutti_group_add_task(group, task) : ncclSystemError);
}

static bool has_work_left(ncclComm_t comm) {
    const int64_t deadline = tutti_now() + PATIENCE_IN_FINALIZE;
    bool has_work = comm->queue.pending || comm->rma->device || TUTTI_ON_GPU(comm, has_unfinished_work);
    for (int i = 0; i < TUTTI_ENGINES && !has_work; i++)
        has_work = comm->peers.engines[i] && !tutti_engine_drain(comm->peers.engines[i], deadline);
    return has_work;
}

ncclResult_t tutti_comm_finalize(ncclComm_t comm) {
    if (comm->finalized || comm->revoked)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommFinalize: the communicator has been %s",
                          comm->revoked ? "revoked" : "finalized already");
    if (comm->options.blocking)
        tutti_host_queue_drain(&comm->queue);
    ncclResult_t result = tutti_comm_check_alive(comm, "ncclCommFinalize");
    if (result)
        return result;
    return !comm->options.blocking && has_work_left(comm) ? finalize_in_background(comm) : finalize(comm);
}

/* Ends the calls on all ranks, because the program has asked for that. */
static void interrupt(ncclComm_t comm, const char *deed) {
    tutti_health_acknowledge(&comm->health);
    tutti_comm_fail_if_any_died(comm);
    tutti_health_fail(&comm->health, ncclRemoteError, "%s", deed);
    comm->context.interrupted = true;
}

ncclResult_t tutti_comm_revoke(ncclComm_t comm) {
    struct tutti_backoff backoff = {0};
    tutti_deferral_disown(&comm->deferral);
    interrupt(comm, "revoked the communicator");
    while (comm->context.busy && !comm->context.ended && !tutti_deferral_is_running(&comm->deferral))
        tutti_backoff_wait(&backoff, true);
    comm->revoked = true;
    return tutti_deferral_is_running(&comm->deferral) ? ncclInProgress : ncclSuccess;
}

static void clear_registry(struct tutti_registry *registry) {
    for (struct tutti_region *region; (region = (struct tutti_region *)registry->ranges.root); free(region))
        tutti_registry_remove(registry, region);
}

/* The caller has set `busy`, and leaves it set. A group that still names the communicator finds it failed. */
static void close_comm(ncclComm_t comm) {
    struct tutti_backoff backoff = {0};
    comm->context.ended = true;
    while (comm->keepers)
        tutti_backoff_wait(&backoff, true);
    comm->magic = 0;
    tutti_host_queue_stop(&comm->queue);
    tutti_rma_stop(comm->rma);
    TUTTI_ON_GPU(comm, stop);
    tutti_control_stop(&comm->control);
    if (comm->control.aborts)
        interrupt(comm, "aborted the communicator");
    tutti_health_fail(&comm->health, ncclInvalidUsage, "the communicator was destroyed before its group ended");
    tutti_root_stop(comm->control.root);
    comm->options.ras->close(comm);
    tutti_peers_close(&comm->peers);
    tutti_trace_close(comm->context.trace);
    comm->context.trace = NULL;
    tutti_control_close(&comm->control);
    clear_registry(&comm->registry);
    tutti_network_close(&comm->network);
    TUTTI_ON_GPU(comm, close);
    tutti_comm_unref(comm);
}

/* This is the last chance to tell the program that a call which returned success did not do its work. A failure on
 * another rank, after this rank's work was done, is not reported. */
static ncclResult_t report_unseen_failure(ncclComm_t comm) {
    bool is_affected = tutti_health_result(&comm->health) == ncclInvalidUsage || comm->queue.has_unseen_failure ||
                       comm->deferral.has_failed || TUTTI_ON_GPU(comm, has_unfinished_work);
    return is_affected && !comm->health.acknowledged ? tutti_health_report(&comm->health) : ncclSuccess;
}

static ncclResult_t destroy(ncclComm_t comm) {
    struct tutti_context *context = &comm->context;
    if (tutti_deferral_is_running(&comm->deferral))
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommDestroy: the communicator has a call in progress. Poll "
                                               "ncclCommGetAsyncError until it has ended, or call ncclCommAbort");
    comm->keepers++;
    tutti_host_queue_drain(&comm->queue);
    bool has_failed = context->ended || tutti_comm_state(comm);
    ncclResult_t result = has_failed && !context->ended ? report_unseen_failure(comm) : ncclSuccess;
    tutti_comm_allow_close(comm);
    if (has_failed) {
        tutti_comm_abort(comm);
        return result;
    }
    if (atomic_exchange(&context->busy, true))
        return TUTTI_FAIL(ncclInvalidUsage,
                          "ncclCommDestroy: another thread has a call on the communicator. ncclCommAbort ends that");
    result = drain(comm) ? report_unseen_failure(comm) : tutti_health_report(&comm->health);
    /* Another thread may have ended that wait with an abort, and is then the one to close. */
    if (atomic_exchange(&context->ended, true))
        tutti_context_release(context);
    else
        close_comm(comm);
    return result;
}

/* Another thread may abort the communicator meanwhile, and so give up the program's reference. */
ncclResult_t tutti_comm_destroy(ncclComm_t comm) {
    comm->references++;
    ncclResult_t result = destroy(comm);
    tutti_comm_unref(comm); /* NOLINT(clang-analyzer-unix.Malloc): it does not count references */
    return result;
}

/* If there is no call to end, an abort only says goodbye, so that the peers can still finish their calls. */
void tutti_comm_abort(ncclComm_t comm) {
    struct tutti_backoff backoff = {0};
    if (atomic_exchange(&comm->context.ended, true))
        return;
    bool was_busy = atomic_exchange(&comm->context.busy, true);
    comm->control.aborts = true;
    if (was_busy || comm->left_peers_waiting || tutti_comm_state(comm) || TUTTI_ON_GPU(comm, has_unfinished_work))
        interrupt(comm, "aborted the communicator");
    else
        tutti_peers_drain(&comm->peers, tutti_now() + PATIENCE_IN_ABORT);
    while (was_busy && atomic_exchange(&comm->context.busy, true))
        tutti_backoff_wait(&backoff, true);
    close_comm(comm);
}

/* A group's operations point to the back ends, which therefore last as long as the struct. */
void tutti_comm_unref(ncclComm_t comm) {
    if (--comm->references)
        return;
    tutti_profiler_free(comm->context.profiler);
    TUTTI_ON_GPU(comm, free);
    if (comm->host)
        comm->host->table->free(comm->host);
    if (comm->rma)
        comm->rma->backend.table->free(&comm->rma->backend);
    tutti_topology_free(&comm->topology);
    tutti_topology_free(&comm->gpu_topology);
    tdestroy(comm->operators, free);
    tutti_settings_free(&comm->settings);
    free(comm->ras);
    free(comm->control.lost);
    free(comm);
}
