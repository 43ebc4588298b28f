/* The fast path bypasses the executor for small collectives: one round of short messages, over shm connections that are
 * already open. It writes the same frames as the executor, so ranks need not agree on taking it. */
#include "core/host/executor.h"
#include "core/transport/connection.h"
#include "core/transport/shm/shm.h"
#include "core/util/backoff.h"

#include <sched.h>

enum { MOST_RANKS = 16, MOST_POLLS = 256, OVERSUBSCRIBED_POLLS = 16, MOST_YIELDS = 2 };

/* Returns the connection for collectives if it is open and uses shared memory, or else null. */
static struct tutti_connection *find_connection(const struct tutti_peers *peers, int rank, bool sends) {
    struct tutti_peer *peer = atomic_load_explicit(&peers->by_rank[rank], memory_order_acquire);
    struct tutti_connection *conn = peer ? &peer->conns[TUTTI_COLLECTIVE_CONN][sends] : NULL;
    return conn && conn->transport && conn->via == TUTTI_VIA_SHM ? conn : NULL;
}

/* Direct plans have no scratch. */
static char *locate(const struct tutti_operation *operation, const struct tutti_range *range, unsigned size_log2) {
    return (char *)(range->buffer == TUTTI_INPUT ? operation->input : operation->output) + (range->offset << size_log2);
}

static bool run_send(const struct tutti_operation *operation, const struct tutti_step *step,
                     const struct tutti_envelope *envelope, unsigned size_log2) {
    struct tutti_connection *conn = find_connection(tutti_executor_of(operation)->peers, step->peer, true);
    if (!conn || atomic_load_explicit(&conn->peer->has_left, memory_order_relaxed) ||
        !tutti_shm_send_short(conn->transport, envelope, locate(operation, &step->range, size_log2),
                              step->count << size_log2))
        return false;
    tutti_connection_count_transfer(conn);
    if (operation->backend->context->oversubscribed)
        tutti_shm_set_senders_cpu(conn->transport, sched_getcpu());
    return true;
}

static const char *await(const struct tutti_connection *conn, const struct tutti_signature *signature, size_t size,
                         bool oversubscribed) {
    for (int polls = oversubscribed ? 0 : MOST_POLLS;; tutti_relax()) {
        const char *data = tutti_shm_peek_short(conn->transport, signature, size);
        if (data || !polls--)
            return data;
    }
}

enum outlook { NOTHING_TO_AWAIT, AWAITED_ELSEWHERE, AWAITED_ON_THIS_CPU };

static enum outlook look_for_senders(const struct tutti_peers *peers, const struct tutti_plan *plan) {
    enum outlook outlook = NOTHING_TO_AWAIT;
    for (int i = 0, cpu = sched_getcpu(); i < plan->source_count; i++) {
        int peer = plan->sources[i].peer;
        const struct tutti_connection *conn = peer == TUTTI_LOCAL ? NULL : find_connection(peers, peer, false);
        if (!conn || tutti_shm_has_frame(conn->transport))
            continue;
        if (tutti_shm_senders_cpu(conn->transport) == cpu)
            return AWAITED_ON_THIS_CPU;
        outlook = AWAITED_ELSEWHERE;
    }
    return outlook;
}

/* When CPUs are oversubscribed, a spin pays only if it is shorter than a context switch and holds up no sender. */
static void await_oversubscribed(const struct tutti_peers *peers, const struct tutti_plan *plan) {
    enum outlook outlook;
    for (int polls = 0, yields = 0; (outlook = look_for_senders(peers, plan)) != NOTHING_TO_AWAIT;) {
        if (outlook == AWAITED_ELSEWHERE && polls++ < OVERSUBSCRIBED_POLLS) {
            tutti_relax();
        } else if (yields++ < MOST_YIELDS) {
            polls = 0;
            sched_yield();
        } else {
            return;
        }
    }
}

static void combine(const struct tutti_operation *operation, const struct tutti_step *step, const void *const *inputs,
                    unsigned size_log2) {
    const struct tutti_executor *executor = tutti_executor_of(operation);
    char *target = locate(operation, &step->range, size_log2);
    if (step->action != TUTTI_COPY)
        tutti_cpu_reduce(executor->kernels, &(struct tutti_reduction){
                                                .type = operation->call.type,
                                                .fold = (enum tutti_fold)operation->call.op,
                                                .fp8 = (enum tutti_fp8_encoding)executor->peers->settings->fp8,
                                                .count = step->count,
                                                .output = target,
                                                .inputs = inputs,
                                                .input_count = step->source_count,
                                                .ranks = step->source_count,
                                            });
    else if (target != *inputs)
        memcpy(target, *inputs, step->count << size_log2);
}

static bool run_task(const struct tutti_operation *operation, const struct tutti_step *step,
                     const struct tutti_source *sources, const struct tutti_signature *signature, unsigned size_log2) {
    const struct tutti_executor *executor = tutti_executor_of(operation);
    const void *inputs[MOST_RANKS];
    struct tutti_connection *conns[MOST_RANKS];
    int used = 0, index = 0;
    do {
        const struct tutti_source *source = &sources[index];
        if (source->peer == TUTTI_LOCAL) {
            inputs[index] = locate(operation, &source->range, size_log2);
            continue;
        }
        struct tutti_connection *conn = conns[used++] = find_connection(executor->peers, source->peer, false);
        inputs[index] =
            conn ? await(conn, signature, step->count << size_log2, executor->backend.context->oversubscribed) : NULL;
        if (!inputs[index])
            return false;
    } while (++index < step->source_count);
    combine(operation, step, inputs, size_log2);
    while (used--) {
        tutti_shm_release_short(conns[used]->transport);
        tutti_connection_count_transfer(conns[used]);
    }
    return true;
}

bool tutti_try_fast_path(struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    struct tutti_plan_cache *plans = &operation->backend->plans;
    unsigned size_log2 = tutti_type_log2(call->type);
    if (call->collective > TUTTI_ALL_TO_ALL || call->op > ncclAvg || call->has_bias || !call->count ||
        call->count << size_log2 > TUTTI_SHORT_BYTES || plans->topology.nranks > MOST_RANKS ||
        operation->copies_input || operation->copies_output)
        return false;
    const struct tutti_plan *plan = tutti_plan_cache_get(plans, call);
    if (!plan || plan->algorithm != TUTTI_DIRECT)
        return false;
    const struct tutti_envelope envelope = {tutti_operation_signature(operation), operation->given_type};
    const struct tutti_step *steps = plan->steps;
    const int count = plan->step_count;
    /* All sends go first, since the other steps may overwrite their data. */
    for (int i = 0; i < count; i++) {
        if (steps[i].action == TUTTI_SEND && !run_send(operation, &steps[i], &envelope, size_log2)) {
            operation->sends_done = i;
            return false;
        }
    }
    /* Logging the call costs no time here, since the peers' data is still in flight. */
    tutti_call_log_add(
        &operation->backend->context->call_log,
        (struct tutti_call_entry){tutti_given_signature(operation, envelope.signature), operation->peer, false});
    operation->is_logged = true;
    if (operation->backend->context->oversubscribed)
        await_oversubscribed(tutti_executor_of(operation)->peers, plan);
    for (int i = 0; i < count; i++) {
        if (steps[i].action != TUTTI_SEND &&
            !run_task(operation, &steps[i], &plan->sources[steps[i].first_source], &envelope.signature, size_log2)) {
            operation->sends_done = count;
            operation->tasks_done = i;
            return false;
        }
    }
    return true;
}
