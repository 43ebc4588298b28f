/* The collectives that take an ncclCollConfig_t, and rccl-tests' queries of how a call would run. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "core/host/executor.h"
#include "tests/support/gpu.h"
#include "tests/support/trial.h"
#include "tools/dropin/rccl_only.h"

#include <sched.h>
#include <stdlib.h>

enum { BROADCAST = 0, ALL_GATHER = 2, ALL_REDUCE = 4, SEND = 6 }; /* of NCCL's ncclFunc_t */
enum { NOT_SMALL = 5000 };

static ncclCollConfig_t selecting(const char *selection) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = selection;
    return config;
}

static ncclResult_t try_call(struct rank *self, enum tutti_collective collective, size_t count,
                             const ncclCollConfig_t *config) {
    return try_trial(&(struct trial_form){collective, ncclInt32, .count = count, .config = config}, self->comm);
}

/* A call on the fast path would not show here. */
static const char *last_algorithm(ncclComm_t comm) {
    return tutti_algorithm_names[((const struct tutti_executor *)comm->host)->envelope.signature.algorithm];
}

static uint32_t last_channels(ncclComm_t comm) {
    return ((const struct tutti_gpu *)comm->gpu)->program.layout.channels;
}

static void select_in_turn(struct rank *self) {
    static const struct {
        enum tutti_collective collective;
        const char *selection, *algorithm;
    } cases[] = {
        {TUTTI_ALL_REDUCE, "Ring", "Ring"},
        {TUTTI_ALL_REDUCE, "TREE_LL128", "Tree"},
        {TUTTI_ALL_REDUCE, " recursive doubling\n", "RecursiveDoubling"},
        {TUTTI_ALL_REDUCE, "NVLS,,RING+^RING_LL", "Ring"},
        {TUTTI_ALL_REDUCE, "SYMK_RSxLD_AGxST+^Direct", "TwoShot"},
        {TUTTI_ALL_GATHER, "^Direct+^PAT", "Ring"},
        {TUTTI_REDUCE_SCATTER, "PAT", "Bruck"},
        {TUTTI_BROADCAST, "tree", "Tree"},
        {TUTTI_REDUCE, "ring", "Ring"},
        {TUTTI_ALL_TO_ALL, "Bruck", "Bruck"},
        {TUTTI_GATHER, "", "Direct"},
        {TUTTI_SCATTER, " , ", "Direct"},
    };
    assert_ok(try_call(self, TUTTI_ALL_REDUCE, NOT_SMALL, NULL));
    const char *automatic = last_algorithm(self->comm);
    for (size_t i = 0; i < TUTTI_LENGTH(cases); i++) {
        const ncclCollConfig_t config = selecting(cases[i].selection);
        assert_ok(try_call(self, cases[i].collective, NOT_SMALL, &config));
        assert_string_equal(last_algorithm(self->comm), cases[i].algorithm);
    }
    assert_ok(try_call(self, TUTTI_ALL_REDUCE, NOT_SMALL, NULL));
    assert_string_equal(last_algorithm(self->comm), automatic);
}

/* The plain calls around the one with a selection would share their messages with it. */
static void select_in_a_group(struct rank *self) {
    const ncclCollConfig_t ring = selecting("Ring");
    struct trial *trials[3];
    assert_comm_works(self->comm);
    assert_ok(ncclGroupStart());
    for (int i = 0; i < 3; i++)
        trials[i] = trial_start(
            &(struct trial_form){TUTTI_ALL_REDUCE, ncclInt32, .count = 8, .config = i == 1 ? &ring : NULL}, self->comm);
    assert_ok(ncclGroupEnd());
    for (int i = 0; i < 3; i++)
        trial_finish(trials[i]);
}

static void select_in_vain(struct rank *self) {
    const ncclCollConfig_t ring = selecting("Ring");
    assert_ok(try_call(self, TUTTI_ALL_REDUCE, NOT_SMALL, &ring));
    assert_string_equal(last_algorithm(self->comm), "Tree");
    assert_ok(try_call(self, TUTTI_ALL_GATHER, NOT_SMALL, &ring));
    assert_string_equal(last_algorithm(self->comm), "Ring");
}

static void a_selection_chooses_the_algorithm_of_one_call(void **state) {
    assert_string_equal(run_ranks(3, select_in_turn), "");
    on_both_transports(3, select_in_a_group, NULL);
    setenv("NCCL_ALGO", "allreduce:tree", 1);
    run_ranks(3, select_in_vain);
}

static void configure_badly(struct rank *self) {
    static const char *const unmet[][2] = {{"Rign", "has a name that is not"},
                                           {"^", "has a name that is not"},
                                           {"NVLS", "leaves no algorithm"},
                                           {"Ring+Tree", "leaves no algorithm"},
                                           {"Chain", "leaves no algorithm"}};
    ncclCollConfig_t config;
    for (size_t i = 0; i < TUTTI_LENGTH(unmet); i++) {
        config = selecting(unmet[i][0]);
        assert_error(
            try_call(self, TUTTI_ALL_REDUCE, 4, &config), ncclInvalidArgument,
            format_text("ncclAllReduceConfig: the config's algSelection, \"%s\", %s", unmet[i][0], unmet[i][1]));
        config.forceAlgSelection = 0;
        assert_ok(try_call(self, TUTTI_ALL_REDUCE, 4, &config));
    }
    config = selecting(NULL);
    config.launchCompletionEvent = (hipEvent_t)self;
    assert_error(try_call(self, TUTTI_ALL_REDUCE, 4, &config), ncclInvalidArgument, "the call runs on the host");
    config.size = offsetof(ncclCollConfig_t, launchCompletionEvent); /* as in NCCL 2.31 */
    assert_ok(try_call(self, TUTTI_ALL_REDUCE, 4, &config));
    config.CTAPolicy = 4;
    assert_error(try_call(self, TUTTI_ALL_REDUCE, 4, &config), ncclInvalidArgument, "CTAPolicy is 4");
    config.forceAlgSelection = 2;
    assert_error(try_call(self, TUTTI_ALL_REDUCE, 4, &config), ncclInvalidArgument, "forceAlgSelection is 2");
    config.magic = 0;
    assert_error(try_call(self, TUTTI_ALL_REDUCE, 4, &config), ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    int one = 1;
    assert_ok(ncclAllReduceConfig(&one, &one, 1, ncclInt32, ncclSum, self->comm, NULL, NULL));
    assert_int_equal(one, self->nranks);
}

static void a_bad_config_is_rejected_and_an_unforced_selection_falls_back(void **state) {
    run_ranks(2, configure_badly);
}

static void configure_differently(struct rank *self) {
    ncclCollConfig_t config = selecting(self->rank || on_gpu ? NULL : "Ring");
    config.maxCTAs = 1 + self->rank;
    assert_error(try_call(self, TUTTI_ALL_REDUCE, NOT_SMALL, &config), ncclInvalidUsage,
                 on_gpu ? "sum, maxCTAs 1, on a GPU)" : "sum, algSelection Ring)");
}

static void configs_that_differ_between_ranks_are_a_mismatch(void **state) {
    run_ranks(2, configure_differently);
    use_simulator("hip6");
    run_on_gpus(2, configure_differently);
}

/* The first count would take shots on more blocks than the limit allows. */
static void limit_blocks(struct rank *self) {
    ncclCollConfig_t config = selecting(NULL);
    assert_ok(try_call(self, TUTTI_ALL_TO_ALL, 50001, &config));
    assert_int_equal(last_channels(self->comm), 4);
    for (int collective = 0; collective <= TUTTI_ALL_TO_ALL; collective++) {
        config.maxCTAs = 1 + collective % 3;
        config.algSelection = collective == TUTTI_REDUCE ? "Ring" : NULL;
        for (size_t count = NOT_SMALL; count <= 10 * (size_t)NOT_SMALL; count *= 10) {
            assert_ok(try_call(self, collective, count + 1, &config));
            assert_in_range(last_channels(self->comm), 1, config.maxCTAs);
        }
    }
}

static void enter_gpu_on_own_host(struct rank *self) {
    setenv("NCCL_HOSTID", format_text("host%d", self->rank), 1);
    enter_gpu(self);
}

static void max_ctas_limits_the_blocks_of_one_call(void **state) {
    use_simulator("hip6");
    assert_string_equal(run_on_gpus(2, limit_blocks), "");
    assert_string_equal(run_ranks(2, limit_blocks, .before = enter_gpu_on_own_host), "");
}

/* Rank 0's event follows the stream's earlier work, and is reached while its kernel still waits for rank 1. */
static void watch_launches(struct rank *self) {
    ncclCollConfig_t config = selecting(NULL);
    int *ints = gpu_ints(1, 1);
    hip(hipEventCreateWithFlags, &config.launchCompletionEvent, 0);
    assert_ok(sum_on(gpu_stream, self->comm, ints, 1) ?: await_gpu(self->comm));
    for (size_t count = 0; count < 2; count++) {
        atomic_int gate = self->rank;
        simulator(sim_add_gate)(gpu_stream, &gate);
        if (self->rank)
            meet(self);
        assert_ok(ncclAllReduceConfig(ints, ints, count, ncclInt32, ncclSum, self->comm, gpu_stream, &config));
        if (!self->rank) {
            assert_int_not_equal(try_hip(hipEventQuery, config.launchCompletionEvent), 0);
            gate = 1;
            while (try_hip(hipEventQuery, config.launchCompletionEvent))
                sched_yield();
            meet(self);
        }
        assert_ok(await_gpu(self->comm));
    }
    assert_gpu_ints(ints, 1, 4);
    hip(hipEventDestroy, config.launchCompletionEvent);
}

static void the_launch_event_is_reached_before_the_kernel_ends(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, watch_launches);
}

struct answer {
    int algorithm, protocol, channels;
};
#define INTO(answer) &(answer).algorithm, &(answer).protocol, &(answer).channels

static const char *name_of(__typeof__(rcclGetAlgoName) *get_name, int number) {
    const char *name;
    assert_ok(get_name(number, &name));
    return name;
}

static void query_the_host(struct rank *self) {
    struct answer answer;
    const char *name;
    for (size_t count = 600; count < 1000000; count *= 30) {
        for (int coll = ALL_GATHER; coll <= ALL_REDUCE; coll += ALL_REDUCE - ALL_GATHER) {
            assert_ok(rcclGetAlgoInfo(self->comm, coll, count, ncclInt32, 0, 0, 1, INTO(answer)));
            assert_ok(try_call(self, coll == ALL_GATHER ? TUTTI_ALL_GATHER : TUTTI_ALL_REDUCE, count, NULL));
            assert_string_equal(name_of(rcclGetAlgoName, answer.algorithm), last_algorithm(self->comm));
        }
    }
    assert_ok(rcclSymKGetInfo(self->comm, BROADCAST, 1, ncclInt32, ncclSum, INTO(answer)));
    assert_int_equal(answer.algorithm, 0); /* NCCL's number for Tree */
    assert_string_equal(name_of(rcclGetProtocolName, answer.protocol), "SIMPLE");
    assert_error(rcclGetAlgoInfo(self->comm, SEND, 1, ncclInt32, 0, 0, 1, INTO(answer)), ncclInvalidArgument, "coll 6");
    assert_error(rcclGetAlgoInfo(self->comm, BROADCAST, SIZE_MAX, ncclInt32, 0, 0, 1, INTO(answer)),
                 ncclInvalidArgument, "more than a buffer can hold");
    assert_error(rcclGetAlgoName(2, &name), ncclInvalidArgument, "nothing has the number 2");
    assert_error(rcclGetProtocolName(-1, &name), ncclInvalidArgument, "nothing has the number -1");
}

/* The first query comes before the GPU has been started. */
static void query_the_gpu(struct rank *self) {
    enum { LARGE = 300000 };
    struct answer answer;
    int on_host[2];
    assert_ok(rcclGetAlgoInfo(self->comm, ALL_REDUCE, LARGE, ncclInt32, 0, 0, 1, INTO(answer)));
    assert_ok(try_call(self, TUTTI_ALL_REDUCE, LARGE, NULL));
    assert_int_equal(answer.channels, last_channels(self->comm));
    assert_string_equal(name_of(rcclGetProtocolName, answer.protocol), "SIMPLE");
    int *ints = gpu_ints(1, 1);
    assert_ok(rcclGetCollImplInfo(self->comm, ALL_REDUCE, 1, ncclInt32, ncclSum, ints, ints, 0, INTO(answer)));
    assert_string_equal(name_of(rcclGetAlgoName, answer.algorithm), "Direct");
    assert_string_equal(name_of(rcclGetProtocolName, answer.protocol), "LL");
    assert_int_equal(answer.channels, 1);
    assert_ok(
        rcclGetCollImplInfo(self->comm, ALL_REDUCE, 1, ncclInt32, ncclSum, on_host, on_host + 1, 0, INTO(answer)));
    assert_string_equal(name_of(rcclGetProtocolName, answer.protocol), "SIMPLE");

    /* Without buffers, rank 0's call runs where its last one did. The query was no call. */
    const size_t counts[] = {0, (size_t)self->rank}, offsets[] = {0, 0};
    int *buffer = self->rank ? ints : NULL;
    assert_ok(ncclAllToAllv(buffer, counts, offsets, buffer, counts, offsets, ncclInt32, self->comm, NULL));
    assert_ok(try_call(self, TUTTI_ALL_REDUCE, 1, NULL));
}

static void the_queries_say_how_a_call_really_runs(void **state) {
    setenv("NCCL_ALGO", "broadcast:tree;allgather:ring", 1);
    run_ranks(3, query_the_host);
    use_simulator("hip6");
    run_on_gpus(2, query_the_gpu);
}

static void msccl_refuses(void **state) {
    int handle = 0;
    assert_error(mscclLoadAlgo("ring.xml", &handle, 0), ncclInvalidUsage, "mscclLoadAlgo is not supported");
    assert_error(mscclRunAlgo(NULL, NULL, NULL, NULL, NULL, NULL, 1, ncclInt32, 0, 0, ncclSum, handle, NULL, NULL),
                 ncclInvalidUsage, "mscclRunAlgo is not supported");
    assert_error(mscclUnloadAlgo(handle), ncclInvalidUsage, "mscclUnloadAlgo is not supported");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_selection_chooses_the_algorithm_of_one_call),
        TEST(a_bad_config_is_rejected_and_an_unforced_selection_falls_back),
        TEST(configs_that_differ_between_ranks_are_a_mismatch),
        TEST(max_ctas_limits_the_blocks_of_one_call),
        TEST(the_launch_event_is_reached_before_the_kernel_ends),
        TEST(the_queries_say_how_a_call_really_runs),
        TEST(msccl_refuses),
    };
    return RUN_TESTS(tests, argc, argv);
}
