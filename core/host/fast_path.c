/* Finds a small call's shortcut, and runs it. */
#include "core/host/fast_path.h"

#include "core/transport/connection.h"
#include "core/transport/net/net.h"
#include "core/transport/shm/fan_out.h"
#include "core/transport/shm/receiver.h"
#include "core/util/backoff.h"

#include <sched.h>

enum { MOST_POLLS = 256, MOST_NET_POLLS = 64, OVERSUBSCRIBED_POLLS = 16, MOST_YIELDS = 2 };

enum outlook { NOTHING_TO_AWAIT, AWAITED_ELSEWHERE, AWAITED_ON_THIS_CPU };

/* Looking at all of a round's rings at once also lets their cache misses overlap. `cpu` is -1 if it does not matter. */
static enum outlook look_for_senders(const struct tutti_leg *look, int cpu) {
    enum outlook outlook = NOTHING_TO_AWAIT;
    for (const struct tutti_leg *leg = look + 1; leg <= look + look->size; leg++) {
        if (leg->kind != TUTTI_LEG_RECEIVE || tutti_shm_has_frame(tutti_receiver_of(leg->conn->transport)))
            continue;
        if (cpu >= 0 && tutti_shm_senders_cpu(tutti_receiver_of(leg->conn->transport)) == cpu)
            return AWAITED_ON_THIS_CPU;
        outlook = AWAITED_ELSEWHERE;
    }
    return outlook;
}

/* When CPUs are oversubscribed, a spin pays only if it is shorter than a context switch and holds up no sender. */
static void await_oversubscribed(const struct tutti_leg *look) {
    enum outlook outlook;
    for (int polls = 0, yields = 0; (outlook = look_for_senders(look, sched_getcpu())) != NOTHING_TO_AWAIT;) {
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

static inline const char *await(const struct tutti_leg *leg, const struct tutti_signature *signature, int polls) {
    const struct tutti_receiver *receiver = tutti_receiver_of(leg->conn->transport);
    for (; !tutti_shm_has_frame(receiver); tutti_relax())
        if (!polls--)
            return NULL;
    return tutti_shm_peek_short(receiver, signature, leg->size);
}

static inline bool run_send(const struct tutti_leg *leg, const struct tutti_envelope *envelope, const char *data,
                            uint64_t fan_position, bool oversubscribed) {
    struct tutti_sender *sender = tutti_sender_of(leg->conn->transport);
    if (atomic_load_explicit(&leg->conn->peer->has_left, memory_order_relaxed) ||
        !(leg->kind == TUTTI_LEG_SEND ? tutti_shm_send_short(sender, envelope, data, leg->size)
                                      : tutti_fan_send_short(sender, envelope, fan_position, leg->size)))
        return false;
    tutti_connection_count_transfer(leg->conn);
    if (oversubscribed)
        tutti_shm_set_senders_cpu(sender, sched_getcpu());
    return true;
}

/* Returns false if the shortcut must stop at this leg. */
static bool run_over_network(struct tutti_executor *executor, const struct tutti_leg *leg,
                             const struct tutti_envelope *envelope, const char *data) {
    if (leg->kind == TUTTI_LEG_NET_RECEIVE)
        return (executor->inputs[leg->index] =
                    tutti_net_await_short(leg->conn, &envelope->signature, leg->size,
                                          executor->backend.context->oversubscribed ? 1 : MOST_NET_POLLS));
    if (leg->kind == TUTTI_LEG_NET_RELEASE)
        tutti_net_release_short(leg->conn);
    else if (leg->conn->peer->has_left || !tutti_net_send_short(leg->conn, envelope, data, leg->size))
        return false;
    tutti_connection_count_transfer(leg->conn);
    return true;
}

/* Returns the leg at which it has stopped. */
static const struct tutti_leg *run_legs(struct tutti_executor *executor, struct tutti_shortcut *shortcut,
                                        const struct tutti_plain_call *call, uint32_t sequence) {
    const uintptr_t buffers[] = {(uintptr_t)call->input, (uintptr_t)call->output, 0, (uintptr_t)executor->scratch};
    struct tutti_context *context = executor->backend.context;
    uint64_t fan_position = 0;
    shortcut->envelope.signature.sequence = shortcut->logged.signature.sequence = sequence;
    for (const struct tutti_leg *leg = shortcut->legs;; leg++) {
        char *data = (char *)(buffers[leg->buffer] + leg->offset); /* NOLINT(performance-no-int-to-ptr) */
        switch (leg->kind) {
        case TUTTI_LEG_SEND:
        case TUTTI_LEG_FANNED_SEND:
            if (!run_send(leg, &shortcut->envelope, data, fan_position, context->oversubscribed))
                return leg;
            break;
        case TUTTI_LEG_FAN_OUT:
            if (!tutti_fan_write_short(executor->peers->shm.fan, data, leg->size, &fan_position))
                return leg;
            break;
        case TUTTI_LEG_LOG:
            tutti_call_log_add(&context->call_log, shortcut->logged);
            break;
        case TUTTI_LEG_LOOK:
            if (context->oversubscribed)
                await_oversubscribed(leg);
            else
                look_for_senders(leg, -1);
            break;
        case TUTTI_LEG_LOCAL_SOURCE:
            executor->inputs[leg->index] = data;
            break;
        case TUTTI_LEG_RECEIVE:
            if (!(executor->inputs[leg->index] =
                      await(leg, &shortcut->envelope.signature, context->oversubscribed ? 0 : MOST_POLLS)))
                return leg;
            break;
        case TUTTI_LEG_COPY:
            if (data != *executor->inputs)
                tutti_copy_short(data, *executor->inputs, leg->size);
            break;
        case TUTTI_LEG_REDUCE:
            tutti_run_reduction(executor, &shortcut->reductions[leg->index], data);
            break;
        case TUTTI_LEG_RELEASE:
            tutti_shm_release_frame(tutti_receiver_of(leg->conn->transport));
            tutti_connection_count_transfer(leg->conn);
            break;
        case TUTTI_LEG_SETTLE:
        case TUTTI_LEG_END:
            return leg;
        default:
            if (!run_over_network(executor, leg, &shortcut->envelope, data))
                return leg;
        }
    }
}

static inline const struct tutti_leg *run(struct tutti_executor *executor, struct tutti_shortcut *shortcut,
                                          const struct tutti_plain_call *call, uint32_t sequence) {
    if (!shortcut->uses_network)
        return run_legs(executor, shortcut, call, sequence);
    struct tutti_engine *engine = executor->peers->engines[TUTTI_HOST_ENGINE];
    tutti_engine_enter(engine);
    const struct tutti_leg *leg = run_legs(executor, shortcut, call, sequence);
    if (tutti_engine_has_work(engine)) /* its thread may never find the lock free between such calls */
        tutti_engine_sweep_entered(engine);
    tutti_engine_leave(engine);
    return leg + (leg->kind == TUTTI_LEG_SETTLE &&
                  !(tutti_engine_has_work(engine) && tutti_engine_find_unsettled(engine, TUTTI_COLLECTIVE_CONN)));
}

static inline struct tutti_shortcut *find_slot(const struct tutti_executor *executor,
                                               const struct tutti_call_form *form) {
    const uint64_t kind = (unsigned)form->collective + 16 * (unsigned)form->type + 256 * (unsigned)form->op;
    const uint64_t hash = (form->count + (kind << 32)) * TUTTI_HASH_MIXER >> (64 - TUTTI_SHORTCUT_BITS);
    return &executor->shortcuts[(hash + (unsigned)form->root) % (1 << TUTTI_SHORTCUT_BITS)];
}

static inline bool is_for(const struct tutti_shortcut *shortcut, const struct tutti_executor *executor,
                          const struct tutti_call_form *form) {
    const struct tutti_call_form *own = &shortcut->form;
    return own->count == form->count && own->collective == form->collective && own->type == form->type &&
           own->op == form->op && own->root == form->root && form->count &&
           shortcut->generation == executor->backend.plans.generation &&
           shortcut->scratch_size <= executor->scratch_size;
}

/* Accepts only buffers that the API's checks would. No buffer of a program lies at the end of the address space. */
static inline bool suits_buffers(const struct tutti_shortcut *shortcut, const struct tutti_plain_call *call) {
    const size_t input_size = shortcut->sizes[TUTTI_INPUT], output_size = shortcut->sizes[TUTTI_OUTPUT];
    const intptr_t input = (intptr_t)call->input, output = (intptr_t)call->output;
    const uintptr_t distance = (uintptr_t)output - (uintptr_t)input;
    if ((input_size && (input <= 0 || input & shortcut->misaligned)) ||
        (output_size && (output <= 0 || output & shortcut->misaligned)))
        return false;
    if (shortcut->in_place)
        return distance == shortcut->distance;
    return !input_size || !output_size || (distance >= input_size && -distance >= output_size);
}

bool tutti_repeat_on_fast_path(struct tutti_backend *backend, struct tutti_plain_call *call, uint32_t sequence) {
    struct tutti_executor *executor = (struct tutti_executor *)backend;
    struct tutti_shortcut *shortcut = executor->shortcuts ? find_slot(executor, &call->form) : NULL;
    if (!shortcut || !is_for(shortcut, executor, &call->form) || !suits_buffers(shortcut, call))
        return false;
    const struct tutti_leg *leg = run(executor, shortcut, call, sequence);
    if (leg->kind == TUTTI_LEG_END)
        return true;
    call->head_start = leg->reached;
    return false;
}

bool tutti_try_fast_path(struct tutti_operation *operation) {
    struct tutti_executor *executor = tutti_executor_of(operation);
    const struct tutti_call *call = &operation->call;
    if (call->collective > TUTTI_ALL_TO_ALL || call->op > ncclAvg || !call->count || call->has_bias ||
        call->selection || call->channel_limit || operation->copies_input || operation->copies_output ||
        operation->prepare || operation->head_start.sends || operation->head_start.is_logged)
        return false;
    if (!executor->shortcuts && !(executor->shortcuts = calloc(TUTTI_DRAFT_SHORTCUT + 1, sizeof *executor->shortcuts)))
        return false;
    const struct tutti_plain_call plain = {tutti_operation_form(operation), operation->input,
                                           .output = operation->output};
    struct tutti_shortcut *shortcut = find_slot(executor, &plain.form);
    if (!is_for(shortcut, executor, &plain.form) || shortcut->in_place != call->in_place) {
        struct tutti_shortcut *draft = &executor->shortcuts[TUTTI_DRAFT_SHORTCUT];
        if (!tutti_shortcut_compile(draft, operation))
            return false;
        const struct tutti_shortcut evicted = *shortcut;
        *shortcut = *draft;
        *draft = evicted;
    }
    const struct tutti_leg *leg = run(executor, shortcut, &plain, operation->sequence);
    operation->head_start = leg->reached;
    return leg->kind == TUTTI_LEG_END;
}
