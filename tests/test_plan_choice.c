/* Which algorithm a call gets. */
#include "core/plan/cost.h"
#include "core/util/settings.h"
#include "tests/support/harness.h"
#include "tests/support/placement.h"
#include "tests/support/random.h"

enum { ALL_ALGORITHMS = (1 << TUTTI_ALGORITHM_COUNT) - 1 };
#define LINKS .shared_memory = {0.3, 0.05, 1e-4}, .network = {8, 3, 3e-4}, .sizes = {1 << 18, 1 << 18, 1 << 17, 1}
#define LARGE ((size_t)1 << 28)

struct situation {
    struct tutti_call call;
    struct tutti_topology topology;
    struct tutti_policy policy;
    unsigned usable; /* the algorithms that exist and are allowed */
};

static enum tutti_algorithm choose(const struct situation *at) {
    return tutti_plan_choose(&at->call, &at->topology, &at->policy);
}

static void for_each_policy(struct situation at, void (*check)(const struct situation *)) {
    static uint64_t chance;
    for (int i = 0; i < 6; i++) {
        unsigned mask = i == 0  ? ALL_ALGORITHMS
                        : i < 3 ? 1u << random_below(&chance, TUTTI_ALGORITHM_COUNT)
                                : random_bits(&chance) & ALL_ALGORITHMS;
        at.topology.hosts = place_ranks(at.topology.nranks, 4, 0);
        at.policy.allowed[at.call.collective] = (uint16_t)mask;
        at.usable = 0;
        for (enum tutti_algorithm algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++)
            at.usable |= mask & (unsigned)tutti_plan_fits(&at.call, &at.topology, algorithm) << algorithm;
        for (int flags = 0; flags < 4; flags++) {
            at.policy.deterministic = flags & 1;
            at.topology.networked = flags & 2;
            check(&at);
        }
    }
}

static void for_each_situation(void (*check)(const struct situation *)) {
    static const int rank_counts[] = {1, 2, 3, 4, 7, 8, 9, 16, 100, 4096, TUTTI_MAX_RANKS};
    static const ncclDataType_t types[] = {ncclFloat8e4m3, ncclBfloat16, ncclFloat32, ncclInt64};
    for (enum tutti_collective collective = 0; collective < TUTTI_SEND_RECV; collective++)
        for (size_t i = 0; i < TUTTI_LENGTH(rank_counts); i++)
            for (size_t j = 0; j < TUTTI_LENGTH(types); j++)
                for (size_t count = 0; count < (size_t)1 << 40; count = 8 * count + 1)
                    for_each_policy(
                        (struct situation){.call = {.collective = collective, .type = types[j], .count = count},
                                           .topology = {.nranks = rank_counts[i], LINKS}},
                        check);
}

static bool needs_rank_order(const struct situation *at) {
    return tutti_reduces(at->call.collective) &&
           (at->policy.deterministic ||
            (at->topology.nranks <= 8 && (!at->usable || (at->usable & TUTTI_IN_RANK_ORDER))));
}

static void check_mask(const struct situation *at) {
    enum tutti_algorithm chosen = choose(at);
    unsigned usable = needs_rank_order(at) ? at->usable & TUTTI_IN_RANK_ORDER : at->usable;
    assert_true(tutti_plan_fits(&at->call, &at->topology, chosen));
    assert_true(!usable || usable >> chosen & 1);
    for (enum tutti_algorithm other = 0; other < TUTTI_ALGORITHM_COUNT; other++)
        if (usable >> other & 1)
            assert_true(tutti_plan_cost(&at->call, &at->topology, chosen) <=
                        tutti_plan_cost(&at->call, &at->topology, other) * 1.000001);
}

static void the_choice_is_the_cheapest_that_is_allowed(void **state) {
    for_each_situation(check_mask);
}

static void check_order(const struct situation *at) {
    if (needs_rank_order(at))
        assert_true(TUTTI_IN_RANK_ORDER >> choose(at) & 1);
}

static void reductions_are_in_rank_order_when_deterministic_or_unforced_up_to_8_ranks(void **state) {
    for_each_situation(check_order);
}

static void check_agreement(const struct situation *at) {
    struct situation peer = *at;
    peer.call.in_place = true;
    peer.call.has_bias = at->call.collective == TUTTI_ALL_REDUCE;
    if (at->call.collective == TUTTI_ALL_TO_ALL_V)
        peer.call.count = LARGE; /* each rank has its own idea of the size */
    assert_int_equal(choose(&peer), choose(at));
}

static void ranks_that_differ_in_what_they_may_choose_alike(void **state) {
    for_each_situation(check_agreement);
}

static const struct example {
    const char *nccl_algo;
    enum tutti_collective collective;
    int nranks;
    size_t count;
    bool networked;
    enum tutti_algorithm wanted;
    int node_size;
} examples[] = {
    {NULL, TUTTI_ALL_REDUCE, 8, 2, false, TUTTI_DIRECT, 0},
    {NULL, TUTTI_ALL_REDUCE, 8, LARGE, false, TUTTI_TWO_SHOT, 0},
    {NULL, TUTTI_ALL_REDUCE, 8, LARGE, true, TUTTI_TWO_SHOT, 0},
    {NULL, TUTTI_ALL_REDUCE, 64, LARGE, true, TUTTI_RING, 0},
    {NULL, TUTTI_BROADCAST, 8, 2, true, TUTTI_DIRECT, 0},
    {NULL, TUTTI_BROADCAST, 8, LARGE, true, TUTTI_RING, 0},
    {NULL, TUTTI_ALL_TO_ALL, 64, LARGE, true, TUTTI_RING, 0},
    {NULL, TUTTI_ALL_REDUCE, 1024, 2, true, TUTTI_RECURSIVE_DOUBLING, 0},
    {NULL, TUTTI_ALL_REDUCE, 1024, 1 << 18, true, TUTTI_HALVING_DOUBLING, 0},
    {NULL, TUTTI_ALL_REDUCE, 100000, LARGE / 16, true, TUTTI_TREE, 0},
    {NULL, TUTTI_ALL_REDUCE, 100000, 2, true, TUTTI_TWO_LEVEL, 8},
    {NULL, TUTTI_ALL_REDUCE, 100000, LARGE, true, TUTTI_TREE, 8},
    {NULL, TUTTI_ALL_REDUCE, 1023, LARGE, true, TUTTI_RING, 8},
    {NULL, TUTTI_ALL_GATHER, 100000, 2, true, TUTTI_BRUCK, 8},
    {NULL, TUTTI_REDUCE_SCATTER, 1024, 2, true, TUTTI_BRUCK, 8},
    {NULL, TUTTI_REDUCE_SCATTER, 1024, 1 << 20, true, TUTTI_RING, 8},
    {NULL, TUTTI_ALL_TO_ALL, 1024, 2, true, TUTTI_BRUCK, 0},
    {NULL, TUTTI_BROADCAST, 1024, 2, true, TUTTI_TREE, 0},
    {"Ring", TUTTI_ALL_REDUCE, 4, 2, false, TUTTI_RING, 0},
    {"Ring", TUTTI_GATHER, 4, 2, false, TUTTI_DIRECT, 0},
    {"^Ring", TUTTI_ALL_REDUCE, 9, LARGE, true, TUTTI_TWO_SHOT, 0},
    {"Ring;AllReduce:Direct", TUTTI_ALL_REDUCE, 8, LARGE, false, TUTTI_DIRECT, 0},
    {"Ring;AllReduce:Direct", TUTTI_ALL_GATHER, 8, 2, false, TUTTI_RING, 0},
};

static void typical_calls_get_the_expected_algorithm(void **state) {
    for (const struct example *example = examples; example < examples + TUTTI_LENGTH(examples); example++) {
        struct situation at = {
            .call = {.collective = example->collective, .type = ncclFloat32, .count = example->count},
            .topology = {.nranks = example->nranks,
                         .hosts = place_ranks(example->nranks, example->node_size, 0),
                         .networked = example->networked,
                         LINKS}};
        assert_true(tutti_algorithm_list_parse(example->nccl_algo, at.policy.allowed));
        if (choose(&at) != example->wanted)
            fail_msg("example %td gets %s", example - examples, tutti_algorithm_names[choose(&at)]);
    }
}

static struct situation under(const char *nccl_algo, int nranks, int node_size) {
    struct situation at = {
        .call.type = ncclBfloat16,
        .topology = {.nranks = nranks, .hosts = place_ranks(nranks, node_size, 0), .networked = true, LINKS}};
    assert_true(tutti_algorithm_list_parse(nccl_algo, at.policy.allowed));
    at.topology.batch_invariant = tutti_policy_pins_trees(&at.policy);
    return at;
}

/* Direct stands for rank order. */
static void assert_one_order_at_any_count(struct situation at, enum tutti_algorithm wanted) {
    for (at.call.count = 1; at.call.count <= LARGE; at.call.count *= 4) {
        for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
            at.topology.on_gpu = on_gpu;
            assert_int_equal(choose(&at) == TUTTI_TWO_SHOT ? TUTTI_DIRECT : choose(&at), wanted);
        }
    }
}

static void a_pinned_tree_gives_each_reduction_one_order(void **state) {
    static const struct {
        const char *nccl_algo;
        int nranks, node_size;
        enum tutti_algorithm wanted[3]; /* for AllReduce, Reduce and ReduceScatter */
    } pins[] = {{"Tree", 8, 8, {TUTTI_TREE, TUTTI_TREE, TUTTI_DIRECT}},
                {"allreduce:tree", 8, 8, {TUTTI_TREE, TUTTI_DIRECT, TUTTI_DIRECT}},
                {"allreduce:tree", 64, 8, {TUTTI_TREE, TUTTI_TREE, TUTTI_TWO_LEVEL}},
                {"ring,tree;allreduce:tree", 4, 4, {TUTTI_TREE, TUTTI_TREE, TUTTI_RING}},
                {"ring;allreduce:tree", 64, 8, {TUTTI_TREE, TUTTI_RING, TUTTI_RING}},
                {"direct;allreduce:tree", 64, 8, {TUTTI_TREE, TUTTI_DIRECT, TUTTI_DIRECT}},
                {"Tree,PAT", 64, 8, {TUTTI_TREE, TUTTI_TREE, TUTTI_TWO_LEVEL}},
                {"Tree,TwoLevelTree", 64, 8, {TUTTI_TREE, TUTTI_TREE, TUTTI_TWO_LEVEL}},
                {"TwoLevelTree", 63, 0, {TUTTI_TREE, TUTTI_TREE, TUTTI_TWO_LEVEL}},
                {"TwoLevelTree", 63, 8, {TUTTI_TREE, TUTTI_TREE, TUTTI_RING}},
                {"TwoLevelTree", 8, 8, {TUTTI_TREE, TUTTI_TREE, TUTTI_DIRECT}}};
    for (size_t i = 0; i < TUTTI_LENGTH(pins); i++) {
        struct situation at = under(pins[i].nccl_algo, pins[i].nranks, pins[i].node_size);
        if (!at.topology.batch_invariant)
            fail_msg("%s pins nothing", pins[i].nccl_algo);
        for (at.call.collective = 0; tutti_reduces(at.call.collective); at.call.collective++)
            assert_one_order_at_any_count(at, pins[i].wanted[at.call.collective]);
    }
}

static void other_lists_keep_their_faster_plans(void **state) {
    static const char *const lists[] = {NULL, "Ring,Tree", "^Ring", "PAT", "broadcast:tree"};
    for (size_t i = 0; i < TUTTI_LENGTH(lists); i++)
        assert_false(under(lists[i], 64, 8).topology.batch_invariant);
}

/* Measured on 2 CPUs, each of these took twice as long or more with the algorithm that suits ranks with their own. */
static void ranks_that_share_cpus_take_few_rounds(void **state) {
    static const struct {
        struct tutti_call call;
        int nranks;
    } cases[] = {{{.collective = TUTTI_ALL_REDUCE, .type = ncclFloat32, .count = 512}, 4},
                 {{.collective = TUTTI_ALL_TO_ALL, .type = ncclFloat32, .count = 2}, 8},
                 {{.collective = TUTTI_ALL_GATHER, .type = ncclFloat32, .count = 1}, 16},
                 {{.collective = TUTTI_ALL_REDUCE, .type = ncclFloat32, .count = 2}, 16}};
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        struct situation at = {.call = cases[i].call,
                               .topology = {.nranks = cases[i].nranks, .ranks_per_cpu = cases[i].nranks / 2.0, LINKS}};
        assert_int_equal(choose(&at), TUTTI_DIRECT);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_choice_is_the_cheapest_that_is_allowed),
        TEST(reductions_are_in_rank_order_when_deterministic_or_unforced_up_to_8_ranks),
        TEST(ranks_that_differ_in_what_they_may_choose_alike),
        TEST(typical_calls_get_the_expected_algorithm),
        TEST(a_pinned_tree_gives_each_reduction_one_order),
        TEST(other_lists_keep_their_faster_plans),
        TEST(ranks_that_share_cpus_take_few_rounds),
    };
    return RUN_TESTS(tests, argc, argv);
}
