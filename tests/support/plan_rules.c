#include "tests/support/plan_rules.h"

#include <stdlib.h>

enum { MAX_ACCESSES = 8 * SYMBOL_MAX_RANKS };

struct access {
    const struct tutti_step *step;
    size_t start, end;
    bool writes;
};

struct review {
    const struct plan_member *member;
    const int *host_of;
    int rank, nranks, last_peers[2];
    uint64_t sent_to[SYMBOL_MAX_RANKS / 64], received_from[SYMBOL_MAX_RANKS / 64];
    struct access *accesses;
    int access_count;
};

static const char *note_peer(struct review *review, uint64_t *seen, int peer) {
    if (peer < 0 || peer >= review->nranks || peer == review->rank)
        return "a peer is not another rank";
    int *last = &review->last_peers[seen == review->sent_to];
    if (seen[peer / 64] >> peer % 64 & 1 && (review->host_of[peer] == review->host_of[review->rank] || peer != *last))
        return "a round uses a connection twice";
    *last = peer;
    seen[peer / 64] |= (uint64_t)1 << peer % 64;
    return NULL;
}

static const char *note_access(struct review *review, const struct tutti_step *step, const struct tutti_range *range,
                               const struct tutti_slice *slice) {
    size_t length = review->member->buffers[range->buffer].length;
    size_t offset = tutti_plan_locate(&review->member->plan, range, slice);
    bool writes = range == &step->range && step->action != TUTTI_SEND;
    if (offset > length || slice->count > length - offset)
        return "a range leaves its buffer";
    if (writes && range->buffer != TUTTI_OUTPUT && range->buffer != TUTTI_SCRATCH)
        return "a step writes to what is neither output nor scratch";
    if (range->partial && range->buffer != TUTTI_SCRATCH)
        return "only scratch has room for partial results";
    if (review->access_count == MAX_ACCESSES)
        return "a round is too wide to check";
    size_t start = plan_address(review->member, range, slice);
    review->accesses[review->access_count++] = (struct access){step, start, start + slice->count, writes};
    return NULL;
}

static bool has_right_source_count(const struct tutti_step *step) {
    static const int counts[] = {[TUTTI_SEND] = 0, [TUTTI_COPY] = 1, [TUTTI_APPLY_BIAS] = 2};
    return step->action == TUTTI_REDUCE_SOURCES ? step->source_count > 0 : step->source_count == counts[step->action];
}

static const char *note_step(struct review *review, const struct tutti_step *step, const struct tutti_slice *slice) {
    if (!has_right_source_count(step))
        return "a step has the wrong number of sources";
    int first_access = review->access_count;
    const char *fault = note_access(review, step, &step->range, slice);
    if (!fault && step->action == TUTTI_SEND)
        return note_peer(review, review->sent_to, step->peer);
    for (int i = 0; !fault && i < step->source_count; i++) {
        const struct tutti_source *source = &review->member->plan.sources[step->first_source + i];
        fault = source->peer == TUTTI_LOCAL ? note_access(review, step, &source->range, slice)
                                            : note_peer(review, review->received_from, source->peer);
    }
    /* An executor skips a copy onto itself. */
    struct access *own = &review->accesses[first_access];
    if (step->action == TUTTI_COPY && review->access_count == first_access + 2 && own[0].start == own[1].start)
        own[0].writes = false;
    return fault;
}

static const char *find_clash(const struct tutti_round *round, const struct access *write, const struct access *other) {
    if (tutti_max(write->start, other->start) >= tutti_min(write->end, other->end))
        return NULL;
    if (other->writes)
        return "two steps write the same element";
    if (other->step != write->step && !(round->overwrites_sends && other->step->action == TUTTI_SEND))
        return "a step writes what another reads";
    return write->start == other->start ? NULL : "overlapping ranges start at different elements";
}

static bool is_real_write(const struct access *access) {
    return access->writes && access->start < access->end;
}

static int compare_accesses(const void *first, const void *second) {
    const struct access *a = first, *b = second;
    return is_real_write(a) != is_real_write(b) ? is_real_write(b) - is_real_write(a)
                                                : (a->start > b->start) - (a->start < b->start);
}

/* Sorted, the writes come first, and then the reads. */
static const char *find_any_clash(const struct review *review, const struct tutti_round *round) {
    const struct access *write = review->accesses, *end = write + review->access_count, *reads = write;
    const char *fault = NULL;
    qsort(review->accesses, (size_t)review->access_count, sizeof *write, compare_accesses);
    for (; reads < end && is_real_write(reads) && !fault; reads++)
        fault = reads > write ? find_clash(round, reads - 1, reads) : NULL;
    for (const struct access *read = reads; read < end && !fault; read++) {
        while (write < reads && write->end <= read->start)
            write++;
        for (const struct access *near = write; near < reads && near->start < read->end && !fault; near++)
            fault = find_clash(round, near, read);
    }
    return fault;
}

const char *plan_round_fault(const struct plan_team *team, int rank, const struct tutti_round *round,
                             const struct tutti_plan_cursor *at) {
    struct access accesses[MAX_ACCESSES];
    struct review review = {.member = &team->members[rank],
                            .host_of = team->host_of,
                            .last_peers = {-1, -1},
                            .rank = rank,
                            .nranks = team->spec.nranks,
                            .accesses = accesses};
    const struct tutti_plan *plan = &review.member->plan;
    int width = round->step_count;
    for (int i = 0; i < round->step_count; i++) {
        const struct tutti_step *step = &plan->steps[round->first_step + i];
        struct tutti_slice slice;
        const char *fault = tutti_plan_slice(plan, step, at, &slice) ? note_step(&review, step, &slice) : NULL;
        if (fault)
            return fault;
        width += step->source_count;
    }
    return width > plan->widest_round ? "a round is wider than the plan says" : find_any_clash(&review, round);
}
