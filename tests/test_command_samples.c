/* The samples that `tutti perf` checks reductions with, against the scalar reference, at more ranks than a test can
 * start. */
#include "tests/support/harness.h"
#include "tests/support/random.h"
#include "tests/support/reference.h"

#include "tools/tutti/perf_samples.c" /* NOLINT(bugprone-suspicious-include): it is in no library. */

enum { MAX_RANKS = 300, SAMPLES = 48 };

/* Each rank's part in one sample. Elements are the low bytes, which come first on the CPUs that Tutti runs on. */
struct team {
    struct sample_request request;
    uint64_t inputs[MAX_RANKS], scalars[MAX_RANKS], result;
    const void *input_of[MAX_RANKS], *scalar_of[MAX_RANKS];
};

static void deal_sample(struct team *team, size_t index) {
    for (int rank = 0; rank < team->request.nranks; rank++) {
        team->request.rank = rank;
        struct sample sample = work_out_sample(&team->request, index);
        assert_true(rank == 0 || sample.result == team->result);
        team->result = sample.result;
        team->inputs[rank] = sample.input;
        team->scalars[rank] = sample_scalar(&team->request);
        team->input_of[rank] = &team->inputs[rank];
        team->scalar_of[rank] = &team->scalars[rank];
    }
}

static uint64_t reduce(const struct team *team, int op, int count, const void *const *inputs,
                       const void *const *scalars) {
    uint64_t result = 0;
    reference_reduce(&(struct reference_job){team->request.type, op, team->request.fnuz, 1, count, inputs, scalars},
                     &result);
    return result;
}

/* The least exact way: in a random tree, rounding to the type at every step. */
static uint64_t reduce_in_random_pairs(const struct team *team, uint64_t *state) {
    int op = team->request.op, left = team->request.nranks;
    uint64_t partial[MAX_RANKS] = {0};
    for (int rank = 0; rank < left; rank++)
        partial[rank] = reduce(team, op, 1, &team->input_of[rank], &team->scalar_of[rank]);
    while (left > 1) {
        uint64_t *picked = &partial[random_below(state, (uint64_t)left)], taken = *picked;
        *picked = partial[--left];
        uint64_t *other = &partial[random_below(state, (uint64_t)left)];
        *other = reduce(team, op < ncclAvg ? op : ncclSum, 2, (const void *[]){other, &taken}, NULL);
    }
    return partial[0];
}

static void check_samples(struct sample_request request, uint64_t *state) {
    struct team team = {.request = request};
    bool varies = false;
    for (int i = 0; i < SAMPLES; i++) {
        uint64_t previous = team.result;
        deal_sample(&team, random_below(state, count_samples(request.nranks)));
        varies |= i && team.result != previous;
        /* An average has the terms of a sum. */
        if (reduce(&team, request.op, request.nranks, team.input_of, team.scalar_of) != team.result ||
            (request.op != ncclAvg && reduce_in_random_pairs(&team, state) != team.result))
            fail_msg("%s of %s on %d ranks", tutti_op_names[request.op], tutti_type_names[request.type],
                     request.nranks);
    }
    bool divides_to_zero = request.op == ncclAvg && request.type <= ncclUint8 && request.nranks > INT8_MAX / 2;
    if (!varies && !divides_to_zero)
        fail_msg("%s of %s on %d ranks is constant", tutti_op_names[request.op], tutti_type_names[request.type],
                 request.nranks);
}

static void results_match_the_reference_in_any_order(void **state) {
    const int rank_counts[] = {1, 2, 3, 8, 9, 17, 65, MAX_RANKS};
    uint64_t random_state = test_seed();
    for (size_t i = 0; i < TUTTI_LENGTH(rank_counts); i++)
        for (ncclDataType_t type = 0; type < ncclNumTypes; type++)
            for (int op = 0; op <= TUTTI_PRE_MUL_SUM; op++)
                for (int fnuz = 0; fnuz <= (type >= ncclFloat8e4m3); fnuz++)
                    check_samples((struct sample_request){type, op, fnuz, 0, rank_counts[i]}, &random_state);
}

static void every_rank_of_a_large_job_takes_part(void **state) {
    struct sample_request request = {.type = ncclFloat8e5m2, .op = ncclSum, .nranks = 5000};
    for (; request.rank < request.nranks; request.rank += 97) {
        size_t index = 0;
        while (index < count_samples(request.nranks) && !work_out_sample(&request, index).input)
            index++;
        assert_true(index < count_samples(request.nranks));
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(results_match_the_reference_in_any_order),
        TEST(every_rank_of_a_large_job_takes_part),
    };
    return RUN_TESTS(tests, argc, argv);
}
