#include "tests/support/plan_team.h"

#include "tests/support/placement.h"
#include "tests/support/random.h"

static bool is_in_place(const struct plan_case *spec, int rank) {
    return spec->in_place >> rank % 64 & 1;
}

struct tutti_topology plan_topology(const struct plan_case *spec) {
    const struct tutti_hosts hosts = place_ranks(spec->nranks, spec->node_size, spec->placement);
    return (struct tutti_topology){.nranks = spec->nranks,
                                   .hosts = hosts,
                                   .rails.hosts = spec->rails_are_shuffled ? shuffle_places(&hosts) : hosts,
                                   .sizes = {spec->slice_bytes, .window = spec->way ? TUTTI_FULL_WINDOW : 1},
                                   .on_gpu = spec->way == ON_GPU,
                                   .batch_invariant = spec->batch_invariant,
                                   .hosts_are_caches = spec->nodes_are_caches,
                                   .narrow_partials = spec->narrow_partials};
}

/* A rank that works in place receives as much from a peer as it sends to it. */
static void draw_share_counts(struct plan_team *team, uint64_t *random) {
    const struct plan_case *spec = &team->spec;
    for (int rank = 0; rank < spec->nranks; rank++) {
        for (int peer = 0; peer < spec->nranks; peer++) {
            size_t count = random_below(random, 4) ? random_below(random, spec->call.count + 1) : 0;
            if (peer < rank && (is_in_place(spec, rank) || is_in_place(spec, peer)))
                count = team->members[peer].sent.counts[rank];
            team->members[rank].sent.counts[peer] = team->members[peer].received.counts[rank] = count;
        }
    }
}

/* Shares lie out of order and with gaps, and an empty one's offset is nonsense. Gives the buffer's length. */
static size_t draw_share_offsets(struct share_table *shares, int nranks, uint64_t *random) {
    size_t length = 0;
    int first = (int)random_below(random, (uint64_t)nranks);
    for (int i = 0; i < nranks; i++) {
        int peer = (first + i) % nranks;
        shares->offsets[peer] = shares->counts[peer] ? length : SIZE_MAX / 2;
        length += shares->counts[peer] + random_below(random, 2);
    }
    return length;
}

static void place_shares(struct plan_member *member, int nranks, uint64_t *random) {
    struct extent *input = &member->buffers[TUTTI_INPUT], *output = &member->buffers[TUTTI_OUTPUT];
    const struct share_table *received = member->call.in_place ? &member->sent : &member->received;
    input->length = draw_share_offsets(&member->sent, nranks, random);
    output->length = member->call.in_place ? input->length : draw_share_offsets(&member->received, nranks, random);
    member->call.count = 0;
    member->call.sent = (struct tutti_shares){member->sent.counts, member->sent.offsets};
    member->call.received = (struct tutti_shares){received->counts, received->offsets};
}

static void size_buffers(struct plan_member *member, int rank, int nranks) {
    size_t all = (size_t)nranks, at_root = rank == member->call.root;
    const size_t blocks[TUTTI_COLLECTIVE_COUNT][2] = {
        [TUTTI_ALL_REDUCE] = {1, 1},          [TUTTI_REDUCE] = {1, at_root},    [TUTTI_REDUCE_SCATTER] = {all, 1},
        [TUTTI_ALL_GATHER] = {1, all},        [TUTTI_BROADCAST] = {at_root, 1}, [TUTTI_GATHER] = {1, at_root * all},
        [TUTTI_SCATTER] = {at_root * all, 1}, [TUTTI_ALL_TO_ALL] = {all, all}};
    member->buffers[TUTTI_INPUT].length = blocks[member->call.collective][0] * member->call.count;
    member->buffers[TUTTI_OUTPUT].length = blocks[member->call.collective][1] * member->call.count;
}

/* In place, the shorter of input and output is this rank's block of the longer. */
static void place_buffers(struct plan_member *member, int rank) {
    struct extent *input = &member->buffers[TUTTI_INPUT], *output = &member->buffers[TUTTI_OUTPUT];
    input->start = output->start = 0;
    if (!member->call.in_place)
        output->start = input->length;
    else if (input->length < output->length)
        input->start = (size_t)rank * input->length;
    else if (output->length < input->length)
        output->start = (size_t)rank * output->length;
    struct extent bias = {input->length + output->length, member->call.has_bias ? output->length : 0};
    member->buffers[TUTTI_BIAS] = bias;
    member->buffers[TUTTI_SCRATCH] = (struct extent){bias.start + bias.length, member->plan.scratch_elements};
}

bool plan_team_build(struct plan_team *team, const struct plan_case *spec) {
    uint64_t random = spec->seed;
    bool has_shares = spec->call.collective == TUTTI_ALL_TO_ALL_V;
    const struct tutti_topology topology = plan_topology(spec);
    team->spec = *spec;
    team->host_of = topology.hosts.host_of;
    team->everyone = 0;
    if (has_shares)
        draw_share_counts(team, &random);
    for (int rank = 0; rank < spec->nranks; rank++) {
        struct plan_member *member = &team->members[rank];
        team->everyone += rank_weight(rank);
        member->call = spec->call;
        member->call.in_place = is_in_place(spec, rank);
        if (has_shares)
            place_shares(member, spec->nranks, &random);
        else
            size_buffers(member, rank, spec->nranks);
        if (!tutti_plan_build(&member->plan, &member->call, rank, &topology, spec->algorithm, spec->slice_bytes))
            return false;
        place_buffers(member, rank);
    }
    return true;
}

void plan_team_free(struct plan_team *team) {
    for (int rank = 0; rank < SYMBOL_MAX_RANKS; rank++)
        tutti_plan_free(&team->members[rank].plan);
}

static struct symbol input_of(size_t rank, size_t element) {
    return (struct symbol){.kind = SYMBOL_INPUT, .ranks = rank_weight((int)rank), .element = element};
}

/* A lone rank's input keeps every bit, unless it is scaled. */
static struct symbol reduction_of(const struct plan_team *team, int rank, size_t element) {
    const struct plan_case *spec = &team->spec;
    return (struct symbol){
        .kind = spec->nranks == 1 && spec->call.op != TUTTI_PRE_MUL_SUM ? SYMBOL_INPUT : SYMBOL_RESULT,
        .ranks = team->everyone,
        .element = element,
        .out_of_order = !(TUTTI_IN_RANK_ORDER >> spec->algorithm & 1),
        .biased_by = spec->call.has_bias ? rank_weight(rank) : 0,
    };
}

/* What lies between the shares stays as it was. */
static struct symbol shared_element(const struct plan_team *team, int rank, size_t element) {
    const struct tutti_call *call = &team->members[rank].call;
    for (int peer = 0; peer < team->spec.nranks; peer++) {
        size_t within = element - call->received.offsets[peer];
        if (within < call->received.counts[peer])
            return input_of((size_t)peer, team->members[peer].call.sent.offsets[rank] + within);
    }
    return call->in_place ? input_of((size_t)rank, element) : (struct symbol){0};
}

struct symbol plan_team_promise(const struct plan_team *team, int rank, size_t element) {
    const struct tutti_call *call = &team->spec.call;
    size_t own_block = (size_t)rank * call->count;
    switch (call->collective) {
    case TUTTI_ALL_REDUCE:
    case TUTTI_REDUCE:
        return reduction_of(team, rank, element);
    case TUTTI_REDUCE_SCATTER:
        return reduction_of(team, rank, own_block + element);
    case TUTTI_ALL_GATHER:
    case TUTTI_GATHER:
        return input_of(element / call->count, element % call->count);
    case TUTTI_BROADCAST:
        return input_of((size_t)call->root, element);
    case TUTTI_SCATTER:
        return input_of((size_t)call->root, own_block + element);
    case TUTTI_ALL_TO_ALL:
        return input_of(element / call->count, own_block + element % call->count);
    default:
        return shared_element(team, rank, element);
    }
}
