/* After a failure a stream does not go on until the program knows of it. */
#include "core/comm/comm.h"
#include "tests/support/command.h"
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { COUNT = 16, NOT_READY = 600 };
enum way_out { ABORT, REVOKE, DESTROY, ASK, CALL, WAYS_OUT };

struct scene {
    enum way_out way_out;
    bool replays;
};

static ncclResult_t sum(ncclComm_t comm, int *ints) {
    return ncclAllReduce(ints, ints, COUNT, ncclInt32, ncclSum, comm, gpu_stream);
}

static void take_way_out(struct rank *self, enum way_out way_out, int *ints) {
    ncclComm_t comm = self->comm;
    if (way_out == ABORT || way_out == DESTROY)
        self->comm = NULL;
    if (way_out == ABORT)
        assert_ok(ncclCommAbort(comm));
    else if (way_out == REVOKE)
        assert_ok(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    else
        assert_error(way_out == DESTROY ? ncclCommDestroy(comm)
                     : way_out == ASK   ? await_change(comm, ncclSuccess)
                                        : sum(comm, ints),
                     ncclRemoteError, "rank 1 (");
}

static void lose_the_peer(struct rank *self) {
    const struct scene *scene = self->argument;
    int *ints = gpu_ints(COUNT, 1);
    void *graph;
    assert_ok(sum(self->comm, ints) ?: await_gpu(self->comm));
    hip(hipStreamBeginCapture, gpu_stream, 0);
    assert_ok(sum(self->comm, ints));
    hip(hipStreamEndCapture, gpu_stream, &graph);
    for (int i = 0; i < 2 && !self->rank; i++)
        assert_int_equal(scene->replays ? try_hip(hipGraphLaunch, graph, gpu_stream) : (int)sum(self->comm, ints), 0);
    meet(self);
    if (self->rank)
        die(self);
    while (!kernel_gave_up(self->comm) || !self->comm->health.printed)
        usleep(1000);
    usleep(30 * 1000); /* for a stream that is not held to end */
    assert_int_equal(try_hip(hipStreamQuery, gpu_stream), NOT_READY);
    take_way_out(self, scene->way_out, ints);
    hip(hipStreamSynchronize, gpu_stream);
    hip(hipGraphDestroy, graph);
}

static void a_stream_is_held_until_the_program_knows(void **state) {
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    for (int i = 0; i < 2 * WAYS_OUT; i++) {
        if (i == WAYS_OUT)
            use_network("socket", "Socket");
        struct scene scene = {(enum way_out)(i % WAYS_OUT), .replays = i % 2};
        assert_int_equal(count_occurrences(run_on_gpus(2, lose_the_peer, .argument = &scene), "died"), 1);
    }
}

static void differ_and_destroy(struct rank *self) {
    int *ints = gpu_ints(COUNT, 1);
    assert_ok(sum(self->comm, ints) ?: await_gpu(self->comm));
    meet(self);
    ncclResult_t result = ncclAllReduce(ints, ints, COUNT - self->rank, ncclInt32, ncclSum, self->comm, gpu_stream);
    if (result) /* the other's kernel was quicker */
        return;
    assert_error(ncclCommDestroy(self->comm), ncclInvalidUsage, "calls differ");
    self->comm = NULL;
    hip(hipStreamSynchronize, gpu_stream);
}

static void destroy_gives_a_failure_of_the_work_that_it_waits_for(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, differ_and_destroy);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_stream_is_held_until_the_program_knows),
        TEST(destroy_gives_a_failure_of_the_work_that_it_waits_for),
    };
    return RUN_TESTS(tests, argc, argv);
}
