/* The network path on the model fabric, judged by what can be counted. test_long_fabric.c has the slower cases. */
#include "tests/support/fabric_trials.h"
#include "tests/support/failover.h"

#include <stdlib.h>
#include <unistd.h>

static void receives_are_posted_ahead(void **state) {
    assert_receives_are_posted_ahead(HOST_BUFFERS);
}

static void a_small_all_reduce_is_one_message_for_each_peer_and_direction(void **state) {
    assert_small_all_reduce_is_one_message(HOST_BUFFERS, "01", 1);
    assert_small_all_reduce_is_one_message(HOST_BUFFERS, "001122", 2);
}

static void on_gpus_a_small_all_reduce_is_one_message(void **state) {
    assert_small_all_reduce_is_one_message(GPU_BUFFERS, "01", 1);
}

static void a_large_all_reduce_is_one_message_for_each_slice(void **state) {
    assert_large_all_reduce_is_a_message_per_slice(HOST_BUFFERS);
}

static void each_device_sends_the_least(void **state) {
    assert_devices_send_the_least(HOST_BUFFERS, "000111222", 3);
}

static void two_hosts_send_the_least_in_rank_order(void **state) {
    assert_all_reduce_sends_the_least(HOST_BUFFERS, "00001111", 4);
}

static void rings_send_the_least_with_ranks_in_any_order(void **state) {
    setenv("NCCL_ALGO", "Ring", 1);
    assert_devices_send_the_least(HOST_BUFFERS, "102210", 2);
}

static void trees_use_every_device(void **state) {
    assert_trees_use_every_device(HOST_BUFFERS, "012012012", 3);
}

static void past_8_ranks_bfloat16_sends_half_of_float32(void **state) {
    assert_bfloat16_sends_half(HOST_BUFFERS);
}

static void nothing_crosses_rails_that_do_not_meet(void **state) {
    assert_nothing_crosses_rails(HOST_BUFFERS, "001122", 2);
}

static void connected_ranks_may_both_send_first(void **state) {
    assert_both_may_send_first(HOST_BUFFERS);
}

static void a_sender_may_destroy_before_the_receive(void **state) {
    assert_sender_may_destroy_first(HOST_BUFFERS);
}

static void registered_gpu_buffers_are_sent_and_received_in_place(void **state) {
    assert_registered_gpu_buffers_move_in_place("01", 1, CALL_SENDS);
    assert_registered_gpu_buffers_move_in_place("01", 1, CALL_ALL_GATHER);
}

static void a_small_call_outlives_a_device(void **state) {
    assert_survives_cut((struct cut){.call = {CALL_ALL_REDUCE, .bytes = 8}});
    assert_survives_cut(
        (struct cut){.call = {CALL_ALL_REDUCE, .bytes = 8, .in_place = true}, .host = 1, .spares_message = true});
}

static void a_large_call_outlives_a_device(void **state) {
    assert_survives_cut((struct cut){.call = {CALL_ALL_REDUCE, .bytes = 4 * MIB}, .host = 1, .spares_message = true});
    assert_survives_cut((struct cut){.call = {CALL_ALL_REDUCE, .bytes = 4 * MIB, .in_place = true}, .latency_us = 500});
}

static void cut_behind_a_header(struct rank *self) {
    check_pattern(self, CALL_BROADCAST, 4 * MIB);
    meet(self);
    fabric->small_delay = 300L * 1000 * 1000;
    for (int device = 0; device < 2 && !self->rank; device++)
        if (fabric_device(0, device)->small_messages)
            fabric_device(0, device)->cut_after = fabric_device(0, device)->bytes + MIB;
    meet(self);
    check_pattern(self, CALL_BROADCAST, 4 * MIB);
    check_pattern(self, CALL_ALL_REDUCE, 4 * MIB);
    await_failover_warning(self);
}

/* The model does not promise that closing ends its requests, so such a send might land after its repetition. */
static void a_failover_waits_until_the_plugin_has_given_its_sends_up(void **state) {
    assert_warned_once_of_failover(run_on_fabric("01", 2, .body = cut_behind_a_header));
    assert_int_equal(fabric->abandoned_sends, 0);
}

static void leave_without_receiving(struct rank *self) {
    check_pattern(self, CALL_BROADCAST, MIB);
    meet(self);
    if (!self->rank) {
        assert_error(try_pattern(self, (struct pattern_call){CALL_BROADCAST, .bytes = MIB}), ncclRemoteError,
                     "rank 2 (");
    } else if (self->rank == 1) {
        while (fabric->processes[0].connections && fabric->processes[1].connections && fabric->processes[2].connections)
            usleep(1000);
        usleep(50 * 1000);
        try_pattern(self, (struct pattern_call){CALL_BROADCAST, .bytes = MIB});
    } else {
        usleep(50 * 1000);
    }
}

static void a_root_learns_that_a_receiver_left_while_it_waited_for_another(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_on_fabric("012", 1, .body = leave_without_receiving);
}

static void a_device_may_fail_before_the_first_connection(void **state) {
    assert_survives_cut_before_connecting(HOST_BUFFERS);
}

static void a_restored_device_is_used_again(void **state) {
    assert_survives_cut((struct cut){.call = {CALL_ALL_REDUCE, .bytes = 4 * MIB}, .is_restored = true});
}

static void losing_the_only_device_is_an_error_on_all_ranks(void **state) {
    assert_last_device_is_an_error(HOST_BUFFERS, 1);
}

static void losing_the_last_device_is_an_error_on_all_ranks(void **state) {
    assert_last_device_is_an_error(HOST_BUFFERS, 2);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(receives_are_posted_ahead),
        TEST(a_small_all_reduce_is_one_message_for_each_peer_and_direction),
        TEST(on_gpus_a_small_all_reduce_is_one_message),
        TEST(a_large_all_reduce_is_one_message_for_each_slice),
        TEST(each_device_sends_the_least),
        TEST(two_hosts_send_the_least_in_rank_order),
        TEST(rings_send_the_least_with_ranks_in_any_order),
        TEST(trees_use_every_device),
        TEST(past_8_ranks_bfloat16_sends_half_of_float32),
        TEST(nothing_crosses_rails_that_do_not_meet),
        TEST(connected_ranks_may_both_send_first),
        TEST(a_sender_may_destroy_before_the_receive),
        TEST(registered_gpu_buffers_are_sent_and_received_in_place),
        TEST(a_small_call_outlives_a_device),
        TEST(a_large_call_outlives_a_device),
        TEST(a_failover_waits_until_the_plugin_has_given_its_sends_up),
        TEST(a_root_learns_that_a_receiver_left_while_it_waited_for_another),
        TEST(a_device_may_fail_before_the_first_connection),
        TEST(a_restored_device_is_used_again),
        TEST(losing_the_only_device_is_an_error_on_all_ranks),
        TEST(losing_the_last_device_is_an_error_on_all_ranks),
    };
    return RUN_TESTS(tests, argc, argv);
}
