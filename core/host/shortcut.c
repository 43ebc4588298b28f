/* Compiles a small call's plan into a shortcut. */
#include "core/host/fast_path.h"
#include "core/transport/net/net.h"
#include "core/transport/shm/sender.h"
#include "plugins/common/array.h"

struct compiler {
    struct tutti_shortcut *shortcut;
    const struct tutti_operation *operation;
    const struct tutti_plan *plan;
    struct tutti_head_start reached;
    bool has_failed;
};

/* Gives the leg its connection, which must be open. Over the network it becomes the other kind of leg. */
static struct tutti_leg connect_leg(struct compiler *compiler, struct tutti_leg leg, int rank,
                                    enum tutti_leg_kind over_network) {
    struct tutti_peer *peer = tutti_executor_of(compiler->operation)->peers->by_rank[rank];
    leg.conn = peer ? &peer->conns[TUTTI_COLLECTIVE_CONN][leg.kind == TUTTI_LEG_SEND] : NULL;
    if (!leg.conn || !leg.conn->transport || (leg.conn->via != TUTTI_VIA_SHM && leg.conn->via != TUTTI_VIA_NET)) {
        compiler->has_failed = true;
    } else if (leg.conn->via == TUTTI_VIA_NET) {
        leg.kind = over_network;
        compiler->shortcut->uses_network = true;
        compiler->has_failed |= !tutti_net_is_short(leg.conn, leg.size);
    } else {
        compiler->has_failed |= leg.size > TUTTI_SHORT_BYTES;
    }
    return leg;
}

static void add_leg(struct compiler *compiler, struct tutti_leg leg) {
    struct tutti_shortcut *shortcut = compiler->shortcut;
    leg.reached = compiler->reached;
    compiler->has_failed |= !TUTTI_RESERVE(shortcut->legs, shortcut->leg_capacity, shortcut->leg_count + 1);
    if (!compiler->has_failed)
        shortcut->legs[shortcut->leg_count++] = leg;
}

static struct tutti_leg describe_range(const struct compiler *compiler, enum tutti_leg_kind kind,
                                       const struct tutti_range *range, size_t count) {
    const struct tutti_plan *plan = compiler->plan;
    const size_t first = count ? tutti_plan_locate(plan, range, &(struct tutti_slice){0}) : 0;
    const struct tutti_leg leg = {kind, range->buffer,
                                  first << (range->buffer == TUTTI_SCRATCH ? plan->widest_log2 : plan->type_log2),
                                  .size = count << tutti_range_log2(plan, range)};
    size_t *sizes = compiler->shortcut->sizes;
    if (range->buffer <= TUTTI_OUTPUT)
        sizes[range->buffer] = tutti_max(sizes[range->buffer], leg.offset + leg.size);
    return leg;
}

static void add_send(struct compiler *compiler, const struct tutti_step *step, bool *has_fanned_out) {
    struct tutti_leg leg = describe_range(compiler, TUTTI_LEG_SEND, &step->range, step->count);
    leg = connect_leg(compiler, leg, step->peer, TUTTI_LEG_NET_SEND);
    if (!compiler->has_failed && leg.kind == TUTTI_LEG_SEND && step->fans_out && leg.size > TUTTI_INLINE_BYTES &&
        tutti_sender_of(leg.conn->transport)->fan) {
        leg.kind = TUTTI_LEG_FAN_OUT;
        if (!*has_fanned_out)
            add_leg(compiler, leg);
        *has_fanned_out = true;
        leg.kind = TUTTI_LEG_FANNED_SEND;
    }
    add_leg(compiler, leg);
}

static void add_task(struct compiler *compiler, const struct tutti_step *step) {
    struct tutti_shortcut *shortcut = compiler->shortcut;
    const struct tutti_source *sources = &compiler->plan->sources[step->first_source];
    for (int i = 0; i < step->source_count; i++) {
        struct tutti_leg leg = {TUTTI_LEG_RECEIVE,
                                .size = step->count << tutti_range_log2(compiler->plan, &sources[i].range)};
        leg = sources[i].peer == TUTTI_LOCAL
                  ? describe_range(compiler, TUTTI_LEG_LOCAL_SOURCE, &sources[i].range, step->count)
                  : connect_leg(compiler, leg, sources[i].peer, TUTTI_LEG_NET_RECEIVE);
        leg.index = i;
        add_leg(compiler, leg);
    }
    struct tutti_leg leg = describe_range(compiler, TUTTI_LEG_COPY, &step->range, step->count);
    compiler->has_failed |=
        !TUTTI_RESERVE(shortcut->reductions, shortcut->reduction_capacity, shortcut->reduction_count + 1);
    if (step->action != TUTTI_COPY && !compiler->has_failed) {
        leg.kind = TUTTI_LEG_REDUCE;
        leg.index = (int)shortcut->reduction_count++;
        shortcut->reductions[leg.index] = tutti_describe_reduction(compiler->operation, compiler->plan, step);
    }
    if (step->count)
        add_leg(compiler, leg);
    for (int i = 0; i < step->source_count; i++)
        if (sources[i].peer != TUTTI_LOCAL)
            add_leg(compiler, connect_leg(compiler, (struct tutti_leg){.kind = TUTTI_LEG_RELEASE}, sources[i].peer,
                                          TUTTI_LEG_NET_RELEASE));
}

/* All sends go first, since the other steps may overwrite their data. */
static void add_round(struct compiler *compiler, const struct tutti_round *round) {
    struct tutti_shortcut *shortcut = compiler->shortcut;
    struct tutti_head_start *reached = &compiler->reached;
    const struct tutti_step *steps = &compiler->plan->steps[round->first_step];
    const bool looks = round->receive_count > (compiler->operation->backend->context->oversubscribed ? 0 : 2);
    bool has_fanned_out = false;
    reached->tasks = 0;
    for (reached->sends = 0; reached->sends < round->step_count && !compiler->has_failed; reached->sends++)
        if (steps[reached->sends].action == TUTTI_SEND)
            add_send(compiler, &steps[reached->sends], &has_fanned_out);
    if (!reached->is_logged)
        add_leg(compiler, (struct tutti_leg){.kind = TUTTI_LEG_LOG});
    reached->is_logged = true;
    const size_t look = shortcut->leg_count;
    if (looks)
        add_leg(compiler, (struct tutti_leg){.kind = TUTTI_LEG_LOOK});
    for (; reached->tasks < round->step_count && !compiler->has_failed; reached->tasks++)
        if (steps[reached->tasks].action != TUTTI_SEND)
            add_task(compiler, &steps[reached->tasks]);
    if (looks && !compiler->has_failed)
        shortcut->legs[look].size = shortcut->leg_count - look - 1;
}

bool tutti_shortcut_compile(struct tutti_shortcut *shortcut, const struct tutti_operation *operation) {
    struct tutti_executor *executor = tutti_executor_of(operation);
    const struct tutti_call *call = &operation->call;
    const struct tutti_plan *plan = tutti_plan_cache_get(&executor->backend.plans, call);
    const struct tutti_topology *topology = &executor->backend.plans.topology;
    const size_t largest = topology->hosts.count > 1 ? topology->sizes.eager : TUTTI_SHORT_BYTES;
    if (!plan || plan->largest_step > largest || plan->passes > 1 || plan->depth ||
        !tutti_executor_make_room(executor, plan))
        return false;
    struct compiler compiler = {shortcut, operation, .plan = plan};
    shortcut->leg_count = shortcut->reduction_count = 0;
    shortcut->uses_network = false;
    shortcut->sizes[TUTTI_INPUT] = shortcut->sizes[TUTTI_OUTPUT] = 0;
    for (; compiler.reached.rounds < plan->round_count && !compiler.has_failed; compiler.reached.rounds++)
        add_round(&compiler, &plan->rounds[compiler.reached.rounds]);
    compiler.reached.rounds--;
    if (shortcut->uses_network)
        add_leg(&compiler, (struct tutti_leg){.kind = TUTTI_LEG_SETTLE});
    add_leg(&compiler, (struct tutti_leg){.kind = TUTTI_LEG_END});
    if (compiler.has_failed || !plan->round_count)
        return false;
    shortcut->form = tutti_operation_form(operation);
    shortcut->generation = executor->backend.plans.generation;
    shortcut->in_place = call->in_place;
    shortcut->distance = (uintptr_t)operation->output - (uintptr_t)operation->input;
    shortcut->misaligned = ((uintptr_t)1 << plan->type_log2) - 1;
    shortcut->scratch_size = plan->scratch_elements << plan->widest_log2;
    shortcut->envelope = (struct tutti_envelope){tutti_operation_signature(operation), operation->given_type};
    shortcut->envelope.signature.algorithm = plan->algorithm;
    shortcut->logged = tutti_operation_entry(operation, operation->peer, false);
    return true;
}

void tutti_shortcuts_free(struct tutti_shortcut *shortcuts) {
    for (size_t i = 0; shortcuts && i <= TUTTI_DRAFT_SHORTCUT; i++) {
        free(shortcuts[i].legs);
        free(shortcuts[i].reductions);
    }
    free(shortcuts);
}
