/* The OFI plugin's connections and endpoints, on the real libfabric. */
#include "plugins/net-ofi/connection.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/ofi.h"

#include <dlfcn.h>
#include <rdma/fi_endpoint.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Neither a GPU nor a Slingshot card can be had. So these change a real provider's tables, to take host memory for a
 * GPU's, and to bind registrations as cxi does: its endpoint does not close while one is left. */
static struct {
    struct fi_ops_mr domain_mr, real_domain_mr;
    struct fi_ops mr, real_mr, ep, real_ep;
    int bound, endpoints_closed;
    bool never_closes;
} shim;

static int bind_region(struct fid *mr, struct fid *ep, uint64_t flags) {
    shim.bound++;
    return 0;
}

static int enable_region(struct fid *mr, int command, void *argument) {
    return 0;
}

static int close_region(struct fid *mr) {
    shim.bound--;
    return shim.real_mr.close(mr);
}

static int register_as_host(struct fid *domain, const struct fi_mr_attr *wanted, uint64_t flags, struct fid_mr **mr) {
    struct fi_mr_attr host = *wanted;
    host.iface = FI_HMEM_SYSTEM;
    assert_int_equal(shim.real_domain_mr.regattr(domain, &host, flags, mr), 0);
    shim.mr = shim.real_mr = *(*mr)->fid.ops;
    shim.mr.bind = bind_region;
    shim.mr.control = enable_region;
    shim.mr.close = close_region;
    (*mr)->fid.ops = &shim.mr;
    return 0;
}

static int close_endpoint(struct fid *ep) {
    if (shim.bound > 0 || shim.never_closes)
        return -FI_EBUSY;
    shim.endpoints_closed++;
    return shim.real_ep.close(ep);
}

struct pair {
    const ncclNet_v12_t *plugin;
    void *context;
    struct ofi_connection *sender, *receiver;
};

static struct pair start_plugin(ncclDebugLogger_t logger) {
    struct pair pair = {.plugin =
                            dlsym(dlopen(built_path("lib/tutti/librccl-net-ofi.so"), RTLD_NOW), "ncclNetPlugin_v12")};
    assert_int_equal(pair.plugin->init(&pair.context, 0, NULL, logger, NULL), 0);
    return pair;
}

/* Gives the pair a new connection on device 0, whose sender belongs to the context `from`. */
static ncclResult_t try_to_connect(struct pair *pair, void *from) {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *sender = NULL, *receiver = NULL;
    ncclResult_t result = ncclSuccess;
    assert_int_equal(pair->plugin->listen(pair->context, 0, handle, &listener), 0);
    while (!result && (!sender || !receiver)) {
        result = sender ? ncclSuccess : pair->plugin->connect(from, 0, handle, &sender, NULL);
        if (!result && !receiver)
            result = pair->plugin->accept(listener, &receiver, NULL);
    }
    pair->plugin->closeListen(listener);
    pair->sender = sender;
    pair->receiver = receiver;
    return result;
}

static struct pair connect_again(struct pair pair) {
    assert_int_equal(try_to_connect(&pair, pair.context), 0);
    return pair;
}

static struct pair connect_to_self(void) {
    assert_non_null(dlopen(scratch_path("runtime.so"), RTLD_NOW));
    struct pair pair = connect_again(start_plugin(NULL));
    struct fid_domain *domain = pair.sender->endpoint->domain;
    shim.domain_mr = shim.real_domain_mr = *domain->mr;
    shim.domain_mr.regattr = register_as_host;
    domain->mr = &shim.domain_mr;
    return pair;
}

static void disconnect(const struct pair *pair) {
    pair->plugin->closeSend(pair->sender);
    pair->plugin->closeRecv(pair->receiver);
    pair->plugin->finalize(pair->context);
}

/* Gives what the flush read, or 0 if there was none. */
static char flush_memory(int type) {
    static char buffer[] = "abc";
    struct pair pair = connect_to_self();
    void *mhandle, *request;
    assert_int_equal(pair.plugin->regMr(pair.receiver, buffer, sizeof buffer, type, &mhandle), 0);
    assert_int_equal(pair.plugin->iflush(pair.receiver, 1, (void *[]){buffer + 1}, (int[]){2}, &mhandle, &request), 0);
    for (int done = !request; !done;)
        assert_int_equal(pair.plugin->test(request, &done, NULL), 0);
    char read = pair.receiver->flushed;
    assert_int_equal(pair.plugin->deregMr(pair.receiver, mhandle), 0);
    disconnect(&pair);
    return read;
}

static void flush_each_kind(void *argument) {
    assert_int_equal(flush_memory(NCCL_PTR_CUDA), 'b');
    assert_int_equal(flush_memory(NCCL_PTR_HOST), 0);
    setenv("NCCL_GDR_FLUSH_DISABLE", "1", 1);
    assert_int_equal(flush_memory(NCCL_PTR_CUDA), 0);
}

static void a_flush_reads_gpu_memory_back_unless_it_is_switched_off(void **state) {
    make_runtime();
    use_provider("shm");
    run_child(flush_each_kind, NULL);
}

static void close_with_a_send_pending(void *never_closes) {
    static char buffer[1 << 20];
    struct pair pair = connect_to_self();
    struct ofi_endpoint *endpoint = pair.sender->endpoint;
    void *mhandle, *request = NULL;
    pthread_mutex_lock(&endpoint->lock);
    endpoint->device->info->domain_attr->mr_mode |= FI_MR_ENDPOINT | FI_MR_LOCAL;
    shim.never_closes = never_closes != NULL;
    shim.ep = shim.real_ep = *endpoint->ep->fid.ops;
    shim.ep.close = close_endpoint;
    endpoint->ep->fid.ops = &shim.ep;
    pthread_mutex_unlock(&endpoint->lock);
    overlook_leaks(); /* the provider's, of the send */
    assert_int_equal(pair.plugin->regMr(pair.sender, buffer, sizeof buffer, NCCL_PTR_HOST, &mhandle), 0);
    while (!request)
        assert_int_equal(pair.plugin->isend(pair.sender, buffer, sizeof buffer, 0, mhandle, NULL, &request), 0);
    assert_int_equal(pair.plugin->deregMr(pair.sender, mhandle), 0);
    assert_int_equal(shim.bound, 1);
    assert_int_equal(pair.plugin->closeSend(pair.sender), never_closes ? ncclSystemError : ncclSuccess);
    assert_int_equal(shim.endpoints_closed, !never_closes);
    assert_int_equal(shim.bound, 0);
    pair.sender = NULL;
    disconnect(&pair);
}

static void a_pending_send_ends_although_its_memory_is_bound_to_the_endpoint(void **state) {
    make_runtime();
    use_provider("tcp;ofi_rxm");
    run_child(close_with_a_send_pending, NULL);
    run_child(close_with_a_send_pending, "never closes");
}

static void open_two_endpoints_in_turn(void *argument) {
    uint64_t ids[2];
    for (int i = 0; i < 2; i++) {
        struct pair pair = connect_to_self();
        ids[i] = pair.receiver->own.id;
        assert_true(ids[i] < (uint64_t)1 << 38);
        disconnect(&pair);
    }
    assert_int_not_equal(ids[0], ids[1]);
}

static void a_new_endpoint_does_not_take_an_old_ones_tags(void **state) {
    make_runtime();
    use_provider("shm");
    run_child(open_two_endpoints_in_turn, NULL);
}

/* A null handle would have the library pass the program's buffers, unregistered. */
static void register_under_two_names(void *argument) {
    struct pair pair = connect_to_self();
    char **name = &pair.sender->endpoint->device->info->fabric_attr->prov_name, *real_name = *name, buffer[8] = "";
    void *mhandle;
    assert_int_equal(pair.plugin->regMr(pair.sender, buffer, sizeof buffer, NCCL_PTR_HOST, &mhandle), 0);
    assert_null(mhandle);
    *name = "cxi";
    assert_int_equal(pair.plugin->regMr(pair.sender, buffer, sizeof buffer, NCCL_PTR_HOST, &mhandle), 0);
    *name = real_name;
    assert_non_null(mhandle);
    assert_int_equal(pair.plugin->deregMr(pair.sender, mhandle), 0);
    disconnect(&pair);
}

static void host_memory_is_registered_unless_the_provider_only_copies_it(void **state) {
    make_runtime();
    use_provider("shm");
    run_child(register_under_two_names, NULL);
}

/* Gives the request, or null for "not yet". The providers here need no registration. */
static void *try_receive(const struct pair *pair, void *data, size_t size) {
    void *request;
    assert_int_equal(pair->plugin->irecv(pair->receiver, 1, &data, &size, &(int){0}, &(void *){NULL}, NULL, &request),
                     0);
    return request;
}

static void *post_send(const struct pair *pair, const void *data, size_t size) {
    void *request = NULL;
    while (!request)
        assert_int_equal(pair->plugin->isend(pair->sender, (void *)data, size, 0, NULL, NULL, &request), 0);
    return request;
}

static void await(const struct pair *pair, void *request) {
    assert_non_null(request);
    for (int done = 0; !done;)
        assert_int_equal(pair->plugin->test(request, &done, NULL), 0);
}

static void post_idle_receives(void *argument) {
    enum { CONNECTIONS = 2 * 1023, IDLE = 8 };
    static struct pair pairs[CONNECTIONS];
    char slot[8];
    struct pair first = start_plugin(NULL);
    for (int i = 0; i < CONNECTIONS; i++)
        pairs[i] = connect_again(first);
    for (int i = 0; i < CONNECTIONS * IDLE; i++)
        assert_non_null(try_receive(&pairs[i / IDLE], slot, sizeof slot));
    first = connect_again(first);
    static char piece[1 << 17];
    for (int i = 0; i < IDLE; i++)
        assert_non_null(try_receive(&first, piece, sizeof piece));
    for (int i = 0; i < CONNECTIONS; i++) {
        first.plugin->closeRecv(pairs[i].receiver);
        first.plugin->closeSend(pairs[i].sender);
    }
    disconnect(&first);
}

static void the_receive_queue_holds_the_idle_receives_of_1024_ranks(void **state) {
    use_provider("tcp;ofi_rxm");
    run_child(post_idle_receives, NULL);
}

static void print_warning(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format,
                          ...) {
    va_list arguments;
    va_start(arguments, format);
    if (level == NCCL_LOG_WARN)
        vfprintf(stderr, format, arguments);
    va_end(arguments);
}

/* Of the 64 entries, four connections take 8 each, and the others one. A connection is made with 2 to spare. */
static void fill_the_receive_queue(void *argument) {
    struct pair pair = start_plugin(print_warning);
    char slot[8];
    int connections = 0;
    ncclResult_t result;
    overlook_leaks(); /* of the connections */
    for (; !(result = try_to_connect(&pair, pair.context)) && connections < 64; connections++) {
        void *oldest = try_receive(&pair, slot, sizeof slot);
        await(&pair, post_send(&pair, "message", sizeof slot));
        await(&pair, oldest);
        for (int i = 0; i < 8; i++)
            assert_int_equal(try_receive(&pair, slot, sizeof slot) != NULL, !i || connections < 4);
    }
    if (!result) /* as in libfabric 2 */
        fputs("the queue grows", stderr);
    assert_true(!result || (result == ncclInvalidUsage && connections >= 4 + 30));
}

static void a_short_receive_queue_is_rationed_and_a_full_one_is_an_error(void **state) {
    use_provider("tcp;ofi_rxm");
    setenv("FI_OFI_RXM_RX_SIZE", "64", 1);
    const char *log = run_child(fill_the_receive_queue, NULL);
    if (strcmp(log, "the queue grows") != 0)
        assert_contains(log, "receive queue of 64 entries. Raise FI_OFI_RXM_RX_SIZE");
}

/* On a host with two devices, a TCP provider gets the plugin's own buffers. It can also be given the caller's, as a
 * card's provider is. */
static struct pair start_with_two_devices(bool as_card) {
    assert_true(isolate_network());
    configure_network("ip link add eth0 type veth peer name eth1 && ip address add 192.0.2.1/24 dev eth0 &&"
                      "ip address add 198.51.100.1/24 dev eth1 && ip link set eth0 up && ip link set eth1 up &&"
                      "while ip link show | grep -q 'NO-CARRIER\\|state DOWN'; do sleep .01; done");
    setenv("NCCL_SOCKET_IFNAME", "eth", 1);
    struct pair pair = connect_again(start_plugin(print_warning));
    struct ofi_device *device = (struct ofi_device *)pair.sender->endpoint->device;
    assert_true(device->bounces);
    device->bounces = !as_card;
    pair.plugin->closeSend(pair.sender);
    pair.plugin->closeRecv(pair.receiver);
    return connect_again(pair);
}

static void assert_message_waits(const struct pair *pair) {
    char slot[8] = "";
    await(pair, try_receive(pair, slot, sizeof slot));
    assert_string_equal(slot, "message");
}

static void await_end_of_closing(struct ofi_endpoint *endpoint) {
    for (bool is_closing = true; is_closing; sched_yield()) {
        pthread_mutex_lock(&endpoint->lock);
        assert_non_null(endpoint->ep);
        is_closing = endpoint->lingering || endpoint->discards;
        pthread_mutex_unlock(&endpoint->lock);
    }
}

enum { LARGE = 1 << 20 };

static char *map_buffer(void) {
    return mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void close_as_in_a_failover(void *as_card) {
    struct pair lasting = start_with_two_devices(as_card), old = connect_again(lasting);
    char *buffer = map_buffer();
    await(&lasting, post_send(&lasting, "message", 8));
    for (int i = 0; i < 8; i++)
        post_send(&old, buffer, LARGE >> 2 * (i % 4));
    assert_int_equal(old.plugin->closeRecv(old.receiver), 0);
    assert_int_equal(old.plugin->closeSend(old.sender), 0);
    mprotect(buffer, LARGE, PROT_NONE);
    await_end_of_closing(lasting.sender->endpoint);
    await_end_of_closing(lasting.receiver->endpoint);
    assert_message_waits(&lasting);
    await(&lasting, post_send(&lasting, "message", 8));
    assert_message_waits(&lasting);
    disconnect(&lasting);
}

static void sends_to_a_closed_receiver_end_without_harm_to_other_connections(void **state) {
    if (!isolation_available())
        skip();
    use_provider("tcp;ofi_rxm");
    assert_string_equal(run_child(close_as_in_a_failover, NULL), "");
    assert_string_equal(run_child(close_as_in_a_failover, "as a card"), "");
}

/* The open receiver takes nothing, so the large send is as stuck as on a dead link. */
static void close_a_stuck_sender(void *as_card) {
    struct pair lasting = start_with_two_devices(as_card), stuck = connect_again(lasting);
    char *buffer = map_buffer();
    overlook_leaks(); /* the provider's, of the send */
    await(&lasting, post_send(&lasting, "message", 8));
    await(&stuck, post_send(&stuck, "message", 8));
    post_send(&stuck, buffer, LARGE);
    assert_int_equal(stuck.plugin->closeSend(stuck.sender), 0);
    mprotect(buffer, LARGE, PROT_NONE);
    assert_message_waits(&lasting);
    assert_message_waits(&stuck);
    if (!as_card) {
        await(&stuck, try_receive(&stuck, map_buffer(), LARGE));
        await(&lasting, post_send(&lasting, "message", 8));
    }
    stuck.plugin->closeRecv(stuck.receiver);
    disconnect(&lasting);
}

static void closing_a_stuck_sender_loses_no_completed_message(void **state) {
    if (!isolation_available())
        skip();
    use_provider("tcp;ofi_rxm");
    run_child(close_a_stuck_sender, NULL);
    run_child(close_a_stuck_sender, "as a card");
}

/* ofi_rxm ends a large receive only after an exchange that follows the send's end, and that a cut link would stop. */
static void finish_sends_of_each_size(void *as_card) {
    enum { IN_ONE_PIECE = 16384 }; /* such a send must not wait for its receive to be posted */
    struct pair pair = start_with_two_devices(as_card), far = start_plugin(NULL);
    char *from = map_buffer(), *to = map_buffer();
    assert_int_equal(try_to_connect(&far, pair.context), 0);
    await(&far, post_send(&far, from, IN_ONE_PIECE));
    await(&far, try_receive(&far, to, IN_ONE_PIECE));
    for (size_t size = LARGE / 2 + 1; size > IN_ONE_PIECE; size = (size + 1) / 2) {
        struct ofi_request *receive = try_receive(&far, to, size);
        void *send = post_send(&far, from, size);
        bool has_arrived = false;
        for (int done = 0; !done; usleep(1000)) { /* the plugin's thread polls the receiver meanwhile */
            pthread_mutex_lock(&far.receiver->endpoint->lock);
            assert_int_equal(far.plugin->test(send, &done, NULL), 0);
            has_arrived = receive->state == OFI_ENDED;
            pthread_mutex_unlock(&far.receiver->endpoint->lock);
        }
        assert_true(has_arrived);
        await(&far, receive);
    }
    disconnect(&far);
    disconnect(&pair);
}

static void a_send_ends_only_once_its_receive_needs_the_link_no_more(void **state) {
    if (!isolation_available())
        skip();
    use_provider("tcp;ofi_rxm");
    run_child(finish_sends_of_each_size, NULL);
    run_child(finish_sends_of_each_size, "as a card");
}

/* The receiver answers the hello of an attempt that has been dropped. */
static void resume_a_dropped_attempt(void *argument) {
    struct pair pair = connect_again(start_plugin(NULL));
    struct ofi_endpoint *endpoint = pair.sender->endpoint;
    struct ofi_connection *attempt;
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *sender = NULL, *receiver = NULL;
    assert_int_equal(pair.plugin->listen(pair.context, 0, handle, &listener), 0);
    assert_int_equal(pair.plugin->connect(pair.context, 0, handle, &sender, NULL), 0);
    const int references = endpoint->references;
    attempt = *(struct ofi_connection **)pair.context; /* the context begins with its attempts */
    attempt->greeted_ms -= 60 * 1000;
    struct pair other = connect_again(pair);
    pair.plugin->closeSend(other.sender);
    pair.plugin->closeRecv(other.receiver);
    assert_int_equal(endpoint->references, references - 1);
    await_end_of_closing(endpoint);
    assert_int_equal(endpoint->receives, 0);
    while (!receiver)
        assert_int_equal(pair.plugin->accept(listener, &receiver, NULL), 0);
    while (!sender)
        assert_int_equal(pair.plugin->connect(pair.context, 0, handle, &sender, NULL), 0);
    other.sender = sender;
    other.receiver = receiver;
    await(&other, post_send(&other, "message", 8));
    assert_message_waits(&other);
    pair.plugin->closeListen(listener);
    pair.plugin->closeSend(sender);
    pair.plugin->closeRecv(receiver);
    disconnect(&pair);
}

static void an_abandoned_attempt_is_dropped_and_can_begin_again(void **state) {
    use_provider("tcp;ofi_rxm");
    run_child(resume_a_dropped_attempt, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        OFI_TEST(a_flush_reads_gpu_memory_back_unless_it_is_switched_off),
        OFI_TEST(a_pending_send_ends_although_its_memory_is_bound_to_the_endpoint),
        OFI_TEST(a_new_endpoint_does_not_take_an_old_ones_tags),
        OFI_TEST(host_memory_is_registered_unless_the_provider_only_copies_it),
        OFI_TEST(the_receive_queue_holds_the_idle_receives_of_1024_ranks),
        OFI_TEST(a_short_receive_queue_is_rationed_and_a_full_one_is_an_error),
        OFI_TEST(sends_to_a_closed_receiver_end_without_harm_to_other_connections),
        OFI_TEST(closing_a_stuck_sender_loses_no_completed_message),
        OFI_TEST(a_send_ends_only_once_its_receive_needs_the_link_no_more),
        OFI_TEST(an_abandoned_attempt_is_dropped_and_can_begin_again),
    };
    return RUN_TESTS(tests, argc, argv);
}
