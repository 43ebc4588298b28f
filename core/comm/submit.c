#include "core/comm/submit.h"

#include "core/comm/execution.h"
#include "core/comm/request.h"
#include "core/sched/scheduler.h"

static _Thread_local struct {
    int depth;
    struct tutti_group group;
    ncclResult_t rejection; /* the first */
    char reason[TUTTI_MESSAGE_BYTES];
} current;

ncclResult_t tutti_place_call(const char *function, ncclComm_t comm, struct tutti_operation *operation) {
    if (!comm->gpu && operation->stream)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: the stream must be null, since the communicator has no GPU. NCCL_DEBUG=INFO shows why",
                          function);
    operation->backend = comm->host;
    operation->skipped = comm->skips_empty_calls && !operation->call.count &&
                         operation->call.collective != TUTTI_ALL_TO_ALL_V &&
                         !tutti_is_one_sided(operation->call.collective);
    return operation->skipped ? ncclSuccess : TUTTI_ON_GPU(comm, place, function, operation);
}

ncclResult_t tutti_submit(ncclComm_t comm, struct tutti_operation *operation, ncclResult_t verdict) {
    if (current.depth ||
        (!verdict && (comm->context.is_observed || comm->queue.pending || tutti_is_with_self(operation, comm->rank)))) {
        struct tutti_group *group = tutti_group_enter();
        return tutti_group_leave(verdict ? verdict : tutti_group_add(group, comm, operation));
    }
    ncclResult_t result = verdict ? verdict : tutti_context_acquire(&comm->context);
    if (result)
        return result;
    if (!comm->options.blocking)
        return tutti_execute_without_blocking(comm, operation);
    struct tutti_batch batch = {.operations = TAILQ_HEAD_INITIALIZER(batch.operations)};
    TAILQ_INSERT_TAIL(&batch.operations, operation, in_batch);
    result = tutti_batch_run(&batch);
    tutti_context_release(&comm->context);
    return result;
}

bool tutti_submit_repetition(ncclComm_t comm, struct tutti_plain_call *call) {
    if (!tutti_comm_is_plainly_ready(comm) || current.depth || comm->gpu || comm->context.is_observed ||
        comm->queue.pending || atomic_exchange_explicit(&comm->context.busy, true, memory_order_acquire))
        return false;
    const bool has_run =
        !tutti_health_result(&comm->health) && /* or the last owner may have closed the connections just now */
        comm->host->table->repeat(comm->host, call, atomic_load_explicit(&comm->sequence, memory_order_relaxed) + 1);
    if (has_run)
        tutti_comm_next_sequence(comm);
    tutti_context_release(&comm->context);
    return has_run;
}

struct tutti_group *tutti_group_enter(void) {
    if (!current.depth++)
        tutti_group_init(&current.group);
    return &current.group;
}

ncclResult_t tutti_group_leave(ncclResult_t result) {
    if (result && !current.rejection) {
        current.rejection = result;
        snprintf(current.reason, sizeof current.reason, "%s", tutti_last_error());
    }
    if (--current.depth)
        return result;
    if (!current.rejection)
        return tutti_execute_group(&current.group);
    result = current.rejection;
    current.rejection = ncclSuccess;
    tutti_group_discard(&current.group, result, current.reason);
    tutti_set_last_error(current.reason);
    return result;
}

bool tutti_group_is_open(void) {
    return current.depth;
}

int tutti_group_depth(void) {
    return current.depth;
}

ncclResult_t tutti_group_leave_queued(tuttiRequest_t *request, tuttiCallback_t callback, void *context) {
    const char *obstacle = current.depth > 1 ? "is inside another" : tutti_request_find_obstacle(&current.group);
    if (current.rejection || obstacle)
        return tutti_group_leave(current.rejection
                                     ? current.rejection
                                     : TUTTI_FAIL(ncclInvalidArgument, "tuttiGroupEndQueued: the group %s", obstacle));
    current.depth = 0;
    return tutti_request_submit(&current.group, request, callback, context);
}

ncclResult_t tutti_group_leave_simulated(float *microseconds) {
    if (current.depth == 1 && !current.rejection)
        *microseconds = (float)tutti_group_simulate(&current.group);
    return tutti_group_leave(ncclSuccess);
}
