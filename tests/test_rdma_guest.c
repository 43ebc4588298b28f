/* The IB plugin on the real verbs stack. */
#include "plugins/net-ib/connection.h"
#include "plugins/net-ib/memory.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/network_trials.h"
#include "tests/support/rdma_guest.h"
#include "tests/support/trial.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static void take_own_device(struct rank *self) {
    setenv("NCCL_IB_HCA", format_text("=rxe%d", self->rank % 2), 1);
}

static void the_plugin_conforms_across_the_wire(void **state) {
    assert_contains(assert_conforms("ib --device 0 --sender-device 1"), "\n23 passed");
    setenv("NCCL_IB_QPS_PER_CONNECTION", "3", 1);
    assert_conforms("ib --sender-device 1 -r larger-receive -r order -r requests-in-flight");
    for (int version = 8; version <= 11; version++)
        assert_contains(assert_conforms(format_text("ib --abi %d -r starts -r grouped-receives", version)),
                        format_text("IB, ABI %d", version));
}

static void try_calls(struct rank *self) {
    run_random_trials(self->comm, 16, MIB / 4);
}

static void data_crosses_the_wire(void **state) {
    const char *counter = "/sys/class/net/rail1/statistics/rx_bytes";
    long bytes = read_number(counter), packets = packets_received(1);
    use_network("ib", "IB");
    run_ranks(2, send_from_remapped_memory, .before = take_own_device);
    assert_true(read_number(counter) - bytes > 4L * MIB && packets_received(1) - packets >= 4 * MIB / PACKET_BYTES);
    packets = packets_received(1);
    run_ranks(2, put_to_each_other, .before = take_own_device);
    assert_true(packets_received(1) - packets >= MIB / PACKET_BYTES);
    setenv("NCCL_IB_QPS_PER_CONNECTION", "2", 1);
    setenv("NCCL_IB_ADAPTIVE_ROUTING", "1", 1);
    assert_string_equal(run_ranks(3, try_calls, .before = take_own_device), "");
    run_ranks(2, disagree_on_the_count, .before = take_own_device);
    run_ranks(2, lose_a_peer, .before = take_own_device);
}

static void ranks_that_are_threads_share_the_devices(void **state) {
    use_network("ib", "IB");
    assert_string_equal(run_ranks(2, try_calls, .threads = true), "");
}

static void leave_one_rank_one_device(struct rank *self) {
    if (self->rank == 1)
        take_own_device(self);
}

static void ranks_with_unequal_devices_work(void **state) {
    use_network("ib", "IB");
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_ranks(3, try_calls, .before = leave_one_rank_one_device);
    assert_contains(log, "rank 0 receives from rank 1 through IB, on 1 of its devices");
    assert_contains(log, "rank 0 receives from rank 2 through IB, on 2 of its devices");
    assert_contains(log, "rxe1 port 1 uses GID 1, 10.77.0.2 (RoCE v2)");
}

static long count_pinned_kib(void) {
    return strtol(run_shell("awk '/^VmPin/ { print $2 }' /proc/%d/status", getpid()).out, NULL, 10);
}

/* Each direction has at least one slab. How many more it needs depends on timing. */
static void suspend_between_calls(struct rank *self) {
    enum { SLAB_KIB = 256 };
    const struct trial_form form = {TUTTI_ALL_GATHER, ncclInt32, .count = MIB / 8};
    run_trial(&form, self->comm);
    const long pinned = count_pinned_kib();
    assert_ok(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    assert_in_range(pinned - count_pinned_kib(), 2 * SLAB_KIB, pinned);
    assert_ok(ncclCommResume(self->comm));
    run_trial(&form, self->comm);
}

static void suspending_unpins_the_pools(void **state) {
    use_network("ib", "IB");
    run_ranks(2, suspend_between_calls, .before = take_own_device);
}

/* The sender's buffer is read-only. Each of the two devices pins it once. */
static void send_registered_memory(struct rank *self) {
    const size_t size = MIB + 3 * PACKET_BYTES;
    const char *count_regions = "rdma resource show mr | grep -c 'mrlen %zu .*pid %d '";
    char *buffer = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void *handle;
    memset(buffer, self->rank ? 0 : 42, size);
    mprotect(buffer, size, self->rank ? PROT_READ | PROT_WRITE : PROT_READ);
    assert_ok(ncclCommRegister(self->comm, buffer, size, &handle));
    assert_ok(ncclBcast(buffer, size, ncclInt8, 0, self->comm, NULL));
    assert_true(*buffer == 42 && memcmp(buffer, buffer + 1, size - 1) == 0);
    for (int turn = 0; turn < self->nranks; turn++, meet(self)) {
        if (turn != self->rank)
            continue;
        assert_string_equal(run_shell(count_regions, size, getpid()).out, "2\n");
        assert_ok(ncclCommDeregister(self->comm, handle));
        assert_string_equal(run_shell(count_regions, size, getpid()).out, "0\n");
    }
}

static void registered_buffers_are_pinned_until_they_are_deregistered(void **state) {
    use_network("ib", "IB");
    assert_string_equal(run_ranks(2, send_registered_memory), "");
}

static void cut_the_link(struct rank *self) {
    assert_comm_works(self->comm);
    meet(self);
    if (self->rank)
        assert_succeeded(run_shell("ip link set port1 nomaster"));
    meet(self);
    assert_error(ncclAllReduce(&(int){1}, &(int){0}, 1, ncclInt32, ncclSum, self->comm, NULL), ncclRemoteError,
                 "status 12, transport retry counter exceeded");
}

static void a_completion_error_names_device_port_peer_and_status(void **state) {
    use_network("ib", "IB");
    setenv("NCCL_IB_RETRY_CNT", "3", 1);
    setenv("NCCL_IB_TIMEOUT", "15", 1);
    const char *log = run_ranks(2, cut_the_link, .before = take_own_device);
    assert_succeeded(run_shell("ip link set port1 master switch"));
    assert_true(strstr(log, "rxe0 port 1, sending to 127.0.0.1 (rxe1 port 1, GID 10.77.0.2") ||
                strstr(log, "rxe1 port 1, sending to 127.0.0.1 (rxe0 port 1, GID 10.77.0.1"));
}

static void a_failed_registration_names_the_bytes_and_the_limit(void **state) {
    use_network("ib", "IB");
    struct outcome outcome =
        run_with_tutti("ulimit -l 64 && setpriv --bounding-set -ipc_lock tutti run -n 2 -- tutti perf all_reduce");
    assert_status(outcome, 1);
    assert_contains(outcome.err, "cannot register 131584 bytes of host memory with rxe");
    assert_contains(outcome.err, "The memlock limit is 65536 bytes");
}

static void wrong_choices_of_port_and_gid_are_explained(void **state) {
    const char *example = built_path("examples/all_reduce");
    assert_contains(
        run_shell("NCCL_IB_HCA=mlx5 '%s'", example).err,
        "WARN: the network plugin ib is not used: no RDMA port can be used: [rxe0 port 1: left out by NCCL_IB_HCA]");
    use_network("ib", "IB");
    assert_rdma_carries_the_bytes("NCCL_IB_GID_INDEX=9", "NCCL_IB_GID_INDEX=9 is in use on no port");
    assert_contains(
        run_with_tutti("tutti run -n 2 -- sh -c 'NCCL_IB_GID_INDEX=$TUTTI_RANK exec \"$0\"' '%s'", example).err,
        "is of the other IP version");
}

struct pair {
    const ncclNet_v12_t *plugin;
    void *library, *context, *listener, *sender, *receiver;
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    int sending_device;
};

static int retries;
static atomic_int ports_gone_down;

static void count_messages(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format,
                           ...) {
    if (strstr(format, " yet: "))
        retries++;
    ports_gone_down += level == NCCL_LOG_WARN && strcmp(format, "%s port %d has gone down") == 0;
}

static struct pair begin_pair(int traffic_class) {
    struct pair pair = {.library = dlopen(built_path("lib/tutti/librccl-net-ib.so"), RTLD_NOW), .sending_device = 1};
    pair.plugin = dlsym(pair.library, "ncclNetPlugin_v12");
    assert_int_equal(
        pair.plugin->init(&pair.context, 0, &(ncclNetCommConfig_v12_t){traffic_class}, count_messages, NULL), 0);
    assert_int_equal(pair.plugin->listen(pair.context, 0, pair.handle, &pair.listener), 0);
    return pair;
}

static void advance_pair(struct pair *pair) {
    assert_true(pair->sender ||
                !pair->plugin->connect(pair->context, pair->sending_device, pair->handle, &pair->sender, NULL));
    assert_true(pair->receiver || !pair->plugin->accept(pair->listener, &pair->receiver, NULL));
}

static struct pair finish_pair(struct pair pair) {
    while (!pair.sender || !pair.receiver)
        advance_pair(&pair);
    pair.plugin->closeListen(pair.listener);
    return pair;
}

static struct pair connect_to_self(int traffic_class) {
    return finish_pair(begin_pair(traffic_class));
}

static void disconnect(const struct pair *pair) {
    pair->plugin->closeSend(pair->sender);
    pair->plugin->closeRecv(pair->receiver);
    pair->plugin->finalize(pair->context);
}

static const char *describe_receivers_last_queue_pair(int traffic_class) {
    struct pair pair = connect_to_self(traffic_class);
    const struct ib_connection *receiver = pair.receiver;
    struct ibv_qp_attr state;
    __typeof__(ibv_query_qp) *query = (__typeof__(query))dlsym(pair.library, "ibv_query_qp");
    int count = receiver->own.queue_pairs;
    assert_int_equal(query(receiver->queue_pairs[count - 1], &state, IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT,
                           &(struct ibv_qp_init_attr){0}),
                     0);
    const char *text = format_text("%d pairs, timeout %d, %d retries, GID %d, TC %d, SL %d, inline %u", count,
                                   state.timeout, state.retry_cnt, state.ah_attr.grh.sgid_index,
                                   state.ah_attr.grh.traffic_class, receiver->own.service_level, receiver->max_inline);
    disconnect(&pair);
    return text;
}

static void look_at_queue_pairs(void *argument) {
    assert_string_equal(describe_receivers_last_queue_pair(40),
                        "1 pairs, timeout 20, 7 retries, GID 1, TC 40, SL 0, inline 220");
    static const char *const settings[] = {"NCCL_IB_QPS_PER_CONNECTION=4", "NCCL_IB_TIMEOUT=14", "NCCL_IB_RETRY_CNT=5",
                                           "NCCL_IB_GID_INDEX=0",          "NCCL_IB_TC=0x6a",    "NCCL_IB_SL=3"};
    for (size_t i = 0; i < TUTTI_LENGTH(settings); i++)
        putenv((char *)settings[i]);
    assert_string_equal(describe_receivers_last_queue_pair(40),
                        "4 pairs, timeout 14, 5 retries, GID 0, TC 106, SL 3, inline 220");
}

static void settings_reach_the_queue_pairs(void **state) {
    run_child(look_at_queue_pairs, NULL);
}

/* With a peer-memory driver, GPU memory is registered by the same call as host memory, which stands in for it here. */
static void flush_memory(void *argument) {
    struct pair pair = connect_to_self(-1);
    static char buffer[PACKET_BYTES];
    ncclNetProperties_v12_t properties;
    for (int type = NCCL_PTR_HOST; type <= NCCL_PTR_CUDA; type++) {
        void *mhandle, *request;
        assert_int_equal(pair.plugin->regMr(pair.receiver, buffer, sizeof buffer, type, &mhandle), 0);
        assert_int_equal(pair.plugin->iflush(pair.receiver, 1, (void *[]){buffer}, (int[]){1}, &mhandle, &request), 0);
        assert_int_equal(request != NULL, type == NCCL_PTR_CUDA);
        for (int done = !request; !done;)
            assert_int_equal(pair.plugin->test(request, &done, NULL), 0);
        assert_int_equal(((struct ib_connection *)pair.receiver)->mailbox->flushed, type == NCCL_PTR_CUDA);
        assert_int_equal(pair.plugin->deregMr(pair.receiver, mhandle), 0);
        *buffer = 1;
    }
    assert_int_equal(pair.plugin->getProperties(0, &properties), 0);
    assert_int_equal(properties.ptrSupport, NCCL_PTR_HOST);
    assert_int_equal(pair.plugin->regMrDmaBuf(pair.receiver, buffer, sizeof buffer, NCCL_PTR_CUDA, 0, STDERR_FILENO,
                                              &(void *){NULL}),
                     ncclSystemError);
    disconnect(&pair);
}

static void a_flush_reads_gpu_memory_back_and_leaves_host_memory_alone(void **state) {
    run_child(flush_memory, NULL);
}

/* Soft-RoCE has no PCI bus on which relaxed ordering would show, so this looks at what was asked of verbs. */
static void assert_rights(const struct pair *pair, void *connection, int type, int wanted) {
    static char buffer[PACKET_BYTES];
    void *mhandle;
    assert_int_equal(pair->plugin->regMr(connection, buffer, sizeof buffer, type, &mhandle), 0);
    assert_int_equal(((struct ib_region *)mhandle)->access, IBV_ACCESS_LOCAL_WRITE | wanted);
    assert_int_equal(pair->plugin->deregMr(connection, mhandle), 0);
}

static void register_each_kind(void *argument) {
    enum { RELAXED = IBV_ACCESS_RELAXED_ORDERING, FLUSHABLE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ };
    setenv("NCCL_IB_PCI_RELAXED_ORDERING", "1", 1);
    struct pair pair = connect_to_self(-1);
    assert_rights(&pair, pair.receiver, NCCL_PTR_CUDA, FLUSHABLE);
    assert_rights(&pair, pair.receiver, NCCL_PTR_HOST, IBV_ACCESS_REMOTE_WRITE | RELAXED);
    assert_rights(&pair, pair.sender, NCCL_PTR_CUDA, RELAXED);
    assert_rights(&pair, pair.sender, NCCL_PTR_HOST, RELAXED);
    disconnect(&pair);
    setenv("RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", "0", 1);
    pair = connect_to_self(-1);
    assert_rights(&pair, pair.receiver, NCCL_PTR_CUDA, FLUSHABLE | RELAXED);
    disconnect(&pair);
}

static void gpu_receives_are_strictly_ordered_and_peers_cannot_write_to_what_is_sent(void **state) {
    run_child(register_each_kind, NULL);
}

static struct pair begin_pair_while_cut_off(void) {
    assert_succeeded(run_shell("ip link set port1 nomaster && ip neighbour flush all"));
    struct pair pair = begin_pair(-1);
    for (retries = 0; !retries;) {
        advance_pair(&pair);
        assert_null(pair.receiver);
    }
    return pair;
}

static void connect_through_a_flap(void *argument) {
    struct pair pair = begin_pair_while_cut_off();
    assert_succeeded(run_shell("ip link set port1 master switch"));
    pair = finish_pair(pair);
    disconnect(&pair);
}

/* Ending the first context ends the sender's attempt. The second keeps the devices. */
static void lose_the_peer_in_a_flap(void *argument) {
    struct pair pair = begin_pair_while_cut_off();
    void *second;
    ncclResult_t result;
    assert_int_equal(pair.plugin->init(&second, 0, NULL, NULL, NULL), 0);
    pair.plugin->finalize(pair.context);
    while (!(result = pair.plugin->accept(pair.listener, &pair.receiver, NULL)))
        assert_null(pair.receiver);
    assert_int_equal(result, ncclRemoteError);
    pair.plugin->closeListen(pair.listener);
    pair.plugin->finalize(second);
}

static void a_port_that_cannot_be_reached_is_tried_again_until_its_rank_has_gone(void **state) {
    run_child(lose_the_peer_in_a_flap, NULL);
    run_child(connect_through_a_flap, NULL);
}

/* Returns the first error of either end. */
static ncclResult_t pass_empty_message(const struct pair *pair) {
    void *receive, *send = NULL;
    int received = 0, sent = 0;
    ncclResult_t result = pair->plugin->irecv(pair->receiver, 1, (void *[]){NULL}, (size_t[]){0}, (int[]){0},
                                              (void *[]){NULL}, NULL, &receive);
    while (!result && !(sent && received)) {
        if (!sent)
            result = send ? pair->plugin->test(send, &sent, NULL)
                          : pair->plugin->isend(pair->sender, NULL, 0, 0, NULL, NULL, &send);
        if (!result && !received)
            result = pair->plugin->test(receive, &received, NULL);
    }
    return result;
}

static void take_a_port_down(void *argument) {
    setenv("NCCL_IB_RETRY_CNT", "1", 1);
    setenv("NCCL_IB_TIMEOUT", "15", 1);
    struct pair across = connect_to_self(-1), within = begin_pair(-1);
    within.sending_device = 0;
    within = finish_pair(within);
    assert_ptr_equal(((struct ib_connection *)across.receiver)->inbox->cq,
                     ((struct ib_connection *)within.receiver)->inbox->cq);
    assert_int_equal(pass_empty_message(&across), ncclSuccess);
    assert_succeeded(run_shell("ip link set rail1 down"));
    while (!ports_gone_down)
        usleep(1000);
    assert_int_equal(across.plugin->listen(across.context, 1, across.handle, &across.listener), ncclSystemError);
    assert_int_equal(pass_empty_message(&across), ncclRemoteError);
    assert_int_equal(pass_empty_message(&within), ncclSuccess);
    disconnect(&across);
    assert_succeeded(run_shell("ip link set rail1 up && cd /sys/class/infiniband/rxe1/ports/1 && "
                               "until grep -q ACTIVE state && grep -qs ffff:0a4d gids/[0-3]; do sleep 0.01; done"));
    across = connect_to_self(-1);
    assert_int_equal(pass_empty_message(&across), ncclSuccess);
    assert_int_equal(ports_gone_down, 1);
    disconnect(&across);
    disconnect(&within);
}

static void a_port_that_goes_down_is_logged_spares_other_connections_and_comes_back(void **state) {
    run_child(take_a_port_down, NULL);
}

/* The files in which the runner looks for them vanish with the guest. */
static bool shows_sanitizer_reports(void) {
    return getenv("TEST_REPORTS") && system("cat \"$TEST_REPORTS\".* >&2 2>/dev/null") == 0;
}

int main(int argc, char **argv) {
    const struct CMUnitTest with_threads[] = {TEST(ranks_that_are_threads_share_the_devices),
                                              TEST(a_completion_error_names_device_port_peer_and_status)};
    /* The thread sanitizer would take minutes for these, and have few threads to look at. */
    const struct CMUnitTest with_few_threads[] = {
        TEST(the_plugin_conforms_across_the_wire),
        TEST(data_crosses_the_wire),
        TEST(ranks_with_unequal_devices_work),
        TEST(registered_buffers_are_pinned_until_they_are_deregistered),
        TEST(suspending_unpins_the_pools),
        TEST(a_failed_registration_names_the_bytes_and_the_limit),
        TEST(wrong_choices_of_port_and_gid_are_explained),
        TEST(settings_reach_the_queue_pairs),
        TEST(a_flush_reads_gpu_memory_back_and_leaves_host_memory_alone),
        TEST(gpu_receives_are_strictly_ordered_and_peers_cannot_write_to_what_is_sent),
        TEST(a_port_that_cannot_be_reached_is_tried_again_until_its_rank_has_gone),
        TEST(a_port_that_goes_down_is_logged_spares_other_connections_and_comes_back),
    };
    enter_rdma_guest(argc, argv);
    int failures = RUN_TESTS(with_threads, argc, argv);
    failures += THREAD_SANITIZED ? 0 : RUN_TESTS(with_few_threads, argc, argv);
    return failures + shows_sanitizer_reports();
}
