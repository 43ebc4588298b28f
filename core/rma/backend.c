/* The table through which the scheduler runs one-sided operations. A communicator's run in the order of the calls. */
#include "core/rma/device.h"

#include "plugins/common/descriptor.h"

#include <sys/mman.h>

static struct tutti_rma *rma_of(const struct tutti_operation *operation) {
    return (struct tutti_rma *)operation->backend;
}

static size_t number_of(const struct tutti_rma *rma, const ncclWaitSignalDesc_t *descriptor) {
    return tutti_signal_number(rma, descriptor->peer, descriptor->ctx, descriptor->sigIdx);
}

static struct tutti_operation **find_queue(struct tutti_operation *operation) {
    return &rma_of(operation)->last_call;
}

/* Only a rank that has a control connection with a peer is sure to hear that it has left. */
static void greet(struct tutti_rma *rma, int rank) {
    if (rank != rma->peers->oob->rank && !atomic_exchange(&rma->links[rank].has_greeted, true))
        tutti_oob_post(rma->peers->oob, rank, TUTTI_HELLO, NULL, 0);
}

/* All ranks launch a group's collectives, sends and receives first, so that none has a wait ahead of those. */
static bool has_launched_others(const struct tutti_batch *batch) {
    TUTTI_FOR_EACH (other, &batch->operations, in_batch)
        if (other->on_gpu && !other->finished && !tutti_is_one_sided(other->call.collective))
            return false;
    return true;
}

/* A direct put to a rank that has left would seem to succeed. */
static bool launch(struct tutti_rma *rma, const struct tutti_operation *operation) {
    const struct tutti_peer *target = operation->sends ? rma->peers->by_rank[operation->peer] : NULL;
    const struct tutti_signature call = tutti_operation_signature(operation);
    if (target && target->has_left)
        tutti_peer_fail_for_leaving(target, &call);
    if (tutti_health_result(rma->health) || !tutti_rma_start_device(rma))
        return false;
    const ncclResult_t result = rma->device_table->launch(rma->device, operation);
    if (result)
        tutti_health_escalate(rma->health, result);
    return !result;
}

/* A call on the host must not overtake the kernels of earlier calls. */
static bool may_start(const struct tutti_rma *rma, const struct tutti_operation *operation) {
    struct tutti_batch *batch = operation->batch;
    if (!operation->on_gpu)
        return !rma->last_ticket || rma->device_table->has_ended(rma->device, rma->last_ticket);
    if (batch->is_hurried && rma->device_table->needs_thread(rma, operation)) {
        batch->needs_thread = true;
        return false;
    }
    return batch->is_launched = batch->is_launched || has_launched_others(batch);
}

static enum tutti_progress start(struct tutti_rma *rma, struct tutti_operation *operation) {
    struct tutti_rma_call *call = operation->argument;
    if (!may_start(rma, operation))
        return TUTTI_IDLE;
    if (!tutti_rma_start(rma))
        return TUTTI_FAILED;
    operation->started = true;
    greet(rma, operation->peer);
    for (int i = 0; i < call->descriptor_count; i++)
        greet(rma, call->descriptors[i].peer);
    if (operation->on_gpu) {
        if (!launch(rma, operation))
            return TUTTI_FAILED;
        rma->last_ticket = tutti_max(rma->last_ticket, call->ticket);
        operation->finished = !call->awaits_gpu;
        return TUTTI_MOVED;
    }
    for (const ncclWaitSignalDesc_t *wait = call->descriptors; wait < call->descriptors + call->descriptor_count;
         wait++)
        *tutti_shared_word(&tutti_signal_at(rma, number_of(rma, wait))->awaited_by_host) += (uint64_t)wait->opCnt;
    if (operation->sends) {
        pthread_mutex_lock(&rma->lock);
        const bool was_idle = TAILQ_EMPTY(&rma->active);
        tutti_rma_send(rma, operation->peer, &call->put);
        pthread_mutex_unlock(&rma->lock);
        if (was_idle)
            tutti_rma_wake(rma);
    }
    return TUTTI_MOVED;
}

static bool has_finished(const struct tutti_rma *rma, const struct tutti_operation *operation) {
    struct tutti_rma_call *call = operation->argument;
    if (operation->on_gpu)
        return rma->device_table->has_ended(rma->device, call->ticket);
    while (call->satisfied < call->descriptor_count &&
           !tutti_signal_is_awaited(tutti_signal_at(rma, number_of(rma, &call->descriptors[call->satisfied]))))
        call->satisfied++;
    return operation->sends ? call->put.is_sent : call->satisfied == call->descriptor_count;
}

/* The calling thread moves the data itself, since the RMA thread may be asleep. */
static enum tutti_progress advance(struct tutti_operation *operation) {
    struct tutti_rma *rma = rma_of(operation);
    const struct tutti_rma_call *call = operation->argument;
    if (!operation->started)
        return start(rma, operation);
    if ((operation->finished = has_finished(rma, operation)) || pthread_mutex_trylock(&rma->lock) != 0)
        return TUTTI_IDLE;
    /* Other peers' traffic is no progress of a wait, which must still time out. */
    const bool moved = tutti_rma_advance(rma) &&
                       (operation->sends || rma->links[call->descriptors[call->satisfied].peer].receives_data);
    for (int i = call->satisfied; !operation->on_gpu && i < call->descriptor_count; i++)
        tutti_rma_check_wait(rma, number_of(rma, &call->descriptors[i]));
    pthread_mutex_unlock(&rma->lock);
    operation->finished = has_finished(rma, operation);
    return moved ? TUTTI_MOVED : TUTTI_IDLE;
}

static void list_waits(struct tutti_operation *operation, struct tutti_waits *waits) {
    const struct tutti_rma *rma = rma_of(operation);
    const struct tutti_rma_call *call = operation->argument;
    if (!operation->started || operation->on_gpu)
        return;
    if (operation->sends)
        tutti_waits_add(waits, tutti_operation_entry(operation, operation->peer, true));
    for (int i = call->satisfied; i < call->descriptor_count; i++)
        if (tutti_signal_is_awaited(tutti_signal_at(rma, number_of(rma, &call->descriptors[i]))))
            tutti_waits_add(waits, tutti_operation_entry(operation, call->descriptors[i].peer, false));
}

static void defer(struct tutti_operation *operation) {
    const struct tutti_rma *rma = rma_of(operation);
    const ncclResult_t result =
        operation->on_gpu && !operation->started ? rma->device_table->defer(rma, operation) : ncclSuccess;
    if (result)
        tutti_health_escalate(rma->health, result);
}

static void abandon(struct tutti_backend *backend) {
    struct tutti_rma *rma = (struct tutti_rma *)backend;
    pthread_mutex_lock(&rma->lock);
    tutti_rma_advance(rma);
    pthread_mutex_unlock(&rma->lock);
}

static void free_rma(struct tutti_backend *backend) {
    struct tutti_rma *rma = (struct tutti_rma *)backend;
    if (rma->board) {
        munmap(rma->board, rma->board_bytes);
        tutti_fd_close(rma->board_fd);
    }
    free(rma->links);
    free(rma);
}

ncclResult_t tutti_rma_create(struct tutti_context *context, int contexts, int signals, struct tutti_backend *gpu,
                              const struct tutti_rma_device_table *device_table, struct tutti_rma **created) {
    static const struct tutti_backend_table table = {.free = free_rma,
                                                     .find_queue = find_queue,
                                                     .advance = advance,
                                                     .list_waits = list_waits,
                                                     .abandon = abandon,
                                                     .defer = defer};
    struct tutti_rma *rma = *created = malloc(sizeof *rma);
    if (!rma)
        return TUTTI_OUT_OF_MEMORY("a communicator");
    *rma = (struct tutti_rma){{&table, context, .device = -1},
                              context->peers,
                              context->health,
                              contexts,
                              signals,
                              device_table ? gpu : NULL,
                              device_table,
                              .wake_lock = PTHREAD_MUTEX_INITIALIZER,
                              .woken = PTHREAD_COND_INITIALIZER,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .active = TAILQ_HEAD_INITIALIZER(rma->active),
                              .deferred = TAILQ_HEAD_INITIALIZER(rma->deferred)};
    tutti_control_add_service(context->control, &tutti_rma_service, rma);
    return ncclSuccess;
}

/* With windows of both kinds or of neither, the program may count on either meaning of a null stream, and gets both. */
void tutti_rma_adopt(struct tutti_rma *rma, struct tutti_operation *operation) {
    const bool has_host_windows = rma->window_counts[false], has_gpu_windows = rma->window_counts[true];
    operation->backend = &rma->backend;
    if (operation->stream || operation->input)
        return;
    operation->on_gpu = rma->gpu && (has_gpu_windows || !has_host_windows);
    ((struct tutti_rma_call *)operation->argument)->awaits_gpu = has_host_windows == has_gpu_windows;
}
