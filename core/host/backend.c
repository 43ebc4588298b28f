/* The host back end's table. A collective goes to the executor, and a plain send or receive is one transfer. A
 * message with a tag or any source goes to the matcher. */
#include "core/host/backend.h"

#include "core/host/fast_path.h"
#include "core/host/matcher.h"
#include "core/mem/allocation.h"
#include "core/transport/connection.h"

#include <sys/mman.h>

const struct tutti_cpu_kernels *tutti_choose_cpu_kernels(const struct tutti_settings *settings) {
    const char *wanted = tutti_cpu_kernel_choices[settings->cpu_kernels];
    const struct tutti_cpu_kernels *kernels;
    for (int index = 0; (kernels = tutti_cpu_kernels_at(index)); index++)
        if (!settings->cpu_kernels || strcmp(kernels->name, wanted) == 0)
            break;
    return kernels;
}

static ncclResult_t create(struct tutti_context *context, int device, int max_ctas, struct tutti_backend **created) {
    const struct tutti_cpu_kernels *kernels = tutti_choose_cpu_kernels(context->settings);
    if (!kernels) {
        char offered[64] = "";
        for (int index = 0; tutti_cpu_kernels_at(index); index++)
            tutti_append(offered, sizeof offered, ", %s", tutti_cpu_kernels_at(index)->name);
        return TUTTI_FAIL(ncclInvalidArgument, "TUTTI_CPU_KERNELS=%s cannot run on this CPU, which accepts: auto%s",
                          tutti_cpu_kernel_choices[context->settings->cpu_kernels], offered);
    }
    struct tutti_executor *executor = calloc(1, sizeof *executor);
    if (!executor)
        return TUTTI_OUT_OF_MEMORY("a communicator");
    executor->backend = (struct tutti_backend){&tutti_host_backend, context, .device = -1};
    executor->peers = context->peers;
    executor->kernels = kernels;
    *created = &executor->backend;
    return ncclSuccess;
}

static void free_executor(struct tutti_backend *backend) {
    struct tutti_executor *executor = (struct tutti_executor *)backend;
    void *owned[] = {executor->transfers,    executor->tasks,   executor->inputs,       executor->scalars,
                     executor->is_announced, executor->scratch, executor->overlap_copy, executor->last_messages};
    for (size_t i = 0; i < TUTTI_LENGTH(owned); i++)
        free(owned[i]);
    tutti_shortcuts_free(executor->shortcuts);
    tutti_matcher_free(executor->matcher);
    tutti_workers_free(executor->workers);
    tutti_plan_cache_free(&backend->plans);
    free(executor);
}

static ncclResult_t free_buffer(void *start, bool *is_known) {
    *is_known = tutti_memory_free(start);
    return ncclSuccess;
}

/* A communicator's collectives keep their order, and so do the messages on one connection. */
static struct tutti_operation **find_queue(struct tutti_operation *operation) {
    struct tutti_executor *executor = tutti_executor_of(operation);
    const struct tutti_oob *oob = executor->peers->oob;
    if (tutti_is_collective(operation))
        return &executor->last_collective;
    if (operation->peer == oob->rank)
        return NULL;
    if (!executor->last_messages &&
        !(executor->last_messages = calloc((size_t)oob->nranks, sizeof *executor->last_messages)))
        tutti_health_fail(oob->health, ncclSystemError, "out of memory for the queues of messages");
    struct tutti_peer *peer = executor->last_messages ? tutti_peers_get(executor->peers, operation->peer) : NULL;
    operation->transfer.conn = peer ? &peer->conns[TUTTI_SEND_RECV_CONN][operation->sends] : NULL;
    return peer ? &executor->last_messages[operation->peer][operation->sends] : NULL;
}

void tutti_describe_message(struct tutti_operation *operation) {
    operation->transfer.envelope = (struct tutti_envelope){tutti_operation_signature(operation), operation->given_type};
    operation->transfer.data = operation->sends ? (char *)operation->input : operation->output;
    operation->transfer.size = tutti_count_bytes(operation);
}

/* Only a plain message with another rank has a connection, so one test keeps all others off its path. */
static bool is_plain(const struct tutti_operation *message) {
    return message->transfer.conn;
}

__attribute__((noinline)) static enum tutti_progress start_other_message(struct tutti_operation *message) {
    const bool is_matchers = message->call.op || message->is_held;
    if (message->peer != message->backend->plans.rank)
        return is_matchers ? tutti_matcher_start(message) : TUTTI_FAILED; /* find_queue has run out of memory */
    if (message->call.count)
        memmove(message->output, message->input, tutti_count_bytes(message));
    message->finished = true;
    return TUTTI_MOVED;
}

static enum tutti_progress start(struct tutti_operation *operation) {
    bool oversubscribed = operation->backend->context->oversubscribed;
    operation->started = true;
    if (operation->prepare)
        operation->prepare(operation->argument);
    if (tutti_is_collective(operation))
        return tutti_executor_start(tutti_executor_of(operation), operation);
    if (!is_plain(operation))
        return start_other_message(operation);
    tutti_describe_message(operation);
    /* The batch's last send on the connection waits for them all. */
    operation->transfer.detaches = operation->successor && operation->successor->batch == operation->batch;
    operation->transfer.load = oversubscribed ? TUTTI_SENDER_OVERLOADED : TUTTI_SENDER_FREE;
    operation->transfer.idle = operation->is_alone && !oversubscribed;
    return TUTTI_MOVED;
}

static enum tutti_progress advance(struct tutti_operation *operation) {
    if (!operation->started)
        return start(operation);
    if (tutti_is_collective(operation))
        return tutti_executor_advance(tutti_executor_of(operation));
    if (!is_plain(operation))
        return tutti_matcher_advance(operation);
    const struct tutti_connection *conn = operation->transfer.conn;
    if (operation->successor && !operation->sends && conn->transport && conn->via == TUTTI_VIA_NET)
        tutti_look_ahead_of_message(operation);
    enum tutti_progress progress = tutti_transfer_advance(&operation->transfer);
    operation->finished = operation->transfer.finished;
    return progress;
}

/* Returns the operation's next transfer that waits for its peer, or null. `last` is null for the first. */
static const struct tutti_transfer *find_waiting(const struct tutti_operation *operation,
                                                 const struct tutti_transfer *last) {
    const struct tutti_executor *executor = tutti_executor_of(operation);
    const bool is_collective = tutti_is_collective(operation);
    const struct tutti_transfer *first = is_collective ? executor->transfers : &operation->transfer;
    const struct tutti_transfer *end = first + (is_collective ? executor->transfer_count : 1);
    for (const struct tutti_transfer *transfer = last ? last + 1 : first; transfer < end; transfer++)
        if (!transfer->finished && !transfer->viewed && !transfer->is_held_up)
            return transfer;
    return NULL;
}

static void list_waits(struct tutti_operation *operation, struct tutti_waits *waits) {
    if (!tutti_is_collective(operation) && !is_plain(operation)) {
        tutti_matcher_list_waits(operation, waits);
        return;
    }
    for (const struct tutti_transfer *transfer = NULL; (transfer = find_waiting(operation, transfer));)
        tutti_waits_add(waits, tutti_operation_entry(operation, transfer->conn->peer->rank, transfer->conn->sends));
}

static void list_wakers(struct tutti_operation *operation, struct tutti_wakers *wakers) {
    if (!tutti_is_collective(operation) && !is_plain(operation)) {
        tutti_matcher_list_wakers(operation, wakers);
        return;
    }
    for (const struct tutti_transfer *transfer = NULL; (transfer = find_waiting(operation, transfer));)
        if (!tutti_transfer_must_wait(transfer))
            tutti_transfer_list_wakers(transfer, wakers);
}

static void abandon(struct tutti_backend *backend) {
    struct tutti_executor *executor = (struct tutti_executor *)backend;
    if (!executor->is_abandoned)
        tutti_peers_abandon(executor->peers, TUTTI_HOST_ENGINE);
    executor->is_abandoned = true;
}

/* The allocator may keep what is freed, so the pages are dropped first. */
static ncclResult_t release_memory(struct tutti_backend *backend, enum tutti_suspend_step step) {
    struct tutti_executor *executor = (struct tutti_executor *)backend;
    tutti_memory_advise(executor->scratch, executor->scratch_size, MADV_DONTNEED);
    free(executor->scratch);
    executor->scratch = NULL;
    executor->scratch_size = 0;
    tutti_peers_trim(executor->peers);
    return ncclSuccess;
}

const struct tutti_backend_table tutti_host_backend = {
    .create = create,
    .free = free_executor,
    .allocate_buffer = tutti_memory_allocate,
    .free_buffer = free_buffer,
    .take_suspend_step = release_memory,
    .try_at_once = tutti_try_fast_path,
    .repeat = tutti_repeat_on_fast_path,
    .find_queue = find_queue,
    .advance = advance,
    .list_waits = list_waits,
    .list_wakers = list_wakers,
    .abandon = abandon,
};
