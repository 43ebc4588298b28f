#include "core/host/executor.h"

#include "core/topo/cpus.h"
#include "core/transport/connection.h"
#include "core/transport/net/net.h"
#include "core/transport/shm/fan_out.h"
#include "plugins/common/array.h"

enum { SCRATCH_ALIGNMENT = 64 };

bool tutti_executor_make_room(struct tutti_executor *executor, const struct tutti_plan *plan) {
    size_t width = tutti_max((size_t)plan->widest_round, 1), scratch = plan->scratch_elements << plan->widest_log2,
           *capacities = executor->capacities;
    if (!TUTTI_RESERVE(executor->transfers, capacities[0], width) ||
        !TUTTI_RESERVE(executor->tasks, capacities[1], width) ||
        !TUTTI_RESERVE(executor->inputs, capacities[2], width) ||
        !TUTTI_RESERVE(executor->scalars, capacities[3], width) ||
        !TUTTI_RESERVE(executor->is_announced, capacities[4], width))
        return false;
    if (scratch <= executor->scratch_size)
        return true;
    free(executor->scratch);
    scratch = (scratch / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
    executor->scratch = aligned_alloc(SCRATCH_ALIGNMENT, scratch);
    executor->scratch_size = executor->scratch ? scratch : 0;
    return executor->scratch != NULL;
}

static void hire_workers(struct tutti_executor *executor) {
    const struct tutti_oob *oob = executor->peers->oob;
    const int wanted = executor->peers->settings->cpu_threads;
    executor->has_counted_cpus = true;
    executor->workers =
        tutti_workers_create(wanted > 0 ? wanted : tutti_cpus_to_use(oob->peer_infos, oob->nranks, oob->rank));
}

static char *locate(const struct tutti_executor *executor, const struct tutti_range *range,
                    const struct tutti_slice *slice) {
    const struct tutti_operation *operation = executor->operation;
    const void *buffers[] = {operation->input, operation->output, operation->bias, executor->scratch};
    unsigned size_log2 = range->buffer == TUTTI_SCRATCH ? executor->plan->widest_log2 : executor->plan->type_log2;
    return slice->count
               ? (char *)buffers[range->buffer] + (tutti_plan_locate(executor->plan, range, slice) << size_log2)
               : NULL;
}

/* The transfer's connection is null for a local source, or if memory ran out. */
static inline void describe(struct tutti_transfer *transfer, const struct tutti_executor *executor, int peer_rank,
                            bool sends, size_t size, size_t range_count) {
    struct tutti_peer *peer = peer_rank == TUTTI_LOCAL ? NULL : tutti_peers_get(executor->peers, peer_rank);
    const struct tutti_plan_cache *plans = &executor->backend.plans;
    static const struct tutti_transfer blank; /* copying it is faster than the string instruction that would clear it */
    *transfer = blank;
    transfer->conn = peer ? &peer->conns[TUTTI_COLLECTIVE_CONN][sends] : NULL;
    transfer->envelope = executor->envelope;
    transfer->size = size;
    transfer->is_slice =
        executor->plan->depth && peer && !tutti_hosts_share(&plans->topology.hosts, plans->rank, peer_rank);
    if (executor->operation->call.collective == TUTTI_ALL_TO_ALL_V)
        transfer->envelope.signature.count = range_count;
}

/* Takes the next transfer, which has been described, into the round. */
static inline void add_transfer(struct tutti_executor *executor) {
    struct tutti_transfer *transfer = &executor->transfers[executor->transfer_count++];
    if (!transfer->conn)
        return;
    struct tutti_transfer **latest = &executor->latest[transfer->conn->sends];
    if (*latest && (*latest)->conn == transfer->conn) {
        (*latest)->more = true;
        transfer->after = *latest;
    }
    *latest = transfer;
}

static enum tutti_sender_load judge_load(const struct tutti_executor *executor, const struct tutti_step *step) {
    const struct tutti_round *round = &executor->plan->rounds[executor->at.round];
    if (executor->backend.context->oversubscribed)
        return TUTTI_SENDER_OVERLOADED;
    if (round->send_count > 1)
        return round->receive_count || step->reduced ? TUTTI_SENDER_OVERLOADED : TUTTI_SENDER_BOTTLENECK;
    return round->receive_count ? TUTTI_SENDER_BUSY : TUTTI_SENDER_FREE;
}

static bool outgrows_caches(const struct tutti_executor *executor) {
    const struct tutti_call *call = &executor->operation->call;
    bool has_blocks = call->collective == TUTTI_ALL_GATHER || call->collective == TUTTI_GATHER ||
                      call->collective == TUTTI_ALL_TO_ALL;
    size_t bytes = tutti_count_bytes(executor->operation) * (has_blocks ? executor->backend.plans.topology.nranks : 1);
    return bytes >= (size_t)executor->peers->settings->uncached_from;
}

/* Over the network, a send need not hold its round up if its data stays, or is copied. */
static bool add_send(struct tutti_executor *executor, const struct tutti_step *step, const struct tutti_slice *slice,
                     bool gated) {
    struct tutti_transfer *send = &executor->transfers[executor->transfer_count];
    describe(send, executor, step->peer, true, slice->count << tutti_range_log2(executor->plan, &step->range),
             step->count);
    struct tutti_connection *conn = send->conn;
    if (conn && conn->sent_ahead) {
        conn->sent_ahead--;
        tutti_connection_count_transfer(conn);
        return true;
    }
    const bool is_stable = tutti_range_stays(&executor->operation->call, &step->range);
    send->data = locate(executor, &step->range, slice);
    send->must_copy = gated || (send->is_slice && !is_stable);
    send->detaches = is_stable || send->must_copy || send->size <= executor->backend.plans.topology.sizes.eager;
    send->reduced = step->reduced;
    send->load = judge_load(executor, step);
    send->is_fresh = !step->fans_out && (step->range.buffer == TUTTI_SCRATCH ||
                                         (step->range.buffer != TUTTI_INPUT && !outgrows_caches(executor)));
    send->fans_out = step->fans_out;
    if (conn && executor->coalesced_calls && conn->transport && conn->via == TUTTI_VIA_NET) {
        if (executor->coalesced_calls < 0)
            executor->coalesced_calls = tutti_count_coalesced_calls(executor);
        send->more = executor->coalesced_calls > 0;
    }
    add_transfer(executor);
    return conn != NULL;
}

/* Non-temporal stores suit only the last round, since the results of earlier rounds are read again. */
static bool writes_past_caches(const struct tutti_executor *executor) {
    return outgrows_caches(executor) && executor->plan->algorithm <= TUTTI_TWO_SHOT &&
           executor->at.round == executor->plan->round_count - 1;
}

void tutti_executor_describe_receive(struct tutti_transfer *receive, const struct tutti_executor *executor,
                                     const struct tutti_round *round, const struct tutti_step *step,
                                     const struct tutti_source *source, const struct tutti_slice *slice) {
    describe(receive, executor, source->peer, false, slice->count << tutti_range_log2(executor->plan, &source->range),
             step->count);
    receive->workers = executor->workers;
    receive->reduced = step->action != TUTTI_COPY;
    if (receive->conn && !receive->reduced && !round->overwrites_sends)
        receive->data = locate(executor, &step->range, slice);
    /* A slice may arrive long before its turn, when its slot of scratch is still in use. */
    receive->must_copy = receive->is_slice && step->range.buffer == TUTTI_SCRATCH;
}

static bool add_task(struct tutti_executor *executor, const struct tutti_step *step, const struct tutti_slice *slice,
                     bool gated) {
    const struct tutti_source *sources = &executor->plan->sources[step->first_source];
    char *target = locate(executor, &step->range, slice);
    bool copies = step->action == TUTTI_COPY;
    if (copies && sources->peer == TUTTI_LOCAL && locate(executor, &sources->range, slice) == target)
        return true;
    executor->tasks[executor->task_count++] =
        (struct tutti_task){.step = step, .sources = &executor->transfers[executor->transfer_count], .target = target};
    for (const struct tutti_source *source = sources; source < sources + step->source_count; source++) {
        struct tutti_transfer *transfer = &executor->transfers[executor->transfer_count];
        tutti_executor_describe_receive(transfer, executor, &executor->plan->rounds[executor->at.round], step, source,
                                        slice);
        add_transfer(executor);
        transfer->uncached = copies && writes_past_caches(executor);
        if (source->peer == TUTTI_LOCAL) {
            transfer->view = locate(executor, &source->range, slice);
            transfer->viewed = transfer->size;
            transfer->finished = true;
        } else if (!transfer->conn) {
            return false;
        }
    }
    return true;
}

static enum tutti_progress start_round(struct tutti_executor *executor) {
    const struct tutti_plan *plan = executor->plan;
    const struct tutti_round *round = &plan->rounds[executor->at.round];
    struct tutti_head_start *head_start = &executor->operation->head_start;
    executor->transfer_count = executor->task_count = 0;
    executor->latest[false] = executor->latest[true] = NULL;
    for (int i = 0; i < round->step_count; i++) {
        const struct tutti_step *step = &plan->steps[round->first_step + i];
        struct tutti_slice slice;
        bool sends = step->action == TUTTI_SEND;
        if (i >= (sends ? head_start->sends : head_start->tasks) &&
            tutti_plan_slice(plan, step, &executor->at, &slice) &&
            !(sends ? add_send : add_task)(executor, step, &slice, round->overwrites_sends))
            return TUTTI_FAILED;
    }
    head_start->sends = head_start->tasks = 0;
    if (round->fans_out)
        tutti_fan_begin(executor->transfers, executor->transfer_count);
    if (executor->transfer_count == 1 && !executor->task_count)
        executor->transfers->idle = !executor->backend.context->oversubscribed;
    return TUTTI_MOVED;
}

static uint64_t widen_scalar(const struct tutti_executor *executor, const struct tutti_operation *operation) {
    uint64_t element = operation->scalar, widened = 0;
    if (operation->scalar_at)
        memcpy(&element, operation->scalar_at, (size_t)1 << tutti_type_log2(operation->call.type));
    if (tutti_partial_log2(operation->call.type) == tutti_type_log2(operation->call.type))
        return element;
    tutti_cpu_reduce(executor->kernels, &(struct tutti_reduction){
                                            .type = operation->call.type,
                                            .fp8 = (enum tutti_fp8_encoding)executor->peers->settings->fp8,
                                            .count = 1,
                                            .output = &widened,
                                            .inputs = (const void *[]){&element},
                                            .input_count = 1,
                                            .output_is_partial = true,
                                        });
    return widened;
}

/* Packs the shares of an all-to-all-v's input into a copy, and makes the operation send from there. */
static bool pack_input(struct tutti_executor *executor, struct tutti_operation *operation) {
    struct tutti_shares *sent = &operation->call.sent;
    size_t nranks = (size_t)executor->backend.plans.topology.nranks, size = nranks * sizeof(size_t), packed = 0;
    unsigned size_log2 = tutti_type_log2(operation->call.type);
    for (size_t peer = 0; peer < nranks && size <= PTRDIFF_MAX; peer++)
        size += sent->counts[peer] << size_log2;
    size_t *offsets = executor->overlap_copy = size && size <= PTRDIFF_MAX ? malloc(size) : NULL;
    if (!offsets)
        return false;
    char *copy = (char *)(offsets + nranks);
    for (size_t peer = 0; peer < nranks; packed += sent->counts[peer++]) {
        offsets[peer] = packed;
        if (sent->counts[peer])
            memcpy(copy + (packed << size_log2), (const char *)operation->input + (sent->offsets[peer] << size_log2),
                   sent->counts[peer] << size_log2);
    }
    operation->input = copy;
    sent->offsets = offsets;
    return true;
}

/* Gives the operation a buffer of its own in place of one that overlaps the other. */
static bool separate_buffers(struct tutti_executor *executor, struct tutti_operation *operation) {
    if (operation->call.collective == TUTTI_ALL_TO_ALL_V)
        return pack_input(executor, operation);
    if (!(executor->overlap_copy = malloc(tutti_count_bytes(operation))))
        return false;
    if (operation->copies_input) {
        operation->input = memcpy(executor->overlap_copy, operation->input, tutti_count_bytes(operation));
    } else {
        executor->given_output = operation->output;
        operation->output = executor->overlap_copy;
    }
    return true;
}

enum tutti_progress tutti_executor_start(struct tutti_executor *executor, struct tutti_operation *operation) {
    bool has_buffers = !(operation->copies_input || operation->copies_output) || separate_buffers(executor, operation);
    const struct tutti_plan *plan =
        has_buffers ? tutti_plan_cache_get(&executor->backend.plans, &operation->call) : NULL;
    if (!plan || !tutti_executor_make_room(executor, plan)) {
        tutti_health_fail(executor->backend.context->health, ncclSystemError, "out of memory for %s",
                          has_buffers ? "the plan of a collective" : "a copy of overlapping buffers");
        return TUTTI_FAILED;
    }
    if (plan->largest_step >= (size_t)2 * TUTTI_SMALLEST_PART && !executor->has_counted_cpus)
        hire_workers(executor);
    executor->operation = operation;
    executor->plan = plan;
    executor->coalesced_calls = operation->successor ? -1 : 0;
    executor->at = executor->ahead = (struct tutti_plan_cursor){.round = operation->head_start.rounds};
    if (plan->depth)
        memset(executor->is_announced, 0, (size_t)plan->widest_round);
    executor->is_settling = false;
    struct tutti_signature signature = tutti_operation_signature(operation);
    signature.algorithm = plan->algorithm;
    executor->envelope = (struct tutti_envelope){
        signature, operation->call.op == TUTTI_PRE_MUL_SUM ? widen_scalar(executor, operation) : operation->given_type};
    return start_round(executor);
}

/* The call ends when the sends that outlived their rounds have settled, connection by connection. */
static enum tutti_progress settle(struct tutti_executor *executor) {
    struct tutti_engine *engine = executor->peers->engines[TUTTI_HOST_ENGINE];
    struct tutti_connection *conn =
        tutti_engine_has_work(engine) ? tutti_engine_find_unsettled(engine, TUTTI_COLLECTIVE_CONN) : NULL;
    executor->is_settling = true;
    executor->task_count = 0;
    executor->transfer_count = conn != NULL;
    executor->operation->finished = !conn;
    if (conn) {
        *executor->transfers = (struct tutti_transfer){.conn = conn, .envelope = executor->envelope, .settles = true};
    } else if (executor->overlap_copy) {
        if (executor->operation->copies_output)
            memcpy(executor->given_output, executor->overlap_copy, tutti_count_bytes(executor->operation));
        free(executor->overlap_copy);
        executor->overlap_copy = NULL;
    }
    return TUTTI_MOVED;
}

static enum tutti_progress end_round(struct tutti_executor *executor) {
    return !executor->is_settling && tutti_plan_next(executor->plan, &executor->at) ? start_round(executor)
                                                                                    : settle(executor);
}

enum tutti_progress tutti_executor_advance(struct tutti_executor *executor) {
    if (executor->plan->depth)
        tutti_look_ahead(executor);
    enum tutti_progress progress = TUTTI_IDLE;
    size_t limit = SIZE_MAX;
    bool finished = true;
    for (struct tutti_transfer *send = executor->transfers; send < executor->transfers + executor->transfer_count;
         send++) {
        if (send->finished || !send->conn->sends)
            continue;
        enum tutti_progress moved = tutti_transfer_must_wait(send) ? TUTTI_IDLE : tutti_transfer_advance(send);
        if (moved == TUTTI_FAILED)
            return TUTTI_FAILED;
        if (send->finished && send->more && executor->coalesced_calls > 0)
            tutti_add_coalesced_calls(executor, send, executor->coalesced_calls);
        progress |= moved;
        finished &= send->finished;
        if (!send->finished && executor->plan->rounds[executor->at.round].overwrites_sends)
            limit = tutti_min(limit, send->done >> tutti_type_log2(executor->operation->call.type));
    }
    for (struct tutti_task *task = executor->tasks; task < executor->tasks + executor->task_count; task++) {
        enum tutti_progress moved = task->finished ? TUTTI_IDLE : tutti_task_advance(executor, task, limit);
        if (moved == TUTTI_FAILED)
            return TUTTI_FAILED;
        progress |= moved;
        finished &= task->finished;
    }
    return finished ? end_round(executor) : progress;
}
