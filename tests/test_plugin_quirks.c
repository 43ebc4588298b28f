/* The core copes with every ABI version, with vendors' habits, and with several devices. */
#include "core/comm/comm.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/network_trials.h"
#include "tests/support/trial.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define QUIRKY built_path("tests/librccl-net-quirky.so")

static void use_quirks(const char *quirks, int version) {
    use_network(QUIRKY, "Quirky");
    setenv("QUIRKS", quirks, 1);
    setenv("TUTTI_NET_ABI", format_text("%d", version), 1);
    setenv("NCCL_DEBUG", "INFO", 1);
}

/* The first call opens connections both ways at once. */
static void try_calls(struct rank *self) {
    assert_comm_works(self->comm);
    run_random_trials(self->comm, 24, 1 << 20);
}

static void every_version_works_through_thousands_of_refusals(void **state) {
    for (int version = 6; version <= 12; version++) {
        use_quirks("not-yet one-thread", version);
        assert_contains(run_with_tutti("tutti info").out,
                        format_text("Quirky (%s), ABI %d\n    0: odd\n", QUIRKY, version));
        assert_lacks(run_ranks(2, try_calls), "WARN");
    }
}

static void make_a_second_communicator(struct rank *self) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.trafficClass = 9;
    assert_ok(ncclCommDestroy(self->comm));
    assert_ok(ncclCommInitRankConfig(&self->comm, self->nranks, share_new_id(self, 0), self->rank, &config));
    assert_comm_works(self->comm);
}

static void old_versions_start_once_and_version_10_gets_the_class_in_connect(void **state) {
    use_quirks("", 9);
    assert_lacks(run_ranks(2, make_a_second_communicator), "init 2");
    use_quirks("", 10);
    assert_contains(run_ranks(2, make_a_second_communicator), "init 2, traffic class 9");
    use_quirks("", 11);
    assert_contains(run_ranks(2, make_a_second_communicator), "init 2, traffic class 9");
}

static void a_test_that_gives_no_size_and_a_warning_at_init_do_no_harm(void **state) {
    use_quirks("no-size warns", 12);
    const char *log = run_ranks(3, try_calls);
    assert_contains(log, "INFO: quirky: a harmless warning");
    assert_lacks(log, "WARN");
}

/* Every rank blocks in accept while its own connect still needs more tries. */
static void an_accept_that_blocks_is_no_deadlock(void **state) {
    use_quirks("accept-blocks not-yet", 12);
    assert_lacks(run_ranks(3, try_calls), "WARN");
}

static void time_out_and_abort(struct rank *self) {
    assert_error(ncclAllReduce(&(int){1}, &(int){0}, 1, ncclInt32, ncclSum, self->comm, NULL), ncclTimeout,
                 "no progress");
    assert_ok(ncclCommAbort(self->comm));
    self->comm = NULL;
}

static void abort_does_not_wait_for_an_accept_that_hangs(void **state) {
    use_quirks("accept-hangs", 12);
    setenv("TUTTI_TIMEOUT", "2", 1);
    assert_contains(run_ranks(2, time_out_and_abort), "WARN: the network Quirky is stuck");
}

static void what_init_puts_in_the_environment_holds_for_all_ranks(void **state) {
    use_quirks("sets-environment", 12);
    setenv("NCCL_DEBUG", "TRACE", 1);
    assert_contains(run_with_tutti("tutti run -n 2 -- tutti perf all_reduce -e 8").err, "AllReduce of 2 float as Ring");
    run_ranks(8, make_a_second_communicator, .threads = true);
}

static void send_to_a_rank_that_leaves_at_once(struct rank *self) {
    static int values[1 << 18];
    const size_t count = *(const size_t *)self->argument;
    if (self->rank) {
        assert_ok(ncclRecv(values, count, ncclInt32, 0, self->comm, NULL));
        return;
    }
    assert_ok(ncclSend(values, count, ncclInt32, 1, self->comm, NULL));
    await_departure(self->comm, 1);
    assert_error(ncclSend(values, count, ncclInt32, 1, self->comm, NULL), ncclRemoteError,
                 "destroyed its communicator");
}

static void a_goodbye_stands_in_for_a_lost_acknowledgement(void **state) {
    use_quirks("loses-acks", 12);
    run_ranks(2, send_to_a_rank_that_leaves_at_once, .argument = &(size_t){1});
    run_ranks(2, send_to_a_rank_that_leaves_at_once, .argument = &(size_t){1 << 18});
    use_quirks("loses-acks then-fails", 12);
    run_ranks(2, send_to_a_rank_that_leaves_at_once, .argument = &(size_t){1});
}

static void exit_now(int number) {
    exit(0); /* NOLINT(bugprone-signal-handler,cert-sig30-c): programs do */
}

static void exit_inside_the_plugin(struct rank *self) {
    static int values[1 << 20];
    if (self->rank) {
        assert_error(ncclRecv(values, TUTTI_LENGTH(values), ncclInt32, 0, self->comm, NULL), ncclRemoteError,
                     "rank 0 (");
        return;
    }
    overlook_leaks();
    signal(SIGTERM, exit_now);
    ncclSend(values, TUTTI_LENGTH(values), ncclInt32, 1, self->comm, NULL);
    fail_msg("the signal did not come");
}

static void a_signal_handler_may_exit_in_the_middle_of_a_call(void **state) {
    use_quirks("is-signalled", 12);
    run_ranks(2, exit_inside_the_plugin);
}

/* The later mappings would take the place of the connection's buffers, if those were unmapped. */
static void fail_in_mid_receive(struct rank *self) {
    enum { BYTES = 1 << 20, MAPPINGS = 8 };
    static char buffer[BYTES];
    char *mappings[MAPPINGS];
    void *handle;
    assert_ok(ncclCommRegister(self->comm, buffer, BYTES, &handle));
    if (self->rank)
        assert_error(ncclRecv(buffer, BYTES, ncclInt8, 0, self->comm, NULL), ncclSystemError, "cannot receive");
    else
        ncclSend(buffer, BYTES, ncclInt8, 1, self->comm, NULL);
    for (int i = 0; i < MAPPINGS; i++)
        mappings[i] = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    meet(self);
    assert_ok(ncclCommAbort(self->comm));
    self->comm = NULL;
    assert_null(memchr(buffer, 1, BYTES));
    for (int i = 0; i < MAPPINGS; i++)
        assert_null(memchr(mappings[i], 1, BYTES));
}

static void a_receive_that_outlives_its_connection_misses_the_programs_memory(void **state) {
    use_quirks("writes-late", 12);
    const char *log = run_ranks(2, fail_in_mid_receive);
    assert_contains(log, "quirky: wrote late");
    assert_contains(log, "WARN: registered host buffers are copied, since the network Quirky does not promise");
}

static void check_promise(struct rank *self) {
    assert_true(self->comm->network.plugin.close_ends_requests);
}

static void tuttis_own_plugins_get_the_programs_buffers(void **state) {
    run_ranks(1, check_promise);
    use_network("socket", "Socket");
    run_ranks(1, check_promise);
}

static void assert_passed_over(const char *reason) {
    unsetenv("NCCL_NET");
    const char *log = run_ranks(2, make_a_second_communicator);
    assert_contains(log, format_text("WARN: the network plugin %s is not used: %s", QUIRKY, reason));
    assert_contains(log, "uses the network Socket (built in)");
}

static void a_plugin_with_nothing_to_use_is_passed_over(void **state) {
    use_quirks("stays-hollow", 7);
    assert_passed_over("after init, the member `devices` of its table is null");
    use_quirks("all-need-gpu", 12);
    assert_passed_over("the host can drive none of its devices");
    setenv("QUIRKY_DEVICES", "0", 1);
    assert_passed_over("it found no device");
}

static void try_large_calls(struct rank *self) {
    run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, ncclInt32, .count = 1 << 20}, self->comm);
    try_calls(self);
}

static void assert_devices_used(const char *log, const char *digits) {
    for (int device = '0'; device < '8'; device++)
        check_contains(log, format_text("device %c carries pieces", device), strchr(digits, device), __FILE__,
                       __LINE__);
}

static void large_transfers_are_striped_over_the_devices_that_the_host_drives(void **state) {
    use_quirks("first-needs-gpu", 12);
    setenv("QUIRKY_DEVICES", "4", 1);
    assert_devices_used(run_ranks(2, try_large_calls), "123");
    use_quirks("no-size", 8);
    setenv("QUIRKY_DEVICES", "8", 1);
    assert_devices_used(run_ranks(2, try_large_calls), "1234");
    setenv("TUTTI_NET_DEVICES", "8", 1);
    assert_devices_used(run_ranks(2, try_large_calls), "01234567");
}

static void have_one_more_device_than_the_last_rank(struct rank *self) {
    setenv("QUIRKY_DEVICES", format_text("%d", self->rank + 1), 1);
}

static void ranks_with_unequal_devices_use_what_both_have(void **state) {
    use_quirks("", 12);
    const char *log = run_ranks(3, try_large_calls, .before = have_one_more_device_than_the_last_rank);
    assert_contains(log, "rank 2 receives from rank 0 through Quirky, on 1 of its devices");
    assert_contains(log, "rank 1 receives from rank 2 through Quirky, on 2 of its devices");
    assert_devices_used(log, "01");
}

static uint64_t channels_seen;

/* This reads its last argument as AMD's plugin for Pollara does. */
static ncclResult_t note_channel(void *listener, void **comm, ncclNetDeviceHandle_v12_t **last) {
    uint64_t bits;
    memcpy(&bits, last, sizeof bits);
    assert_in_range(bits, 0, 63);
    channels_seen |= (uint64_t)1 << bits;
    return ncclSuccess;
}

static ncclResult_t connect_on_channel(void *context, int device, void *handle, void **comm,
                                       ncclNetDeviceHandle_v12_t **last) {
    return note_channel(NULL, comm, last);
}

static int count_channels_given_to(const char *name) {
    const ncclNet_v12_t table = {.name = name, .connect = connect_on_channel, .accept = note_channel};
    struct tutti_plugin plugin = {.version = 12, .table = &table};
    tutti_plugin_adapt(&plugin, false);
    channels_seen = 0;
    for (int i = 0; i < 4; i++) {
        plugin.connect(&plugin, 0, NULL, &(void *){NULL});
        plugin.accept(&plugin, NULL, &(void *){NULL});
    }
    return __builtin_popcountll(channels_seen);
}

static void only_amds_plugin_gets_channel_numbers_in_place_of_a_null_device_handle(void **state) {
    assert_int_equal(count_channels_given_to("RCCL-ANP"), 8);
    assert_int_equal(count_channels_given_to("Libfabric"), 1);
    assert_int_equal(channels_seen, 1);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(every_version_works_through_thousands_of_refusals),
        TEST(old_versions_start_once_and_version_10_gets_the_class_in_connect),
        TEST(a_test_that_gives_no_size_and_a_warning_at_init_do_no_harm),
        TEST(an_accept_that_blocks_is_no_deadlock),
        TEST(abort_does_not_wait_for_an_accept_that_hangs),
        TEST(what_init_puts_in_the_environment_holds_for_all_ranks),
        TEST(a_goodbye_stands_in_for_a_lost_acknowledgement),
        TEST(a_signal_handler_may_exit_in_the_middle_of_a_call),
        TEST(a_receive_that_outlives_its_connection_misses_the_programs_memory),
        TEST(tuttis_own_plugins_get_the_programs_buffers),
        TEST(only_amds_plugin_gets_channel_numbers_in_place_of_a_null_device_handle),
        TEST(a_plugin_with_nothing_to_use_is_passed_over),
        TEST(large_transfers_are_striped_over_the_devices_that_the_host_drives),
        TEST(ranks_with_unequal_devices_use_what_both_have),
    };
    return RUN_TESTS(tests, argc, argv);
}
