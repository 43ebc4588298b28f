/* The simulator's weak mode runs the kernels, and shows a missing fence. test_long_fences.c tries every fence. */
#include "tests/support/fences.h"

#include <string.h>

static void sum_large_frames(struct rank *self) {
    enum { COUNT = 2000 };
    int *ints = gpu_ints(COUNT, 1);
    for (int expected = 2; expected <= 8; expected *= 2) {
        assert_ok(sum_on(gpu_stream, self->comm, ints, COUNT) ?: await_gpu(self->comm));
        expect_gpu_ints(ints, COUNT, expected);
    }
}

static void a_frame_is_wrong_only_without_its_release(void **state) {
    const struct scenario scenario = {sum_large_frames, "NCCL_ALGO=Ring", .nranks = 2};
    const struct fence *fence = find_fences("release_posts");
    while (fence->place && strcmp(fence->function, "publish") != 0)
        fence++;
    assert_non_null(fence->place);
    assert_passes_weakly(scenario);
    assert_needs_fence(scenario, *fence, WRONG_VALUE);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_frame_is_wrong_only_without_its_release),
    };
    return RUN_TESTS(tests, argc, argv);
}
