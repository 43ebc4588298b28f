/* The trials of test_fabric.c on simulated GPUs and on more layouts, and tools/fabric. */
#include "tests/support/fabric_trials.h"
#include "tests/support/failover.h"
#include "tests/support/gpu.h"

#include <stdlib.h>
#include <unistd.h>

/* Every kind of call, small and large. The bits of `way` vary the rest. */
static void cut_every_kind(enum buffers buffers, int ways) {
    for (enum call_kind kind = 0; kind < CALL_KINDS; kind++)
        for (int way = 0; way < ways; way++) {
            /* In each rooted call, the host that is cut is one that sends. */
            int host = (int)kind % 2, root = kind == CALL_REDUCE || kind == CALL_GATHER ? 2 * !host : 2 * host;
            bool in_place = kind < CALL_ALL_TO_ALL && (way ^ way >> 2) & 1;
            assert_survives_cut((struct cut){buffers,
                                             {kind, way & 1 ? 4 * MIB : 32, root, .in_place = in_place},
                                             host,
                                             .latency_us = way & 2 ? 0 : 500,
                                             .spares_message = (way >> 1 ^ (int)kind >> 1) & 1});
        }
}

static void on_gpus_receives_are_posted_ahead(void **state) {
    assert_receives_are_posted_ahead(GPU_BUFFERS);
    assert_receives_are_posted_ahead(GPU_BUFFERS_DIRECT);
}

static void on_gpus_a_small_all_reduce_is_one_message_for_each_peer(void **state) {
    assert_small_all_reduce_is_one_message(GPU_BUFFERS, "001122", 2);
    assert_small_all_reduce_is_one_message(GPU_BUFFERS_DIRECT, "01", 1);
}

static void on_gpus_a_large_all_reduce_is_one_message_for_each_slice(void **state) {
    assert_large_all_reduce_is_a_message_per_slice(GPU_BUFFERS);
    assert_large_all_reduce_is_a_message_per_slice(GPU_BUFFERS_DIRECT);
}

static void each_device_sends_the_least_with_ranks_in_any_order(void **state) {
    assert_devices_send_the_least(HOST_BUFFERS, "012012012012", 4);
    assert_devices_send_the_least(HOST_BUFFERS, "210021102", 3);
}

static void rings_send_the_least(void **state) {
    setenv("NCCL_ALGO", "Ring", 1);
    assert_devices_send_the_least(HOST_BUFFERS, "000011112222", 4);
    assert_devices_send_the_least(HOST_BUFFERS, "012012012", 3);
    assert_devices_send_the_least(HOST_BUFFERS, "0123443210", 2);
}

/* Up to 8 ranks, reductions keep rank order at the price of more bytes. */
static void on_gpus_each_device_sends_the_least(void **state) {

    assert_all_reduce_sends_the_least(GPU_BUFFERS, "0011", 2);
    assert_devices_send_the_least(GPU_BUFFERS, "210021102", 3);
}

static void on_gpus_rings_send_the_least(void **state) {
    setenv("NCCL_ALGO", "Ring", 1);
    assert_devices_send_the_least(GPU_BUFFERS, "012012", 2);
}

static void count_partners(struct rank *self) {
    for (enum call_kind kind = CALL_ALL_GATHER; kind <= CALL_REDUCE_SCATTER; kind++) {
        struct traffic traffic = measure_calls(self, (struct pattern_call){kind, .bytes = 8 * KIB}, 1);
        assert_int_equal(traffic.connections, 3 * self->nranks);
        assert_int_equal(traffic.messages, 3 * self->nranks);
    }
}

static void gpus_on_8_hosts_gather_and_scatter_in_3_steps(void **state) {
    setenv("NCCL_ALGO", "PAT", 1);
    run_on_fabric("01234567", 1, .buffers = GPU_BUFFERS, .body = count_partners);
}

static void trees_use_every_device(void **state) {
    assert_trees_use_every_device(HOST_BUFFERS, "000011112222", 4);
    assert_trees_use_every_device(GPU_BUFFERS, "001122", 2);
    assert_trees_use_every_device(GPU_BUFFERS, "102210", 2);
}

static void past_8_gpus_bfloat16_sends_half_of_float32(void **state) {
    assert_bfloat16_sends_half(GPU_BUFFERS);
}

static void nothing_crosses_rails_on_uneven_hosts(void **state) {
    assert_nothing_crosses_rails(HOST_BUFFERS, "01201201", 3);
    assert_nothing_crosses_rails(HOST_BUFFERS, "00012", 2);
}

static void on_gpus_nothing_crosses_rails(void **state) {
    assert_nothing_crosses_rails(GPU_BUFFERS, "0011", 2);
    assert_nothing_crosses_rails(GPU_BUFFERS_DIRECT, "01102", 2);
}

static void connected_gpus_may_both_send_first(void **state) {
    assert_both_may_send_first(GPU_BUFFERS);
    assert_both_may_send_first(GPU_BUFFERS_DIRECT);
}

static void a_gpu_may_destroy_before_the_receive(void **state) {
    assert_sender_may_destroy_first(GPU_BUFFERS);
}

static void an_all_gather_between_hosts_of_several_gpus_moves_registered_buffers_in_place(void **state) {
    assert_registered_gpu_buffers_move_in_place("0011", 2, CALL_ALL_GATHER);
}

static void every_call_outlives_a_device(void **state) {
    cut_every_kind(HOST_BUFFERS, 8);
}

static void on_gpus_every_call_outlives_a_device(void **state) {
    cut_every_kind(GPU_BUFFERS, 2);
}

static void with_gpudirect_calls_outlive_a_device(void **state) {
    for (int way = 0; way < 4; way++)
        assert_survives_cut(
            (struct cut){GPU_BUFFERS_DIRECT,
                         {CALL_ALL_REDUCE, .bytes = way & 1 ? 4 * MIB : 8, .in_place = way == 0 || way == 3},
                         .spares_message = way & 2});
}

static void on_gpus_a_device_may_fail_before_the_first_connection(void **state) {
    assert_survives_cut_before_connecting(GPU_BUFFERS);
}

static void on_gpus_a_restored_device_is_used_again(void **state) {
    assert_survives_cut((struct cut){GPU_BUFFERS, .call = {CALL_ALL_REDUCE, .bytes = 4 * MIB}, .is_restored = true});
}

static void on_gpus_losing_the_only_device_is_an_error_on_all_ranks(void **state) {
    assert_last_device_is_an_error(GPU_BUFFERS, 1);
}

static void on_gpus_losing_the_last_device_is_an_error_on_all_ranks(void **state) {
    assert_last_device_is_an_error(GPU_BUFFERS, 2);
}

static void come_late(struct rank *self) {
    if (self->rank == 1)
        sleep(6);
    check_pattern(self, CALL_ALL_REDUCE, 4 * MIB);
}

static void a_late_rank_does_not_make_another_ranks_link_look_dead(void **state) {
    setenv("NCCL_ALGO", "TwoShot", 1);
    setenv("TUTTI_HOST_TIMEOUT", "4", 1);
    assert_lacks(run_on_fabric("012", 1, .body = come_late), "WARN");
}

static void await_a_sender_that_never_comes(struct rank *self) {
    int *ints = gpu_ints(MIB, 0);
    void *handle;
    check_pattern(self, CALL_SENDS, 8);
    if (self->rank) {
        assert_ok(ncclCommRegister(self->comm, ints, MIB * sizeof *ints, &handle));
        assert_ok(ncclRecv(ints, MIB, ncclInt32, 0, self->comm, gpu_stream));
        assert_error(await_gpu(self->comm), ncclTimeout, "receive from rank 0");
    }
    meet(self);
}

static void shorten_timeout(void) {
    setenv("TUTTI_TIMEOUT", "3", 1);
}

static void the_first_receive_into_a_registered_gpu_buffer_can_time_out(void **state) {
    run_on_fabric("01", 1, .buffers = GPU_BUFFERS_DIRECT, .body = await_a_sender_that_never_comes,
                  .prepare = shorten_timeout);
}

static void the_benchmark_labels_its_figures_as_modelled(void **state) {
    struct outcome outcome = run_shell("tools/fabric --build '%s' host: small 1+1", built_path("."));
    assert_contains(outcome.out, "Modelled");
    assert_contains(outcome.out, " latencies (asked 1.3)");
    assert_contains(outcome.out, " of 1 rows hold");
}

static void an_all_to_all_on_1024_ranks_extrapolates_to_512_mib_or_less(void **state) {
    use_simulator("hip6");
    struct outcome outcome =
        run_shell("tools/fabric --build '%s' --memory sends --ranks 20,32 --block 524288", built_path("."));
    assert_contains(outcome.out, "1024 ranks, extrapolated: ");
    assert_contains(outcome.out, "2 of 2 rows hold");
    assert_succeeded(outcome);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(on_gpus_receives_are_posted_ahead),
        TEST(on_gpus_a_small_all_reduce_is_one_message_for_each_peer),
        TEST(on_gpus_a_large_all_reduce_is_one_message_for_each_slice),
        TEST(each_device_sends_the_least_with_ranks_in_any_order),
        TEST(rings_send_the_least),
        TEST(on_gpus_each_device_sends_the_least),
        TEST(on_gpus_rings_send_the_least),
        TEST(gpus_on_8_hosts_gather_and_scatter_in_3_steps),
        TEST(trees_use_every_device),
        TEST(past_8_gpus_bfloat16_sends_half_of_float32),
        TEST(nothing_crosses_rails_on_uneven_hosts),
        TEST(on_gpus_nothing_crosses_rails),
        TEST(connected_gpus_may_both_send_first),
        TEST(a_gpu_may_destroy_before_the_receive),
        TEST(an_all_gather_between_hosts_of_several_gpus_moves_registered_buffers_in_place),
        TEST(every_call_outlives_a_device),
        TEST(on_gpus_every_call_outlives_a_device),
        TEST(with_gpudirect_calls_outlive_a_device),
        TEST(on_gpus_a_device_may_fail_before_the_first_connection),
        TEST(on_gpus_a_restored_device_is_used_again),
        TEST(on_gpus_losing_the_only_device_is_an_error_on_all_ranks),
        TEST(on_gpus_losing_the_last_device_is_an_error_on_all_ranks),
        TEST(a_late_rank_does_not_make_another_ranks_link_look_dead),
        TEST(the_first_receive_into_a_registered_gpu_buffer_can_time_out),
        TEST(the_benchmark_labels_its_figures_as_modelled),
        TEST(an_all_to_all_on_1024_ranks_extrapolates_to_512_mib_or_less),
    };
    return RUN_TESTS(tests, argc, argv);
}
