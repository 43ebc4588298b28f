#include "core/plan/builder.h"

#include "plugins/common/array.h"

/* Parts of at least this many elements start on a cache line. */
enum { LONG_PART = 1024, CACHE_LINE = 64 };

/* Makes room for one more round, step or source, unless the plan is out of memory. */
#define MAKE_ROOM(plan, item)                                                                                          \
    ((plan)->out_of_memory |= !TUTTI_RESERVE((plan)->item##s, (plan)->item##_capacity, (plan)->item##_count + 1))

void tutti_begin_round(struct tutti_builder *b, bool overwrites_sends) {
    struct tutti_plan *plan = b->plan;
    MAKE_ROOM(plan, round);
    if (!plan->out_of_memory)
        plan->rounds[plan->round_count++] =
            (struct tutti_round){.first_step = plan->step_count, .overwrites_sends = overwrites_sends};
}

void tutti_mark_crossing(struct tutti_builder *b) {
    if (!b->plan->out_of_memory)
        b->plan->rounds[b->plan->round_count - 1].ends_stage = true;
}

static void add_step(struct tutti_builder *b, struct tutti_step step) {
    struct tutti_plan *plan = b->plan;
    MAKE_ROOM(plan, step);
    if (plan->out_of_memory)
        return;
    step.lag = b->lag;

    step.first_source = plan->source_count;
    plan->steps[plan->step_count++] = step;
    plan->rounds[plan->round_count - 1].step_count++;
}

void tutti_add_source(struct tutti_builder *b, int peer, struct tutti_range from) {
    struct tutti_plan *plan = b->plan;
    MAKE_ROOM(plan, source);
    if (plan->out_of_memory)
        return;
    plan->sources[plan->source_count++] = (struct tutti_source){peer == b->rank ? TUTTI_LOCAL : peer, from};
    plan->steps[plan->step_count - 1].source_count++;
}

void tutti_add_send(struct tutti_builder *b, int peer, struct tutti_range from, size_t count) {
    add_step(b, (struct tutti_step){.action = TUTTI_SEND, .peer = peer, .range = from, .count = count});
}

void tutti_add_contribution(struct tutti_builder *b, int peer, struct tutti_range from, size_t count) {
    add_step(b,
             (struct tutti_step){.action = TUTTI_SEND, .peer = peer, .range = from, .count = count, .reduced = true});
}

void tutti_add_receive(struct tutti_builder *b, int peer, struct tutti_range to, size_t count) {
    add_step(b, (struct tutti_step){.action = TUTTI_COPY, .range = to, .count = count});
    tutti_add_source(b, peer, to);
}

void tutti_add_copy(struct tutti_builder *b, struct tutti_range from, struct tutti_range to, size_t count) {
    add_step(b, (struct tutti_step){.action = TUTTI_COPY, .range = to, .count = count});
    tutti_add_source(b, TUTTI_LOCAL, from);
}

void tutti_add_reduce(struct tutti_builder *b, struct tutti_range to, size_t count) {
    bool changes_nothing = b->nranks == 1 && b->call->op != TUTTI_PRE_MUL_SUM;
    add_step(b, (struct tutti_step){
                    .action = changes_nothing ? TUTTI_COPY : TUTTI_REDUCE_SOURCES, .range = to, .count = count});
}

void tutti_add_fold(struct tutti_builder *b, struct tutti_range to, size_t count, const struct tutti_source *sources,
                    int source_count) {
    tutti_add_reduce(b, to, count);
    for (int partial = 1; partial >= 0; partial--)
        for (const struct tutti_source *source = sources; source < sources + source_count; source++)
            if (source->range.partial == partial)
                tutti_add_source(b, source->peer, source->range);
}

void tutti_add_bias_round(struct tutti_builder *b, int parts) {
    if (!b->call->has_bias)
        return;
    tutti_begin_round(b, false);
    for (int i = 0; i < parts; i++) {
        struct tutti_block part = tutti_part(b, i, parts);
        add_step(b, (struct tutti_step){
                        .action = TUTTI_APPLY_BIAS, .range = tutti_output(part.offset), .count = part.count});
        tutti_add_source(b, TUTTI_LOCAL, tutti_output(part.offset));
        tutti_add_source(b, TUTTI_LOCAL, (struct tutti_range){.buffer = TUTTI_BIAS, .offset = part.offset});
    }
}

struct tutti_block tutti_part(const struct tutti_builder *b, int index, int parts) {
    size_t total = b->call->count;
    size_t length = (total + (size_t)parts - 1) / (size_t)parts;
    size_t grain = length < LONG_PART ? 1 : (size_t)CACHE_LINE >> tutti_type_log2(b->call->type);
    length = (length + grain - 1) / grain * grain;
    size_t offset = tutti_min((size_t)index * length, total);
    return (struct tutti_block){offset, tutti_min(length, total - offset)};
}

struct tutti_block tutti_block_of(const struct tutti_builder *b, int rank) {
    enum tutti_collective collective = b->call->collective;
    if (collective == TUTTI_ALL_REDUCE || collective == TUTTI_REDUCE || collective == TUTTI_BROADCAST)
        return tutti_part(b, rank, b->nranks);
    return (struct tutti_block){(size_t)rank * b->call->count, b->call->count};
}
