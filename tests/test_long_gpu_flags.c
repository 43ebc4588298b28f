/* LL flags come round again. On the simulated GPU, a long call is followed by short ones until its flag is due, and
 * then by another long one, whose receiver looks before its sender has begun. */
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"
#include "tests/support/gpu.h"

#include <stdlib.h>
#include <unistd.h>

enum { LONG = 256, TIME_TO_LOOK = 50 * 1000 };

struct scene {
    bool laps_shots;    /* and otherwise a slot */
    bool small_kernels; /* they make the calls that pad */
    int shots;          /* in an all-reduce */
};

/* Each of these takes one frame. */
static void call(const struct rank *self, bool sums, int *ints, size_t count) {
    assert_ok(sums ? sum_on(gpu_stream, self->comm, ints, count)
                   : ncclBcast(ints, count, ncclInt32, 1, self->comm, gpu_stream));
}

static void make_long_call(struct rank *self, int value) {
    const struct scene *scene = self->argument;
    int *ints = gpu_ints(LONG, self->rank ? value : 0);
    meet(self);
    usleep(self->rank ? TIME_TO_LOOK : 0);
    call(self, scene->laps_shots, ints, LONG);
    assert_gpu_ints(ints, LONG, value);
}

/* A slot's data is read only after its header, which seldom overtakes it here. So this looks at the words themselves.
 */
static void assert_first_flag_is_gone(const struct rank *self) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)self->comm->gpu;
    const struct tutti_gpu_channel *channel =
        simulator(sim_bus_address)(gpu->connections.peers[!self->rank].conns[TUTTI_COLLECTIVE_CONN]->own->pointer);
    for (size_t i = 0; i < TUTTI_LENGTH(channel->slots->small); i++)
        assert_int_not_equal(channel->slots->small[i] >> 32, TUTTI_GPU_FLAG(0));
}

static void lap(struct rank *self) {
    const struct scene *scene = self->argument;
    const uint32_t end = scene->laps_shots ? 2 * TUTTI_GPU_SHOT_FLAGS : TUTTI_GPU_SLOTS * TUTTI_GPU_FLAGS;
    int *ints = gpu_ints(4, 0);
    make_long_call(self, 1);
    assert_ok(ncclGroupStart());
    for (uint32_t number = (uint32_t)scene->shots; number < end; number += (uint32_t)scene->shots) {
        const bool is_alone =
            scene->small_kernels && (scene->laps_shots ? TUTTI_GPU_SHOT_PADS(number) : TUTTI_GPU_PADS(number));
        assert_ok(is_alone ? ncclGroupEnd() : ncclSuccess);
        call(self, scene->laps_shots || is_alone, ints, 4);
        assert_ok(is_alone ? ncclGroupStart() : ncclSuccess);
    }
    assert_ok(ncclGroupEnd() ?: await_gpu(self->comm));
    if (!scene->laps_shots)
        assert_first_flag_is_gone(self);
    make_long_call(self, 2);
    assert_true(!scene->small_kernels || simulator(sim_count)().small_launches >= 4);
}

static void run(struct scene scene) {
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "1", 1);
    setenv("NCCL_ALGO", scene.shots == 2 ? "TwoShot" : "Direct", 1);
    run_on_gpus(2, lap, .argument = &scene);
}

static void old_words_of_a_shot_never_pass_for_new(void **state) {
    for (int i = 0; i < 4; i++)
        run((struct scene){true, i % 2, 1 + i / 2});
}

static void old_words_in_a_slot_never_pass_for_new(void **state) {
    for (int i = 0; i < 2; i++)
        run((struct scene){false, i, 1});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(old_words_of_a_shot_never_pass_for_new),
        TEST(old_words_in_a_slot_never_pass_for_new),
    };
    return RUN_TESTS(tests, argc, argv);
}
