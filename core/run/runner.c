#include "core/run/runner.h"

#include "core/run/fast_path.h"
#include "core/run/trace.h"
#include "core/transport/connection.h"
#include "core/util/system.h"

/* A wait shorter than this is no cause to look for trouble. */
#define SUSPICIOUS_WAIT (200 * TUTTI_MICROSECOND)
/* Of a longer one the control thread is told, and again at this interval. */
#define LONG_WAIT (100 * TUTTI_MILLISECOND)
#define WORK_AFTER_FAILURE (100 * TUTTI_MILLISECOND)

static bool is_collective(const struct tutti_operation *operation) {
    return operation->call.collective != TUTTI_SEND_RECV;
}

static bool is_with_self(const struct tutti_operation *operation) {
    return tutti_is_with_self(operation, operation->executor->plans.rank);
}

static size_t message_bytes(const struct tutti_operation *operation) {
    return operation->call.count << tutti_type_log2(operation->call.type);
}

/* The earlier of the two carries out the copy. */
static ncclResult_t pair(struct tutti_operation *first, struct tutti_operation *second) {
    struct tutti_signature one = tutti_operation_signature(first), other = tutti_operation_signature(second);
    if (!tutti_signatures_match(&one, &other))
        return TUTTI_FAIL(ncclInvalidUsage, "rank %d's send to itself and its receive differ: %s and %s", first->peer,
                          tutti_signature_describe(&one).text, tutti_signature_describe(&other).text);
    if (first->sends) {
        first->output = second->output;
        first->memories.output = second->memories.output;
    } else {
        first->input = second->input;
        first->memories.input = second->memories.input;
    }
    second->finished = true;
    return ncclSuccess;
}

static void enter_in_call_log(struct tutti_operation *operation) {
    struct tutti_peers *peers = operation->executor->peers;
    struct tutti_peer *peer =
        is_collective(operation) || is_with_self(operation) ? NULL : tutti_peers_get(peers, operation->peer);
    if (peer)
        operation->sequence = ++peer->conns[TUTTI_P2P_CONN][operation->sends].messages;
    if ((peer || is_collective(operation)) && !operation->in_call_log)
        tutti_call_log_add(&peers->call_log, tutti_operation_entry(operation, operation->peer, operation->sends));
}

/* Null for an operation that waits for no other, or if memory ran out. */
static struct tutti_operation **find_queue(struct tutti_operation *operation) {
    if (operation->agent || operation->skipped)
        return NULL;
    if (is_collective(operation))
        return &operation->executor->last_queued;
    struct tutti_peer *peer =
        is_with_self(operation) ? NULL : tutti_peers_get(operation->executor->peers, operation->peer);
    operation->transfer.conn = peer ? &peer->conns[TUTTI_P2P_CONN][operation->sends] : NULL;
    return peer ? &operation->transfer.conn->last_queued : NULL;
}

/* Chains each operation to the one that it must follow, and returns those that follow none. */
static struct tutti_operation *line_up(struct tutti_operation *operations) {
    struct tutti_operation *active = NULL, **end = &active;
    for (struct tutti_operation *operation = operations; operation; operation = operation->next) {
        struct tutti_operation **queue = find_queue(operation);
        if (queue && *queue) {
            (*queue)->successor = operation;
        } else if (!operation->finished) {
            *end = operation;
            end = &operation->next_active;
        }
        if (queue && operation->next)
            *queue = operation;
    }
    for (struct tutti_operation *operation = operations; operation && operations->next; operation = operation->next) {
        struct tutti_operation **queue = find_queue(operation);
        if (queue)
            *queue = NULL;
    }
    return active;
}

static enum tutti_progress start(struct tutti_operation *operation) {
    operation->started = true;
    if (operation->prepare)
        operation->prepare(operation);
    if (is_collective(operation))
        return tutti_executor_start(operation->executor, operation);
    if (is_with_self(operation)) {
        if (operation->call.count)
            memmove(operation->output, operation->input, message_bytes(operation));
        operation->finished = true;
        return TUTTI_MOVED;
    }
    operation->transfer.envelope.signature = tutti_operation_signature(operation);
    operation->transfer.data = operation->sends ? (char *)operation->input : operation->output;
    operation->transfer.load = operation->executor->oversubscribed ? TUTTI_SENDER_OVERLOADED : TUTTI_SENDER_FREE;
    operation->transfer.size = message_bytes(operation);
    return TUTTI_MOVED;
}

static enum tutti_progress advance(struct tutti_operation *operation) {
    if (operation->agent)
        return operation->agent->advance(operation->agent, operation);
    if (!operation->started)
        return start(operation);
    if (is_collective(operation))
        return tutti_executor_advance(operation->executor);
    enum tutti_progress progress =
        operation->transfer.conn ? tutti_transfer_advance(&operation->transfer) : TUTTI_FAILED;
    operation->finished = operation->transfer.finished;
    return progress;
}

static void list_waits(struct tutti_operation *operation, struct tutti_waits *waits) {
    const struct tutti_executor *executor = operation->executor;
    if (operation->agent) {
        operation->agent->list_waits(operation->agent, operation, waits);
        return;
    }
    struct tutti_transfer *transfers = is_collective(operation) ? executor->transfers : &operation->transfer;
    int count = is_collective(operation) ? executor->transfer_count : 1;
    for (struct tutti_transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        if (!transfer->finished && !transfer->viewed)
            tutti_waits_add(waits, tutti_operation_entry(operation, transfer->conn->peer->rank, transfer->conn->sends));
    }
}

/* Links each executor's active operations. Then is_first_of_executor must be asked about each, in order. */
static void link_by_executor(struct tutti_operation *active) {
    for (struct tutti_operation *operation = active; operation; operation = operation->next_active) {
        operation->next_of_executor = NULL;
        if (operation->executor->last_seen)
            operation->executor->last_seen->next_of_executor = operation;
        operation->executor->last_seen = operation;
    }
}

static bool is_first_of_executor(const struct tutti_operation *operation) {
    bool is_first = operation->executor->last_seen;
    operation->executor->last_seen = NULL;
    return is_first;
}

static void tell_controls(struct tutti_operation *active, int64_t since) {
    link_by_executor(active);
    for (struct tutti_operation *first = active; first; first = first->next_active) {
        if (!is_first_of_executor(first))
            continue;
        struct tutti_waits waits = {.since = since};
        for (struct tutti_operation *operation = first; operation; operation = operation->next_of_executor)
            list_waits(operation, &waits);
        tutti_peers_set_waits(first->executor->peers, TUTTI_CALLER, &waits);
    }
}

static void stop_waiting(const struct tutti_operation *all, struct tutti_waiting *waiting) {
    for (const struct tutti_operation *operation = all; operation && waiting->told_after;
         operation = operation->next_executors)
        tutti_peers_set_waits(operation->executor->peers, TUTTI_CALLER, NULL);
    *waiting = (struct tutti_waiting){0};
}

/* Returns an operation whose communicator has failed, or null. Health is heeded only when nothing moves, so that data
 * which has arrived is still used. */
static const struct tutti_operation *wait_for_peers(const struct tutti_operation *all, struct tutti_operation *active,
                                                    struct tutti_waiting *waiting) {
    waiting->backoff.sharers = (int)active->executor->plans.topology.ranks_per_cpu;
    int64_t waited = tutti_backoff_wait(&waiting->backoff, active->executor->oversubscribed);
    if (waited >= waiting->told_after + LONG_WAIT) {
        waiting->told_after = waited;
        tell_controls(active, waiting->backoff.since);
    }
    for (struct tutti_operation *operation = active; operation; operation = operation->next_active) {
        if (tutti_health_result(operation->executor->health))
            return operation;
    }
    for (const struct tutti_operation *operation = all; operation && waited >= SUSPICIOUS_WAIT;
         operation = operation->next_executors)
        if (operation->executor->recalled)
            return operation;
    return NULL;
}

__attribute__((cold)) static ncclResult_t give_up(struct tutti_operation *active, struct tutti_health *cause) {
    for (const struct tutti_operation *operation = active; operation; operation = operation->next_active)
        tutti_health_fail(operation->executor->health, tutti_health_result(cause),
                          "a group was cut short by another of its communicators: %s", cause->message);
    link_by_executor(active);
    for (const struct tutti_operation *operation = active; operation; operation = operation->next_active)
        if (is_first_of_executor(operation))
            tutti_peers_abandon(operation->executor->peers);
    return tutti_health_report(cause);
}

/* Data that has arrived is used for a while after a failure, but a long call between other ranks must end too. */
static const struct tutti_operation *find_lasting_failure(const struct tutti_operation *active, int64_t *seen_at) {
    while (active && !tutti_health_result(active->executor->health))
        active = active->next_active;
    if (active && !*seen_at)
        *seen_at = tutti_now();
    return active && tutti_now() - *seen_at > WORK_AFTER_FAILURE ? active : NULL;
}

ncclResult_t tutti_pair_with_self(struct tutti_operation *messages) {
    struct tutti_operation *unpaired[2] = {messages, messages}; /* no receive, and no send, before these is */
    for (struct tutti_operation *first = messages; first; first = first->next_with_self) {
        if (first->finished)
            continue;
        struct tutti_operation *second = unpaired[!first->sends];
        while (second && second->sends == first->sends)
            second = second->next_with_self;
        if (!second)
            return TUTTI_FAIL(ncclInvalidUsage, "rank %d %s itself, which needs the matching %s in the same group",
                              first->peer, first->sends ? "sends to" : "receives from",
                              first->sends ? "ncclRecv" : "ncclSend");
        ncclResult_t result = pair(first, second);
        if (result)
            return result;
        unpaired[first->sends] = first->next_with_self;
        unpaired[second->sends] = second->next_with_self;
    }
    return ncclSuccess;
}

/* Gives the place of an operation that has finished to its successor. */
static void retire(struct tutti_operation **link) {
    struct tutti_operation *operation = *link;
    if (operation->successor)
        operation->successor->next_active = operation->next_active;
    *link = operation->successor ? operation->successor : operation->next_active;
}

static void note_end(struct tutti_flow *flow, struct tutti_operation *operation) {
    struct tutti_operation **queue = operation->is_queued ? find_queue(operation) : NULL;
    if (queue && *queue == operation)
        *queue = NULL;
    operation->next_active = NULL;
    *(flow->ended ? &flow->last_ended->next_active : &flow->ended) = operation;
    flow->last_ended = operation;
}

/* Advances each active operation once, or waits a little. Gives one whose communicator has failed, or null. */
static const struct tutti_operation *take_turn(struct tutti_flow *flow) {
    bool moved = false;
    for (struct tutti_operation **link = &flow->active, *operation; (operation = *link);) {
        enum tutti_progress progress = advance(operation);
        if (progress == TUTTI_FAILED)
            return operation;
        moved |= progress == TUTTI_MOVED || operation->finished;
        if (operation->finished) {
            retire(link);
            note_end(flow, operation);
        } else {
            link = &operation->next_active;
        }
    }
    if (!moved && flow->active)
        return wait_for_peers(flow->all, flow->active, &flow->waiting);
    stop_waiting(flow->all, &flow->waiting);
    return find_lasting_failure(flow->active, &flow->failure_seen_at);
}

/* Links the first operation of each executor by `next_executors`. */
static void link_executors(struct tutti_operation *operations) {
    struct tutti_operation *last = operations;
    operations->executor->last_seen = operations;
    for (struct tutti_operation *operation = operations->next; operation; operation = operation->next)
        if (!operation->executor->last_seen)
            last = last->next_executors = operation->executor->last_seen = operation;
    for (const struct tutti_operation *operation = operations; operation; operation = operation->next_executors)
        operation->executor->last_seen = NULL;
}

static ncclResult_t run(struct tutti_operation *operations) {
    if (operations && !operations->next && !operations->agent && tutti_try_fast_path(operations))
        return ncclSuccess;
    for (struct tutti_operation *operation = operations; operation; operation = operation->next) {
        enter_in_call_log(operation);
        operation->finished |= operation->skipped;
    }
    if (operations && operations->next)
        link_executors(operations);
    struct tutti_flow flow = {.all = operations, .active = line_up(operations)};
    if (flow.active && !flow.active->next_active)
        flow.active->transfer.idle = !flow.active->executor->oversubscribed;
    while (flow.active) {
        const struct tutti_operation *failed = take_turn(&flow);
        if (failed)
            return give_up(flow.active, failed->executor->health);
    }
    return ncclSuccess;
}

__attribute__((cold)) static ncclResult_t run_traced(struct tutti_operation *operations) {
    int64_t start = tutti_real_time();
    ncclResult_t result = run(operations);
    int64_t end = tutti_real_time();
    for (const struct tutti_operation *operation = operations; operation; operation = operation->next)
        if (operation->executor->trace)
            tutti_trace_add(operation->executor->trace,
                            tutti_operation_entry(operation, operation->peer, operation->sends), start, end, result);
    return result;
}

ncclResult_t tutti_run(struct tutti_operation *operations) {
    return operations && operations->executor->trace ? run_traced(operations) : run(operations);
}

void tutti_flow_add(struct tutti_flow *flow, struct tutti_operation *operations) {
    struct tutti_operation **end = flow->active_end ? flow->active_end : &flow->active;
    for (struct tutti_operation *operation = operations; operation; operation = operation->next) {
        bool has_failed = tutti_health_result(operation->executor->health);
        if (!has_failed)
            enter_in_call_log(operation);
        operation->finished |= operation->skipped;
        if (has_failed || operation->finished) {
            note_end(flow, operation);
            continue;
        }
        struct tutti_operation **queue = find_queue(operation);
        while (*end)
            end = &(*end)->next_active;
        *(queue && *queue ? &(*queue)->successor : end) = operation;
        operation->is_queued = queue;
        if (queue)
            *queue = operation;
    }
    flow->active_end = end;
}

struct tutti_operation *tutti_flow_advance(struct tutti_flow *flow) {
    flow->active_end = NULL;
    const struct tutti_operation *failed = take_turn(flow);
    if (failed)
        give_up(flow->active, failed->executor->health);
    for (struct tutti_operation *operation; failed && (operation = flow->active);) {
        retire(&flow->active);
        note_end(flow, operation);
    }
    struct tutti_operation *ended = flow->ended;
    flow->ended = NULL;
    return ended;
}
