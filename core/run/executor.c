#include "core/run/executor.h"

#include "core/bootstrap/peer_info.h"
#include "core/run/coalesce.h"
#include "core/run/task.h"
#include "core/transport/connection.h"

#include <stdlib.h>

enum { SCRATCH_ALIGNMENT = 64 };

const struct tutti_cpu_kernels *tutti_choose_cpu_kernels(const struct tutti_settings *settings) {
    const char *wanted = tutti_cpu_kernel_choices[settings->cpu_kernels];
    const struct tutti_cpu_kernels *kernels;
    for (int index = 0; (kernels = tutti_cpu_kernels_at(index)); index++)
        if (!settings->cpu_kernels || strcmp(kernels->name, wanted) == 0)
            break;
    return kernels;
}

static ncclResult_t refuse_cpu_kernels(const struct tutti_settings *settings) {
    char offered[64] = "";
    for (int index = 0; tutti_cpu_kernels_at(index); index++)
        tutti_append(offered, sizeof offered, ", %s", tutti_cpu_kernels_at(index)->name);
    return TUTTI_FAIL(ncclInvalidArgument, "TUTTI_CPU_KERNELS=%s cannot run on this CPU, which accepts: auto%s",
                      tutti_cpu_kernel_choices[settings->cpu_kernels], offered);
}

ncclResult_t tutti_executor_init(struct tutti_executor *executor, struct tutti_peers *peers,
                                 struct tutti_health *health, const struct tutti_settings *settings) {
    executor->peers = peers;
    executor->health = health;
    executor->kernels = tutti_choose_cpu_kernels(settings);
    executor->plans.policy.deterministic = settings->deterministic;
    memcpy(executor->plans.policy.allowed, settings->algorithms, sizeof settings->algorithms);
    return executor->kernels ? ncclSuccess : refuse_cpu_kernels(settings);
}

struct tutti_link_figures tutti_link_figures_from(const struct tutti_link_settings *link) {
    return (struct tutti_link_figures){link->round_ns / 1e3, link->message_ns / 1e3, 1.0 / link->megabytes_per_second};
}

void tutti_executor_learn_topology(struct tutti_executor *executor) {
    const struct tutti_oob *oob = executor->peers->oob;
    executor->peers->neighbours = tutti_peer_infos_neighbours(oob->peer_infos, oob->nranks, oob->rank);
    executor->oversubscribed |= tutti_peer_infos_ranks_per_cpu(oob->peer_infos, oob->nranks, oob->rank) > 1;
    executor->plans.rank = oob->rank;
    executor->plans.topology = (struct tutti_topology){
        .nranks = oob->nranks,
        .node_size = tutti_peer_infos_node_size(oob->peer_infos, oob->nranks),
        .ranks_per_cpu = tutti_peer_infos_ranks_per_cpu(oob->peer_infos, oob->nranks, 0),
        .shared_memory = tutti_link_figures_from(&executor->peers->settings->shm_link),
        .network = tutti_link_figures_from(&executor->peers->settings->net_link),
        .networked = executor->peers->neighbours < oob->nranks - 1,
        .batch_invariant = tutti_policy_pins_trees(&executor->plans.policy),
    };
    for (int rank = 0; rank < oob->nranks; rank++)
        executor->skips_empty_calls |= oob->peer_infos[rank].gpu != 0;
}

static void free_arrays(struct tutti_executor *executor) {
    free(executor->transfers);
    free(executor->tasks);
    free(executor->inputs);
    free(executor->scalars);
}

void tutti_executor_free(struct tutti_executor *executor) {
    free_arrays(executor);
    free(executor->scratch);
    tutti_plan_cache_free(&executor->plans);
}

static bool make_room(struct tutti_executor *executor, const struct tutti_plan *plan) {
    size_t width = (size_t)plan->widest_round, scratch = plan->scratch_elements << plan->widest_log2;
    if (plan->widest_round > executor->capacity) {
        free_arrays(executor);
        executor->transfers = malloc(width * sizeof *executor->transfers);
        executor->tasks = malloc(width * sizeof *executor->tasks);
        executor->inputs = malloc(width * sizeof *executor->inputs);
        executor->scalars = malloc(width * sizeof *executor->scalars);
        if (!executor->transfers || !executor->tasks || !executor->inputs || !executor->scalars)
            return false;
        executor->capacity = plan->widest_round;
    }
    if (scratch <= executor->scratch_size)
        return true;
    free(executor->scratch);
    executor->scratch_size = (scratch / SCRATCH_ALIGNMENT + 1) * SCRATCH_ALIGNMENT;
    executor->scratch = aligned_alloc(SCRATCH_ALIGNMENT, executor->scratch_size);
    return executor->scratch != NULL;
}

static char *locate(const struct tutti_executor *executor, const struct tutti_range *range,
                    const struct tutti_slice *slice) {
    const struct tutti_operation *operation = executor->operation;
    const void *buffers[] = {operation->input, operation->output, operation->bias, executor->scratch};
    unsigned size_log2 =
        range->buffer == TUTTI_SCRATCH ? executor->plan->widest_log2 : tutti_type_log2(operation->call.type);
    return slice->count
               ? (char *)buffers[range->buffer] + (tutti_plan_locate(executor->plan, range, slice) << size_log2)
               : NULL;
}

/* Its connection is null for a local source, or if memory ran out. */
static struct tutti_transfer *add_transfer(struct tutti_executor *executor, int peer_rank, bool sends,
                                           const struct tutti_range *range, size_t count) {
    const struct tutti_call *call = &executor->operation->call;
    struct tutti_transfer *transfer = &executor->transfers[executor->transfer_count++];
    struct tutti_peer *peer = peer_rank == TUTTI_LOCAL ? NULL : tutti_peers_get(executor->peers, peer_rank);
    *transfer = (struct tutti_transfer){.conn = peer ? &peer->conns[TUTTI_COLLECTIVE_CONN][sends] : NULL,
                                        .envelope = executor->envelope,
                                        .size = count << tutti_range_log2(range, call->type)};
    if (call->collective == TUTTI_ALL_TO_ALL_V)
        transfer->envelope.signature.count = count;
    return transfer;
}

static enum tutti_sender_load judge_load(const struct tutti_executor *executor) {
    const struct tutti_round *round = &executor->plan->rounds[executor->round];
    if (executor->oversubscribed)
        return TUTTI_SENDER_OVERLOADED;
    if (round->send_count > 1)
        return round->receive_count ? TUTTI_SENDER_OVERLOADED : TUTTI_SENDER_BOTTLENECK;
    return round->receive_count ? TUTTI_SENDER_BUSY : TUTTI_SENDER_FREE;
}

static bool add_send(struct tutti_executor *executor, const struct tutti_step *step, const struct tutti_slice *slice,
                     bool gated) {
    struct tutti_transfer *send = add_transfer(executor, step->peer, true, &step->range, slice->count);
    send->data = locate(executor, &step->range, slice);
    send->must_copy = gated;
    send->reduced = step->reduced;
    send->load = step->reduced ? TUTTI_SENDER_FREE : judge_load(executor);
    struct tutti_connection *conn = send->conn;
    if (conn && conn->sent_ahead) {
        conn->sent_ahead--;
        executor->transfer_count--;
        tutti_connection_count_transfer(conn);
    } else if (conn && executor->coalesced_calls && conn->transport && conn->networked) {
        if (executor->coalesced_calls < 0)
            executor->coalesced_calls = tutti_count_coalesced_calls(executor);
        tutti_add_coalesced_calls(executor, send, executor->coalesced_calls);
    }
    return conn != NULL;
}

/* Only a last round's results are not passed on. */
static bool writes_past_caches(const struct tutti_executor *executor) {
    const struct tutti_call *call = &executor->operation->call;
    bool has_blocks = call->collective == TUTTI_ALL_GATHER || call->collective == TUTTI_GATHER ||
                      call->collective == TUTTI_ALL_TO_ALL;
    size_t bytes = (call->count << tutti_type_log2(call->type)) * (has_blocks ? executor->plans.topology.nranks : 1);
    return bytes >= (size_t)executor->peers->settings->uncached_from && executor->plan->algorithm <= TUTTI_TWO_SHOT &&
           executor->round == executor->plan->round_count - 1;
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
        struct tutti_transfer *transfer = add_transfer(executor, source->peer, false, &source->range, slice->count);
        transfer->uncached = copies && writes_past_caches(executor);
        if (source->peer == TUTTI_LOCAL) {
            transfer->view = locate(executor, &source->range, slice);
            transfer->viewed = transfer->size;
            transfer->finished = true;
        } else if (!transfer->conn) {
            return false;
        } else if (copies && !gated) {
            transfer->data = target;
        }
    }
    return true;
}

static enum tutti_progress start_round(struct tutti_executor *executor) {
    const struct tutti_plan *plan = executor->plan;
    const struct tutti_round *round = &plan->rounds[executor->round];
    executor->transfer_count = executor->task_count = 0;
    for (int i = 0; i < round->step_count; i++) {
        const struct tutti_step *step = &plan->steps[round->first_step + i];
        struct tutti_slice slice;
        bool sends = step->action == TUTTI_SEND;
        if (i >= (sends ? executor->operation->sends_done : executor->operation->tasks_done) &&
            tutti_plan_slice(plan, step, executor->pass, &slice) &&
            !(sends ? add_send : add_task)(executor, step, &slice, round->overwrites_sends))
            return TUTTI_FAILED;
    }
    if (executor->transfer_count == 1 && !executor->task_count)
        executor->transfers->idle = !executor->oversubscribed;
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

enum tutti_progress tutti_executor_start(struct tutti_executor *executor, struct tutti_operation *operation) {
    const struct tutti_plan *plan = tutti_plan_cache_get(&executor->plans, &operation->call);
    if (!plan || !make_room(executor, plan)) {
        tutti_health_fail(executor->health, ncclSystemError, "out of memory for the plan of a collective");
        return TUTTI_FAILED;
    }
    executor->operation = operation;
    executor->plan = plan;
    executor->coalesced_calls = operation->successor ? -1 : 0;
    executor->pass = 0;
    executor->round = 0;
    struct tutti_signature signature = tutti_operation_signature(operation);
    signature.algorithm = plan->algorithm;
    executor->envelope = (struct tutti_envelope){
        signature, operation->call.op == TUTTI_PRE_MUL_SUM ? widen_scalar(executor, operation) : 0};
    return start_round(executor);
}

static enum tutti_progress end_round(struct tutti_executor *executor) {
    if (++executor->round == executor->plan->round_count) {
        executor->round = 0;
        executor->operation->finished = ++executor->pass >= executor->plan->passes;
    }
    return executor->operation->finished ? TUTTI_MOVED : start_round(executor);
}

enum tutti_progress tutti_executor_advance(struct tutti_executor *executor) {
    enum tutti_progress progress = TUTTI_IDLE;
    size_t limit = SIZE_MAX;
    bool finished = true;
    for (struct tutti_transfer *send = executor->transfers; send < executor->transfers + executor->transfer_count;
         send++) {
        if (send->finished || !send->conn->sends)
            continue;
        enum tutti_progress moved = tutti_transfer_advance(send);
        if (moved == TUTTI_FAILED)
            return TUTTI_FAILED;
        progress |= moved;
        finished &= send->finished;
        if (send->must_copy && !send->finished)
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
