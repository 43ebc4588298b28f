/* Jobs under the OFI plugin on the real libfabric, over TCP and shared memory. test_long_rdma.c has it over verbs. */
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/network_trials.h"
#include "tests/support/ofi.h"
#include "tests/support/trial.h"

#include <signal.h>
#include <string.h>

static void try_calls(struct rank *self) {
    run_random_trials(self->comm, 60, 1 << 20);
}

/* The tcp provider loses a connection that it has half accepted when its endpoint closes, as it may in this job. */
static void disagree_while_connecting(struct rank *self) {
    if (strstr(self->argument, "tcp"))
        overlook_leaks();
    disagree_on_the_count(self);
}

static void assert_provider_works(const char *provider) {
    use_provider(provider);
    /* Each rule opens endpoints, whose many megabytes are slow under a sanitizer. A long suite has the rules from
     * `window` to `closed-buffers`. */
    assert_conforms(SANITIZED
                        ? "ofi -r smaller-receive -r closing -r receiver-loss"
                        : "ofi $(tutti check-net -h | sed '1,/The rules:/d; /^$/d; /^  window/,/^  closed-buffers/d; "
                          "s/^ *\\([^ ]*\\).*/-r \\1/')");
    assert_matrix_passes(3 << 20);
    assert_string_equal(run_ranks(3, try_calls), "");
    run_ranks(2, try_calls, .threads = true);
    run_ranks(2, send_from_remapped_memory);
    run_ranks(2, put_to_each_other);
    run_ranks(2, disagree_while_connecting, .argument = provider);
    run_ranks(2, lose_a_peer);
}

static void over_tcp(void **state) {
    assert_provider_works("tcp;ofi_rxm");
}

static void over_shared_memory(void **state) {
    assert_provider_works("shm");
}

static void the_provider_and_the_interface_are_chosen_by_their_settings(void **state) {
    use_provider("nosuch");
    assert_contains(run_with_tutti("tutti info").out,
                    "no provider of reliable tagged endpoints under FI_PROVIDER=nosuch");
    use_provider("^shm");
    const char *log = run_with_tutti("NCCL_DEBUG=INFO tutti info").err;
    assert_contains(log, "OFI device 0 is ");
    assert_lacks(log, "provider shm");
    use_provider("tcp");
    log = run_with_tutti("NCCL_DEBUG=INFO tutti info").err;
    assert_contains(log, "OFI device 0 is lo of the provider tcp");
    assert_lacks(log, "OFI device 1");
}

/* The send is done only once the receiver's provider has acknowledged it. */
static void send_to_a_rank_that_is_busy(struct rank *self) {
    int value = self->rank ? 0 : 7;
    if (!self->rank)
        assert_ok(ncclSend(&value, 1, ncclInt32, 1, self->comm, NULL));
    meet(self);
    if (self->rank)
        assert_ok(ncclRecv(&value, 1, ncclInt32, 0, self->comm, NULL));
    assert_int_equal(value, 7);
}

static void manual_progress_goes_on_between_calls(void **state) {
    use_provider("udp;ofi_rxd");
    run_ranks(2, send_to_a_rank_that_is_busy);
}

static void check_signals(struct rank *self) {
    struct sigaction action;
    assert_comm_works(self->comm);
    sigaction(SIGINT, NULL, &action);
    assert_true(action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN);
    sigaction(SIGTERM, NULL, &action);
    assert_true(action.sa_handler == SIG_DFL);
}

static void loading_libfabric_leaves_the_signals_alone(void **state) {
    use_provider("tcp;ofi_rxm");
    run_ranks(2, check_signals);
}

static void gpu_memory_is_offered_where_there_is_a_runtime_and_a_provider_for_it(void **state) {
    const char *command =
        "ASAN_OPTIONS=$ASAN_OPTIONS:verify_asan_link_order=0 LD_PRELOAD=%s NCCL_DEBUG=INFO tutti info";
    make_runtime();
    use_provider("shm");
    assert_lacks(run_with_tutti("NCCL_DEBUG=INFO tutti info").err, "GPU memory");
    assert_contains(run_with_tutti("%s", format_text(command, "./runtime.so")).err, ", GPU memory");
    use_provider("udp;ofi_rxd");
    const char *log = run_with_tutti("%s", format_text(command, "./runtime.so")).err;
    assert_contains(log, "provider udp;ofi_rxd");
    assert_lacks(log, "GPU memory");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        OFI_TEST(over_tcp),
        OFI_TEST(over_shared_memory),
        OFI_TEST(the_provider_and_the_interface_are_chosen_by_their_settings),
        OFI_TEST(manual_progress_goes_on_between_calls),
        OFI_TEST(loading_libfabric_leaves_the_signals_alone),
        OFI_TEST(gpu_memory_is_offered_where_there_is_a_runtime_and_a_provider_for_it),
    };
    return RUN_TESTS(tests, argc, argv);
}
