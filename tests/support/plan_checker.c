#include "tests/support/plan_checker.h"

#include "tests/support/plan_rules.h"

#include <stdio.h>
#include <stdlib.h>

/* An element on its way, and the send that it belongs to. An empty send puts one blank element through. */
struct element {
    const struct tutti_step *send;
    size_t count;
    struct symbol symbol;
    bool is_last;
};

/* It holds one element, unless it buffers the slices of a pipelined plan. */
struct connection {
    struct element *elements;
    uint32_t first, end, capacity, slices;
};

struct progress {
    struct tutti_slice slice;
    size_t done, total; /* elements; total is 0 if the step sits this pass out */
};

struct player {
    const struct plan_member *member;
    int rank;
    struct tutti_plan_cursor at;
    bool in_round;
    struct symbol *memory;
    struct progress *steps; /* of the round */
};

struct simulation {
    const struct plan_team *team;
    struct player runners[SYMBOL_MAX_RANKS];
    struct connection *connections;
    bool moved;
};

static char verdict[256];

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory)
        abort();
    return memory;
}

static struct connection *connection_between(const struct simulation *sim, int from, int to) {
    return &sim->connections[from * sim->team->spec.nranks + to];
}

static struct symbol *cell_at(const struct player *player, const struct tutti_range *range, const struct progress *at) {
    return &player->memory[plan_address(player->member, range, &at->slice) + at->done];
}

static const char *check_read(struct symbol symbol, const struct tutti_range *range) {
    if (symbol.kind == SYMBOL_UNWRITTEN)
        return "an element is read before it is written";
    return range->partial == (symbol.kind == SYMBOL_PARTIAL) ? NULL : "an element is read in the wrong type";
}

static bool is_empty(const struct connection *connection) {
    return connection->first == connection->end;
}

static bool is_buffered(const struct simulation *sim, const struct player *player, int peer) {
    return player->member->plan.depth && sim->team->host_of[peer] != sim->team->host_of[player->rank];
}

static int peer_of(const struct tutti_plan *plan, const struct tutti_step *step) {
    return step->action == TUTTI_SEND ? step->peer : plan->sources[step->first_source + step->source_count - 1].peer;
}

/* The transfers with one peer go in the order of their steps. Such a step has that peer as its last source. */
static bool awaits_its_turn(const struct player *player, const struct tutti_step *step, const struct progress *at) {
    const struct tutti_plan *plan = &player->member->plan;
    const bool sends = step->action == TUTTI_SEND;
    for (const struct tutti_step *earlier = step; at > player->steps;) {
        at--, earlier--;
        if (at->total && (earlier->action == TUTTI_SEND) == sends && peer_of(plan, earlier) != TUTTI_LOCAL)
            return at->done < at->total && peer_of(plan, earlier) == peer_of(plan, step);
    }
    return false;
}

static const char *advance_send(struct simulation *sim, const struct player *player, const struct tutti_step *step,
                                struct progress *at) {
    struct connection *connection = connection_between(sim, player->rank, step->peer);
    const struct symbol symbol = *cell_at(player, &step->range, at);
    if (is_buffered(sim, player, step->peer) ? connection->slices == TUTTI_BUFFERED_SLICES : !is_empty(connection))
        return NULL;
    if (is_empty(connection))
        connection->first = connection->end = 0;
    if (connection->end == connection->capacity &&
        !(connection->elements = realloc(connection->elements, (connection->capacity += connection->capacity + 1) *
                                                                   sizeof *connection->elements)))
        abort();
    connection->elements[connection->end++] = (struct element){step, at->slice.count, symbol, ++at->done == at->total};
    connection->slices += at->done == at->total;
    sim->moved = true;
    return at->slice.count ? check_read(symbol, &step->range) : NULL;
}

static const char *receive(const struct element *element, const struct tutti_step *step,
                           const struct tutti_source *source, size_t count) {
    const struct tutti_step *send = element->send;
    if (element->count != count)
        return "a send and its receive differ in count";
    if (send->range.partial != source->range.partial)
        return "a send and its receive differ in type";
    return send->reduced == (step->action == TUTTI_REDUCE_SOURCES) ? NULL : "a send is wrong about being reduced";
}

/* Works source number `index` of a step, which `rank` supplied, into the total. */
static const char *combine(const struct tutti_step *step, int index, int rank, struct symbol next,
                           struct symbol *total) {
    if (step->action == TUTTI_REDUCE_SOURCES)
        return symbol_fold(total, next, rank);
    if (index > 0)
        return symbol_add_bias(total, next);
    *total = next;
    return step->range.partial == (next.kind == SYMBOL_PARTIAL) ? NULL : "a copy changes the type";
}

static const char *take_source(struct simulation *sim, const struct player *player, const struct tutti_step *step,
                               int index, const struct progress *at, struct symbol *total) {
    const struct tutti_source *source = &player->member->plan.sources[step->first_source + index];
    if (source->peer != TUTTI_LOCAL) {
        struct connection *connection = connection_between(sim, source->peer, player->rank);
        const struct element *element = &connection->elements[connection->first++];
        connection->slices -= element->is_last;
        const char *fault = receive(element, step, source, at->slice.count);
        return fault || !at->slice.count ? fault : combine(step, index, source->peer, element->symbol, total);
    }
    if (!at->slice.count)
        return NULL;
    struct symbol next = *cell_at(player, &source->range, at);
    const char *fault = check_read(next, &source->range);
    return fault ? fault : combine(step, index, player->rank, next, total);
}

static const char *advance_write(struct simulation *sim, const struct player *player, const struct tutti_step *step,
                                 struct progress *at) {
    const struct tutti_source *sources = &player->member->plan.sources[step->first_source];
    for (int i = 0; i < step->source_count; i++)
        if (sources[i].peer != TUTTI_LOCAL && is_empty(connection_between(sim, sources[i].peer, player->rank)))
            return NULL;
    struct symbol total = {0};
    for (int i = 0; i < step->source_count; i++) {
        const char *fault = take_source(sim, player, step, i, at, &total);
        if (fault)
            return fault;
    }
    if (step->action == TUTTI_REDUCE_SOURCES && !step->range.partial)
        total.kind = SYMBOL_RESULT;
    if (at->slice.count)
        *cell_at(player, &step->range, at) = total;
    at->done++;
    sim->moved = true;
    return NULL;
}

static const char *begin_round(const struct simulation *sim, struct player *player, const struct tutti_round *round) {
    const struct tutti_plan *plan = &player->member->plan;
    for (int i = 0; i < round->step_count; i++) {
        struct progress *at = &player->steps[i];
        bool runs = tutti_plan_slice(plan, &plan->steps[round->first_step + i], &player->at, &at->slice);
        at->done = 0;
        at->total = runs ? tutti_max(at->slice.count, 1) : 0;
    }
    player->in_round = true;
    return plan_round_fault(sim->team, player->rank, round, &player->at);
}

static void end_round(struct simulation *sim, struct player *player) {
    player->in_round = false;
    sim->moved = true;
    tutti_plan_next(&player->member->plan, &player->at);
}

/* How many elements the steps that write may have done. */
static size_t write_limit(const struct player *player, const struct tutti_round *round) {
    size_t limit = SIZE_MAX;
    for (int i = 0; round->overwrites_sends && i < round->step_count; i++) {
        const struct progress *at = &player->steps[i];
        if (player->member->plan.steps[round->first_step + i].action == TUTTI_SEND && at->done < at->total)
            limit = tutti_min(limit, at->done);
    }
    return limit;
}

static bool is_fanned_out(const struct simulation *sim, const struct player *player, const struct tutti_step *step) {
    return step->fans_out && !is_buffered(sim, player, step->peer);
}

/* How many elements all readers of the round's fan-out have taken. Only the next one may be written. */
static size_t count_fanned_out(const struct simulation *sim, const struct player *player,
                               const struct tutti_round *round) {
    size_t taken = SIZE_MAX;
    for (int i = 0; round->fans_out && i < round->step_count; i++) {
        const struct tutti_step *step = &player->member->plan.steps[round->first_step + i];
        const size_t done = player->steps[i].done;
        if (is_fanned_out(sim, player, step))
            taken = tutti_min(taken, done - (done && !is_empty(connection_between(sim, player->rank, step->peer))));
    }
    return taken;
}

/* Moves each step of the rank's round on by at most one element. */
static const char *take_turn(struct simulation *sim, struct player *player) {
    const struct tutti_plan *plan = &player->member->plan;
    const struct tutti_round *round = &plan->rounds[player->at.round];
    const char *fault = player->in_round ? NULL : begin_round(sim, player, round);
    size_t limit = write_limit(player, round), fanned_out = count_fanned_out(sim, player, round);
    bool waits = false;
    for (int i = 0; !fault && i < round->step_count; i++) {
        const struct tutti_step *step = &plan->steps[round->first_step + i];
        struct progress *at = &player->steps[i];
        if (at->done < at->total &&
            ((at->done > fanned_out && is_fanned_out(sim, player, step)) || awaits_its_turn(player, step, at))) {
            waits = true;
        } else if (step->action == TUTTI_SEND && at->total) {
            fault = at->done < at->total ? advance_send(sim, player, step, at) : NULL;
            waits |= !round->overwrites_sends && !is_buffered(sim, player, step->peer) &&
                     !is_empty(connection_between(sim, player->rank, step->peer));
        } else if (at->done < tutti_min(at->total, limit)) {
            fault = advance_write(sim, player, step, at);
        }
        waits |= at->done < at->total;
    }
    if (!fault && !waits)
        end_round(sim, player);
    return fault;
}

static const char *blame(const struct player *player, const char *fault) {
    snprintf(verdict, sizeof verdict, "rank %d, pass %zu, round %d: %s", player->rank, player->at.pass,
             player->at.round, fault);
    return verdict;
}

static const char *run_to_end(struct simulation *sim) {
    const struct player *unfinished;
    do {
        unfinished = NULL;
        sim->moved = false;
        for (struct player *player = sim->runners; player < sim->runners + sim->team->spec.nranks; player++) {
            if (player->at.pass == player->member->plan.passes)
                continue;
            const char *fault = take_turn(sim, player);
            if (fault)
                return blame(player, fault);
            unfinished = player;
        }
    } while (sim->moved);
    return unfinished ? blame(unfinished, "deadlock") : NULL;
}

static const struct symbol *first_result(const struct simulation *sim) {
    return &sim->runners->memory[sim->runners->member->buffers[TUTTI_OUTPUT].start];
}

static const char *check_outcome(const struct simulation *sim, const struct player *player) {
    for (int peer = 0; peer < sim->team->spec.nranks; peer++)
        if (!is_empty(connection_between(sim, player->rank, peer)))
            return blame(player, "a send is never received");
    struct extent output = player->member->buffers[TUTTI_OUTPUT];
    for (size_t element = 0; element < output.length; element++) {
        struct symbol found = player->memory[output.start + element];
        const char *fault = symbol_compare(found, plan_team_promise(sim->team, player->rank, element));
        if (!fault && sim->team->spec.batch_invariant && found.association != first_result(sim)->association)
            fault = "is folded in another order than rank 0's first";
        if (fault) {
            snprintf(verdict, sizeof verdict, "rank %d: output element %zu %s", player->rank, element, fault);
            return verdict;
        }
    }
    return NULL;
}

static void fill_buffer(const struct player *player, enum tutti_buffer buffer, enum symbol_kind kind) {
    struct extent extent = player->member->buffers[buffer];
    for (size_t element = 0; element < extent.length; element++)
        player->memory[extent.start + element] = (struct symbol){
            .kind = kind, .ranks = rank_weight(player->rank), .highest = player->rank, .element = element};
}

static struct player make_runner(const struct plan_member *member, int rank) {
    struct extent last = member->buffers[TUTTI_SCRATCH];
    struct player player = {.member = member,
                            .rank = rank,
                            .memory = allocate(last.start + last.length, sizeof *player.memory),
                            .steps = allocate((size_t)member->plan.widest_round + 1, sizeof *player.steps)};
    fill_buffer(&player, TUTTI_INPUT, SYMBOL_INPUT);
    fill_buffer(&player, TUTTI_BIAS, SYMBOL_BIAS);
    return player;
}

const char *check_plans(const struct plan_team *team) {
    const int nranks = team->spec.nranks;
    for (int rank = 0; rank < nranks; rank++)
        if (team->members[rank].plan.slice != team->members[0].plan.slice ||
            team->members[rank].plan.depth != team->members[0].plan.depth)
            return "the ranks' slices differ";
    struct simulation sim = {.team = team,
                             .connections = allocate((size_t)nranks * (size_t)nranks, sizeof *sim.connections)};
    for (int rank = 0; rank < nranks; rank++)
        sim.runners[rank] = make_runner(&team->members[rank], rank);
    const char *fault = run_to_end(&sim);
    for (int rank = 0; !fault && rank < nranks; rank++)
        fault = check_outcome(&sim, &sim.runners[rank]);
    for (int rank = 0; rank < nranks; rank++) {
        free(sim.runners[rank].memory);
        free(sim.runners[rank].steps);
    }
    for (int i = 0; i < nranks * nranks; i++)
        if (sim.connections[i].capacity)
            free(sim.connections[i].elements);
    free(sim.connections);
    return fault;
}
