/* Every algorithm's plans, through the symbolic checker, and their size. */
#include "tests/support/harness.h"
#include "tests/support/plan_checker.h"
#include "tests/support/random.h"

#include <inttypes.h>

enum { EVERY_RANK_COUNT_UP_TO = 17, MOST_INVARIANT_RANKS = 36, SMALL_SLICE_BYTES = 8 };

static struct plan_team team;

static void assert_right(const struct plan_case *spec) {
    const struct tutti_call *call = &spec->call;
    assert_true(plan_team_build(&team, spec));
    const char *fault = check_plans(&team);
    if (fault)
        fail_msg("%s by %s, %d ranks, %d a node, placement %" PRIu64
                 ", %zu of %s, %s, root %d, bias %d, in place %#" PRIx64
                 ", %zu bytes a slice, batch-invariant %d, way %d, shuffled %d: %s",
                 tutti_collective_names[call->collective], tutti_algorithm_names[spec->algorithm], spec->nranks,
                 spec->node_size, spec->placement, call->count, tutti_type_names[call->type], tutti_op_names[call->op],
                 call->root, call->has_bias, spec->in_place, spec->slice_bytes, spec->batch_invariant, spec->way,
                 spec->rails_are_shuffled, fault);
}

/* No rank in place, all, and some; with and without a bias. The type and the operator are left to chance. */
static void assert_right_in_any_buffers(struct plan_case *spec) {
    struct tutti_call *call = &spec->call;
    const uint64_t in_place[] = {0, UINT64_MAX, random_bits(&spec->seed)};
    for (size_t i = 0; i < TUTTI_LENGTH(in_place); i++) {
        for (int bias = 0; bias <= (call->collective == TUTTI_ALL_REDUCE); bias++) {
            spec->in_place = in_place[i];
            call->has_bias = bias;
            call->type = (ncclDataType_t)random_below(&spec->seed, ncclNumTypes);
            call->op = tutti_reduces(call->collective) ? (int)random_below(&spec->seed, TUTTI_PRE_MUL_SUM + 1) : 0;
            assert_right(spec);
        }
    }
}

/* How the plan is pipelined is left to chance. */
static void check_if_it_fits(struct plan_case spec, void (*check)(struct plan_case *)) {
    static uint64_t chance;
    chance += !chance * test_seed();
    spec.way = tutti_needs_whole_ranges(spec.algorithm) ? UNPIPELINED : random_below(&chance, 3);
    spec.rails_are_shuffled = random_below(&chance, 2);
    spec.narrow_partials = random_below(&chance, 2);
    spec.nodes_are_caches = spec.way == UNPIPELINED && !spec.narrow_partials && !spec.batch_invariant;
    struct tutti_topology topology = plan_topology(&spec);
    if (tutti_plan_fits(&spec.call, &topology, spec.algorithm))
        check(&spec);
}

/* Plans are tried on one node, with every size of node that divides the ranks if they take the nodes into account, and
 * with a last node that is short. Those are also tried with ranks that are scattered over nodes of any size. Past 64
 * ranks there is one size of node. */
static void for_each_node_size(struct plan_case spec, void (*check)(struct plan_case *)) {
    bool has_nodes = spec.algorithm >= TUTTI_TWO_LEVEL || spec.algorithm == TUTTI_RING || spec.algorithm == TUTTI_TREE;
    spec.node_size = spec.nranks;
    if (has_nodes && spec.nranks < SYMBOL_MAX_RANKS)
        check_if_it_fits(spec, check);
    for (spec.node_size = 1; has_nodes && spec.nranks <= EXACT_RANKS && spec.node_size < spec.nranks; spec.node_size++)
        if (spec.nranks % spec.node_size == 0)
            check_if_it_fits(spec, check);
    spec.node_size = spec.nranks > EXACT_RANKS ? 7 : 2 + (int)random_below(&spec.seed, (uint64_t)spec.nranks / 2 + 1);
    check_if_it_fits(spec, check);
    spec.placement = 1 + random_below(&spec.seed, 1 << 30);
    if (has_nodes && spec.nranks <= EXACT_RANKS)
        check_if_it_fits(spec, check);
}

static bool has_batch_invariant_form(enum tutti_collective collective, enum tutti_algorithm algorithm) {
    if (collective == TUTTI_ALL_REDUCE)
        return algorithm == TUTTI_TREE;
    return collective == TUTTI_REDUCE_SCATTER && (algorithm == TUTTI_RING || algorithm == TUTTI_TWO_LEVEL);
}

static void for_each_algorithm(int nranks, void (*check)(struct plan_case *)) {
    for (enum tutti_collective collective = 0; collective < TUTTI_SEND_RECV; collective++) {
        assert_true(tutti_plan_exists(collective, TUTTI_DIRECT));
        for (enum tutti_algorithm algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++) {
            struct plan_case spec = {.call = {.collective = collective, .type = ncclFloat32},
                                     .algorithm = algorithm,
                                     .nranks = nranks,
                                     .slice_bytes = TUTTI_SLICE_BYTES,
                                     .seed = test_seed() + (uint64_t)nranks};
            for_each_node_size(spec, check);
            spec.batch_invariant = has_batch_invariant_form(collective, algorithm);
            if (spec.batch_invariant && nranks <= MOST_INVARIANT_RANKS)
                for_each_node_size(spec, check);
        }
    }
}

static bool has_block_per_rank(enum tutti_collective collective) {
    return collective != TUTTI_ALL_REDUCE && collective != TUTTI_REDUCE && collective != TUTTI_BROADCAST;
}

static void check_counts(struct plan_case *spec) {
    size_t parts = has_block_per_rank(spec->call.collective) ? 2 : (size_t)spec->nranks;
    const size_t counts[] = {0, 1, parts - 1, parts, parts + 1, 5 * parts - 1};
    for (size_t i = 0; i < TUTTI_LENGTH(counts); i++) {
        spec->call.count = counts[i];
        spec->slice_bytes = SMALL_SLICE_BYTES;
        assert_right_in_any_buffers(spec);
    }
    spec->slice_bytes = TUTTI_SLICE_BYTES;
    assert_right_in_any_buffers(spec);
}

static void check_every_root(struct plan_case *spec) {
    int roots = tutti_has_root(spec->call.collective) ? spec->nranks : 1;
    for (spec->call.root = 0; spec->call.root < roots; spec->call.root++)
        check_counts(spec);
}

static void plans_are_right_for_every_root_up_to_17_ranks(void **state) {
    for (int nranks = 1; nranks <= EVERY_RANK_COUNT_UP_TO; nranks += SANITIZED ? 5 : 1)
        for_each_algorithm(nranks, check_every_root);
}

/* Parts of uneven length, in two slices where that is affordable, with some ranks in place. */
static void check_one_case(struct plan_case *spec) {
    struct tutti_call *call = &spec->call;
    bool is_large = spec->nranks > EXACT_RANKS,
         is_cut_up = spec->algorithm != TUTTI_DIRECT && spec->algorithm != TUTTI_RECURSIVE_DOUBLING;
    call->root = tutti_has_root(call->collective) ? (int)random_below(&spec->seed, (uint64_t)spec->nranks) : 0;
    call->count = has_block_per_rank(call->collective) || !is_cut_up ? (is_large ? 1 : 3)
                                                                     : (is_large ? 1 : 3) * (size_t)spec->nranks - 1;
    call->has_bias = call->collective == TUTTI_ALL_REDUCE && !is_large;
    spec->slice_bytes = is_large ? 32 * SMALL_SLICE_BYTES : SMALL_SLICE_BYTES;
    spec->in_place = random_bits(&spec->seed);
    assert_right(spec);
}

static void plans_are_right_for_every_count_up_to_64_ranks(void **state) {
    for (int nranks = EVERY_RANK_COUNT_UP_TO + 1; nranks <= EXACT_RANKS; nranks += SANITIZED ? 23 : 1)
        for_each_algorithm(nranks, check_one_case);
}

static void plans_are_right_for_samples_up_to_1024_ranks(void **state) {
    static const int rank_counts[] = {65, 127, 252, SYMBOL_MAX_RANKS};
    for (size_t i = 0; i < TUTTI_LENGTH(rank_counts) - (SANITIZED ? 2 : 0); i++)
        for_each_algorithm(rank_counts[i], check_one_case);
    plan_team_free(&team);
}

static void two_level_plans_are_right_wherever_the_ranks_are(void **state) {
    for (uint64_t placement = 1; placement <= (SANITIZED ? 100 : 1500); placement++) {
        struct plan_case spec = {.call.type = ncclFloat32,
                                 .nranks = placement % 2 ? 5 : 3 + (int)(placement / 2 % 14),
                                 .node_size = 1 + (int)(placement / 2 % 5),
                                 .placement = placement + test_seed(),
                                 .seed = placement};
        for (spec.call.collective = 0; spec.call.collective < TUTTI_SEND_RECV; spec.call.collective++)
            for (spec.algorithm = TUTTI_TWO_SHOT; spec.algorithm < TUTTI_ALGORITHM_COUNT; spec.algorithm++)
                for (int invariant = 0; invariant <= has_batch_invariant_form(spec.call.collective, spec.algorithm);) {
                    spec.batch_invariant = invariant++;
                    check_if_it_fits(spec, check_one_case);
                }
    }
}

/* From 1024 elements on, parts are rounded up to cache lines, which leaves the last one short. */
static void check_long_parts(struct plan_case *spec) {
    spec->call.count = 1025 * (has_block_per_rank(spec->call.collective) ? 1 : (size_t)spec->nranks) + 1;
    spec->slice_bytes = 1000;
    assert_right_in_any_buffers(spec);
}

static void plans_are_right_with_long_parts(void **state) {
    for (int nranks = 2; nranks <= 5; nranks++)
        for_each_algorithm(nranks, check_long_parts);
}

static void check_every_type_and_operator(struct plan_case *spec) {
    struct tutti_call *call = &spec->call;
    call->count = 11;
    spec->slice_bytes = 4; /* less than some elements */
    for (call->type = 0; call->type < ncclNumTypes; call->type++)
        for (call->op = 0; call->op <= (tutti_reduces(call->collective) ? TUTTI_PRE_MUL_SUM : 0); call->op++)
            assert_right(spec);
}

static void plans_are_right_for_every_type_and_operator(void **state) {
    for (int nranks = 1; nranks <= 4; nranks++)
        for_each_algorithm(nranks, check_every_type_and_operator);
}

/* Too long to run, so this adds up what the steps write, and finds each step's last slice within the passes. */
static void assert_covers_output(const struct plan_member *member) {
    const struct tutti_plan *plan = &member->plan;
    size_t written = 0, wanted = 0;
    for (const struct tutti_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        size_t last = step->count ? (step->count - 1) / plan->slice : 0, turns = tutti_plan_turns(plan);
        struct tutti_plan_cursor at = {.pass = step->lag + last / turns, .turn = (int)(last % turns)};
        struct tutti_slice slice = {0};
        assert_true(at.pass < plan->passes && tutti_plan_slice(plan, step, &at, &slice));
        assert_int_equal(slice.first + slice.count, step->count);
        if (step->action == TUTTI_SEND || step->range.buffer != TUTTI_OUTPUT)
            continue;
        assert_true(step->range.offset + step->count <= member->buffers[TUTTI_OUTPUT].length);
        written += step->count;
    }
    if (member->call.collective != TUTTI_ALL_TO_ALL_V)
        wanted = member->buffers[TUTTI_OUTPUT].length;
    for (int peer = 0; member->call.received.counts && peer < team.spec.nranks; peer++)
        wanted += member->call.received.counts[peer];
    assert_int_equal(written, wanted);
}

static size_t count_pieces(const struct tutti_plan *plan) {
    return (size_t)plan->round_count + (size_t)plan->step_count + (size_t)plan->source_count + plan->scratch_slots;
}

/* Between hosts, a plan has a slot for each of the transfers that fill the window. */
static size_t most_scratch(const struct plan_case *spec, const struct tutti_plan *plan) {
    if (plan->slice == TUTTI_UNSLICED)
        return 2 * (size_t)TUTTI_LARGEST_UNSLICED_BYTES;
    return tutti_max(2, plan->max_lag + 1) * spec->slice_bytes *
           (spec->node_size < spec->nranks ? TUTTI_BUFFERED_SLICES : 1);
}

static void check_size(struct plan_case *spec) {
    static const size_t counts[] = {0, 50000, ((size_t)1 << 31) + 1, ((size_t)1 << 32) + 5, ((size_t)1 << 50) - 1};
    size_t pieces[SYMBOL_MAX_RANKS] = {0};
    spec->nodes_are_caches = false; /* a small all-reduce would be another algorithm */
    for (size_t i = 0; i < TUTTI_LENGTH(counts); i++) {
        struct tutti_topology topology = plan_topology(spec);
        spec->call.count = counts[i];
        if (!tutti_plan_fits(&spec->call, &topology, spec->algorithm))
            continue;
        assert_true(plan_team_build(&team, spec));
        for (int rank = 0; rank < spec->nranks; rank++) {
            const struct tutti_plan *plan = &team.members[rank].plan;
            if (i == 0)
                pieces[rank] = count_pieces(plan);
            if (spec->node_size >= spec->nranks)
                assert_int_equal(count_pieces(plan), pieces[rank]);
            else /* stages split rounds, and an all-to-all of small blocks takes several turns in one */
                assert_in_range(count_pieces(plan), 0, 3 * pieces[rank]);
            if (plan->scratch_elements * sizeof(float) > most_scratch(spec, plan))
                fail_msg("%s by %s on %d ranks, %d a node, has %zu elements of scratch",
                         tutti_collective_names[spec->call.collective], tutti_algorithm_names[spec->algorithm],
                         spec->nranks, spec->node_size, plan->scratch_elements);
            assert_covers_output(&team.members[rank]);
        }
    }
}

static void a_plans_size_and_scratch_do_not_grow_with_the_count(void **state) {
    for (int nranks = 1; nranks <= EVERY_RANK_COUNT_UP_TO; nranks++)
        for_each_algorithm(nranks, check_size);
}

static void check_rebuilding(struct plan_case *spec) {
    const struct tutti_plan *plan = &team.members[0].plan;
    plan_team_free(&team);
    spec->call.count = 101;
    assert_true(plan_team_build(&team, spec));
    const struct tutti_plan before = *plan;
    spec->call.count = 100;
    assert_right(spec);
    assert_true(plan->rounds == before.rounds && plan->steps == before.steps && plan->sources == before.sources);
}

static void building_again_reuses_the_memory(void **state) {
    for_each_algorithm(6, check_rebuilding);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(plans_are_right_for_every_root_up_to_17_ranks),
        TEST(plans_are_right_for_every_count_up_to_64_ranks),
        TEST(plans_are_right_for_samples_up_to_1024_ranks),
        TEST(two_level_plans_are_right_wherever_the_ranks_are),
        TEST(plans_are_right_with_long_parts),
        TEST(plans_are_right_for_every_type_and_operator),
        TEST(a_plans_size_and_scratch_do_not_grow_with_the_count),
        TEST(building_again_reuses_the_memory),
    };
    return RUN_TESTS(tests, argc, argv);
}
