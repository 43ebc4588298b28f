/* What NCCL's source accepts although its manual does not, on the host and on the simulated GPU. */
#include "tests/support/gpu.h"
#include "tests/support/trial.h"

#include <stdlib.h>

/* Small calls, ordinary ones, and those of several slices take different ways. */
static const size_t counts[] = {3, 1001, 70001};

static void enter_gpu_in_host_of_two(struct rank *self) {
    enter_node_of_two(self);
    enter_gpu(self);
}

/* With hosts of two, three ranks use both shared memory and the network. */
static void run_everywhere(void (*body)(struct rank *)) {
    assert_string_equal(run_ranks(3, body), "");
    assert_string_equal(run_ranks(3, body, .before = enter_node_of_two), "");
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    assert_string_equal(run_on_gpus(3, body), "");
    assert_string_equal(run_ranks(3, body, .before = enter_gpu_in_host_of_two), "");
}

/* Each rank sends doubles to the next, and to itself, and receives halves. */
static void pass_on(struct rank *self, size_t count) {
    const int next = (self->rank + 1) % self->nranks, previous = (self->rank + self->nranks - 1) % self->nranks;
    int *expected = malloc(6 * count * sizeof(int)), *found = calloc(6 * count, sizeof(int));
    int *ints = on_gpu ? gpu_allocate(6 * count * sizeof(int)) : found;
    for (size_t i = 0; i < 2 * count; i++) {
        found[i] = expected[i] = expected[2 * count + i] = (int)i * 10 + self->rank;
        expected[4 * count + i] = (int)i * 10 + previous;
    }
    if (on_gpu)
        gpu_copy(ints, found, 6 * count * sizeof(int));
    assert_ok(ncclGroupStart());
    assert_ok(ncclSend(ints, count, ncclFloat64, self->rank, self->comm, gpu_stream));
    assert_ok(ncclSend(ints, count, ncclFloat64, next, self->comm, gpu_stream));
    assert_ok(ncclRecv(ints + 2 * count, 4 * count, ncclFloat16, self->rank, self->comm, gpu_stream));
    assert_ok(ncclRecv(ints + 4 * count, 4 * count, ncclFloat16, previous, self->comm, gpu_stream));
    assert_ok(ncclGroupEnd());
    if (on_gpu) {
        assert_ok(await_gpu(self->comm));
        gpu_copy(found, ints, 6 * count * sizeof(int));
    }
    assert_memory_equal(found, expected, 6 * count * sizeof(int));
    free(expected);
    free(found);
}

/* The group's all-gathers share messages over the network. Destroying the communicator compares the call logs. */
static void move_with_different_types(struct rank *self) {
    struct trial *trials[4];
    for (size_t i = 0; i < TUTTI_LENGTH(counts); i++) {
        for (int collective = TUTTI_ALL_GATHER; collective <= TUTTI_ALL_TO_ALL; collective++)
            run_trial(&(struct trial_form){collective, i % 2 ? ncclFloat64 : ncclBfloat16, .count = counts[i],
                                           .root = collective == TUTTI_BROADCAST, .as_bytes = 1u << collective % 3},
                      self->comm);
        pass_on(self, counts[i] / 2);
    }
    assert_ok(ncclGroupStart());
    for (int i = 0; i < 4; i++)
        trials[i] = trial_start(
            &(struct trial_form){TUTTI_ALL_GATHER, ncclInt32, .count = 5, .seed = (uint64_t)i, .as_bytes = (uint64_t)i},
            self->comm);
    assert_ok(ncclGroupEnd());
    for (int i = 0; i < 4; i++)
        trial_finish(trials[i]);
}

static void calls_that_only_move_data_count_bytes(void **state) {
    run_everywhere(move_with_different_types);
}

/* One rank is in place as the manual says, one uses another block, and in the second pass all do. */
static void use_other_blocks(struct rank *self) {
    static const enum tutti_collective collectives[] = {TUTTI_REDUCE_SCATTER, TUTTI_ALL_GATHER, TUTTI_GATHER,
                                                        TUTTI_SCATTER};
    struct trial *trials[TUTTI_LENGTH(collectives)];
    for (size_t pass = 0; pass <= TUTTI_LENGTH(counts); pass++) {
        const bool is_grouped = pass == 1;
        if (is_grouped)
            assert_ok(ncclGroupStart());
        for (size_t i = 0; i < TUTTI_LENGTH(collectives); i++) {
            trials[i] = trial_start(&(struct trial_form){collectives[i], ncclInt32,
                                                         .count = counts[pass % TUTTI_LENGTH(counts)], .in_place = 7,
                                                         .mapped = pass == 2 ? 7 : 0, .seed = pass,
                                                         .at_next_block = pass % 2 ? 7 : 5},
                                    self->comm);
            if (!is_grouped)
                trial_finish(trials[i]);
        }
        if (is_grouped)
            assert_ok(ncclGroupEnd());
        for (size_t i = 0; i < TUTTI_LENGTH(collectives) && is_grouped; i++)
            trial_finish(trials[i]);
    }
}

/* The buffers are large enough that a graph's peers would read them in place. */
static void replay_with_one_pointer(struct rank *self) {
    const size_t count = 150000;
    int *ints = gpu_ints(2 * count, 1 + self->rank);
    void *graph;
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(ncclReduceScatter(ints, ints, count, ncclInt32, ncclSum, self->comm, gpu_stream));
    assert_ok(ncclAllGather(ints, ints, count, ncclInt32, self->comm, gpu_stream));
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int sum = 3; sum <= 6; sum *= 2) {
        hip(hipGraphLaunch, graph, gpu_stream);
        assert_ok(await_gpu(self->comm));
        assert_gpu_ints(ints, 2 * count, sum);
    }
    hip(hipGraphDestroy, graph);
}

static void a_single_block_may_be_any_block_of_the_other_buffer(void **state) {
    run_everywhere(use_other_blocks);
    run_on_gpus(2, replay_with_one_pointer);
}

/* The counts are equal, and the sizes are not. */
static void differ_in_bytes(struct rank *self) {
    int host_ints[16] = {0}, *ints = on_gpu ? gpu_ints(16, 0) : host_ints;
    ncclResult_t result =
        ncclAllGather(ints, ints + 4, 2, self->rank ? ncclFloat32 : ncclFloat16, self->comm, gpu_stream);
    assert_error(result ?: await_change(self->comm, ncclSuccess), ncclInvalidUsage, "AllGather #1 (count 2, float");
    assert_contains(ncclGetLastError(NULL), "AllGather #1 (count 2, half");
}

static void reduce_different_types(struct rank *self) {
    int ints[2] = {0};
    assert_error(
        ncclAllReduce(ints, ints, self->rank ? 2 : 1, self->rank ? ncclInt32 : ncclInt64, ncclSum, self->comm, NULL),
        ncclInvalidUsage, "AllReduce #1 (count 1, int64, sum)");
}

static void a_real_mismatch_is_an_error_in_the_programs_own_terms(void **state) {
    on_both_transports(2, differ_in_bytes, NULL);
    run_ranks(2, reduce_different_types);
    use_simulator("hip6");
    run_on_gpus(2, differ_in_bytes);
}

static void call_oddly(struct rank *self) {
    ncclComm_t child;
    int number = 1;
    assert_ok(ncclCommSplit(self->comm, self->rank ? -7 : NCCL_SPLIT_NOCOLOR, 0, &child, NULL));
    assert_int_equal(child != NULL, self->rank > 0);
    if (child) {
        assert_ok(ncclAllReduce(&number, &number, 1, ncclInt32, ncclSum, child, NULL));
        assert_int_equal(number, 2);
        assert_ok(ncclCommDestroy(child));
    }
    assert_ok(ncclCommInitAll(&child, 0, NULL));

    number = 1;
    assert_ok(ncclGroupStart());
    assert_ok(ncclAllReduce(&number, &number, 1, ncclInt32, ncclSum, self->comm, NULL));
    assert_ok(ncclGroupSimulateEnd(NULL));
    assert_int_equal(number, 3);
}

static void negative_colors_no_devices_and_a_null_simulation_are_accepted(void **state) {
    assert_string_equal(run_ranks(3, call_oddly), "");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(calls_that_only_move_data_count_bytes),
        TEST(a_single_block_may_be_any_block_of_the_other_buffer),
        TEST(a_real_mismatch_is_an_error_in_the_programs_own_terms),
        TEST(negative_colors_no_devices_and_a_null_simulation_are_accepted),
    };
    return RUN_TESTS(tests, argc, argv);
}
