/* The symbolic checker must find the fault in each of these deliberately damaged plans. */
#include "tests/support/harness.h"
#include "tests/support/plan_checker.h"

enum { RANKS = 4, VICTIM = 1 };

static struct plan_team team;

/* Builds right plans with several slices, and gives one rank's to damage. */
static struct tutti_plan *build(struct tutti_call call, enum tutti_algorithm algorithm) {
    call.count = 21;
    call.type = ncclFloat16;
    assert_true(plan_team_build(&team, &(struct plan_case){.call = call,
                                                           .algorithm = algorithm,
                                                           .nranks = RANKS,
                                                           .node_size = RANKS,
                                                           .in_place = call.in_place ? UINT64_MAX : 0,
                                                           .slice_bytes = 8}));
    assert_null(check_plans(&team));
    return &team.members[VICTIM].plan;
}

#define PLAN(which, algorithm, ...) build((struct tutti_call){.collective = (which), __VA_ARGS__}, algorithm)

static struct tutti_step *find_step(struct tutti_plan *plan, int round, enum tutti_action action) {
    struct tutti_step *step = &plan->steps[plan->rounds[round].first_step];
    while (step->action != action)
        step++;
    return step;
}

static struct tutti_source *find_sources(struct tutti_plan *plan, int round, enum tutti_action action) {
    return &plan->sources[find_step(plan, round, action)->first_source];
}

static const char *verdict(void) {
    const char *fault = check_plans(&team);
    return fault ? fault : "no fault";
}

#define assert_found(fault) assert_contains(verdict(), fault)

static void wrong_contributions_are_found(void **state) {
    struct tutti_source *sources = find_sources(PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT), 0, TUTTI_REDUCE_SOURCES);
    sources[2].peer = 3;
    sources[3].peer = 2;
    assert_found("not reduced in rank order");

    find_step(PLAN(TUTTI_ALL_REDUCE, TUTTI_RING), 1, TUTTI_REDUCE_SOURCES)->source_count--;
    assert_found("has the wrong ranks' data");

    find_sources(PLAN(TUTTI_REDUCE_SCATTER, TUTTI_DIRECT), 0, TUTTI_REDUCE_SOURCES)[VICTIM].range.offset++;
    assert_found("different elements are folded together");

    sources = find_sources(PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT), 0, TUTTI_REDUCE_SOURCES);
    sources[2] = sources[VICTIM];
    assert_found("a rank contributes twice");

    find_step(PLAN(TUTTI_ALL_TO_ALL, TUTTI_DIRECT), 0, TUTTI_SEND)->range.offset++;
    assert_found("has another element's data");

    PLAN(TUTTI_ALL_GATHER, TUTTI_DIRECT)->steps[RANKS - 1].count--;
    assert_found("is never written");
}

static void rounding_on_the_way_is_found(void **state) {
    struct tutti_plan *plan = PLAN(TUTTI_REDUCE_SCATTER, TUTTI_RING);
    find_step(plan, 0, TUTTI_REDUCE_SOURCES)->range.partial = false;
    assert_found("read in the wrong type");
    find_step(plan, 1, TUTTI_SEND)->range.partial = false;
    assert_found("differ in type");
    find_sources(&team.members[VICTIM + 1].plan, 1, TUTTI_REDUCE_SOURCES)->range.partial = false;
    assert_found("neither a partial result nor its rank's input");
}

static void a_wrong_bias_is_found(void **state) {
    PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT, .has_bias = true)->round_count--;
    assert_found("has the wrong bias");

    find_sources(PLAN(TUTTI_ALL_REDUCE, TUTTI_TWO_SHOT, .has_bias = true), 2, TUTTI_APPLY_BIAS)[1].range.offset++;
    assert_found("the bias is not that of the element");

    struct tutti_plan *plan = PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT, .has_bias = true);
    assert_true((size_t)plan->round_count < plan->round_capacity);
    plan->rounds[plan->round_count++] = plan->rounds[1];
    assert_found("a bias is applied twice");
}

static void stray_accesses_are_found(void **state) {
    find_step(PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT), 0, TUTTI_REDUCE_SOURCES)->range.buffer = TUTTI_INPUT;
    assert_found("neither output nor scratch");

    find_step(PLAN(TUTTI_BROADCAST, TUTTI_DIRECT), 0, TUTTI_COPY)->range.offset++;
    assert_found("a range leaves its buffer");

    find_step(PLAN(TUTTI_REDUCE, TUTTI_TWO_SHOT), 0, TUTTI_REDUCE_SOURCES)->range.buffer = TUTTI_OUTPUT;
    assert_found("a range leaves its buffer");

    find_step(PLAN(TUTTI_ALL_REDUCE, TUTTI_RING), 0, TUTTI_REDUCE_SOURCES)->range.offset = 2;
    assert_found("a range leaves its buffer");

    find_step(PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT), 0, TUTTI_REDUCE_SOURCES)->range.partial = true;
    assert_found("only scratch has room");

    find_step(PLAN(TUTTI_ALL_REDUCE, TUTTI_TWO_SHOT), 0, TUTTI_SEND)->range.buffer = TUTTI_OUTPUT;
    assert_found("read before it is written");
}

static void clashes_within_a_round_are_found(void **state) {
    PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT, .in_place = true)->rounds[0].overwrites_sends = false;
    assert_found("a step writes what another reads");

    find_step(PLAN(TUTTI_BROADCAST, TUTTI_RING), 0, TUTTI_SEND)->lag = 0;
    assert_found("a step writes what another reads");

    find_step(PLAN(TUTTI_ALL_GATHER, TUTTI_DIRECT), 0, TUTTI_COPY)->range.offset++;
    assert_found("two steps write the same element");

    struct tutti_step *send = find_step(PLAN(TUTTI_ALL_REDUCE, TUTTI_DIRECT, .in_place = true), 0, TUTTI_SEND);
    send->range.offset++;
    send->count--;
    assert_found("start at different elements");
}

static void unmatched_messages_are_found(void **state) {
    find_step(PLAN(TUTTI_GATHER, TUTTI_DIRECT), 0, TUTTI_SEND)->count--;
    assert_found("differ in count");

    find_step(PLAN(TUTTI_REDUCE, TUTTI_DIRECT), 0, TUTTI_SEND)->reduced = false;
    assert_found("wrong about being reduced");

    find_step(PLAN(TUTTI_ALL_GATHER, TUTTI_DIRECT), 0, TUTTI_SEND)->peer++;
    assert_found("uses a connection twice");

    find_step(PLAN(TUTTI_GATHER, TUTTI_DIRECT), 0, TUTTI_SEND)->peer = VICTIM;
    assert_found("not another rank");

    /* A send that is copied out ends with nobody there to receive it. */
    struct tutti_plan *plan = PLAN(TUTTI_BROADCAST, TUTTI_RING, .root = VICTIM + 1);
    assert_true((size_t)plan->step_count < plan->step_capacity);
    plan->steps[plan->step_count++] = (struct tutti_step){.action = TUTTI_SEND, .peer = VICTIM + 1};
    plan->rounds[0] = (struct tutti_round){.step_count = plan->step_count, .overwrites_sends = true};
    plan->widest_round++;
    assert_found("never received");
}

static void wrong_measures_are_found(void **state) {
    PLAN(TUTTI_ALL_REDUCE, TUTTI_TWO_SHOT)->widest_round--;
    assert_found("wider than the plan says");

    PLAN(TUTTI_ALL_REDUCE, TUTTI_TWO_SHOT)->slice++;
    assert_found("slices differ");

    PLAN(TUTTI_BROADCAST, TUTTI_RING)->passes--;
    assert_found("deadlock");
}

/* For a direct all-gather, whose one round starts with the sends. */
static void send_before_receiving(struct tutti_plan *plan) {
    plan->rounds[0].step_count = RANKS - 1;
    plan->rounds[plan->round_count++] = (struct tutti_round){.first_step = RANKS - 1, .step_count = RANKS};
}

static void a_deadlock_that_buffering_would_hide_is_found(void **state) {
    const struct plan_case spec = {.call = {.collective = TUTTI_ALL_GATHER, .count = 1},
                                   .algorithm = TUTTI_DIRECT,
                                   .nranks = RANKS,
                                   .node_size = RANKS};
    assert_true(plan_team_build(&team, &spec));
    send_before_receiving(&team.members[0].plan);
    assert_null(check_plans(&team));
    send_before_receiving(&team.members[VICTIM].plan);
    assert_found("deadlock");
}

static void a_deadlock_from_staying_behind_the_sends_is_found(void **state) {
    struct tutti_plan *plan = PLAN(TUTTI_ALL_GATHER, TUTTI_DIRECT);
    send_before_receiving(&team.members[0].plan);
    assert_null(check_plans(&team));
    plan->rounds[0].overwrites_sends = true;
    assert_found("deadlock");
}

static void an_order_that_depends_on_the_place_is_found(void **state) {
    PLAN(TUTTI_ALL_REDUCE, TUTTI_TREE);
    team.spec.batch_invariant = true;
    assert_found("is folded in another order");

    PLAN(TUTTI_REDUCE_SCATTER, TUTTI_RING);
    team.spec.batch_invariant = true;
    assert_found("is folded in another order");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(wrong_contributions_are_found),
        TEST(rounding_on_the_way_is_found),
        TEST(a_wrong_bias_is_found),
        TEST(stray_accesses_are_found),
        TEST(clashes_within_a_round_are_found),
        TEST(unmatched_messages_are_found),
        TEST(wrong_measures_are_found),
        TEST(a_deadlock_that_buffering_would_hide_is_found),
        TEST(a_deadlock_from_staying_behind_the_sends_is_found),
        TEST(an_order_that_depends_on_the_place_is_found),
    };
    return RUN_TESTS(tests, argc, argv);
}
