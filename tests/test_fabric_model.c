/* The model fabric itself, through the ABI: the tests that it judges rely on its counters and its cuts. */
#include "tests/support/fabric.h"
#include "tests/support/forked.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { SIZE = 4096 };

static const ncclNet_v12_t *plugin;
static char sent[SIZE], received[SIZE];

struct way {
    void *sender, *receiver, *source, *target;
};

static void ignore(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format, ...) {
}

static void start_plugin(void) {
    create_fabric();
    use_model_network(2, 0);
    plugin = dlsym(dlopen(getenv("NCCL_NET_PLUGIN"), RTLD_NOW), "ncclNetPlugin_v12");
    assert_ok(plugin->init(&(void *){NULL}, 1, NULL, ignore, NULL));
}

static ncclResult_t open_way(int from, int to, struct way *way) {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener;
    assert_ok(plugin->listen(NULL, to, handle, &listener));
    return plugin->connect(NULL, from, handle, &way->sender, NULL)
               ?: plugin->accept(listener, &way->receiver, NULL)
               ?: plugin->regMr(way->sender, sent, SIZE, NCCL_PTR_HOST, &way->source)
               ?: plugin->regMr(way->receiver, received, SIZE, NCCL_PTR_HOST, &way->target);
}

/* Gives the sender's result. */
static ncclResult_t pass_message(struct way *way, bool arrives) {
    void *send = NULL, *receive = NULL;
    ncclResult_t result = ncclSuccess;
    int done = 0;
    memset(sent, *sent + 1, SIZE);
    assert_ok(
        plugin->irecv(way->receiver, 1, &(void *){received}, &(size_t){SIZE}, NULL, &way->target, NULL, &receive));
    while (!result && !done)
        result = send ? plugin->test(send, &done, NULL)
                      : plugin->isend(way->sender, sent, SIZE, 0, way->source, NULL, &send);
    assert_ok(plugin->test(receive, &done, NULL));
    assert_int_equal(done, arrives);
    assert_int_equal(memcmp(sent, received, SIZE) == 0, arrives);
    return result;
}

static void count(void *argument) {
    struct way along = {0}, across = {0};
    void *request = NULL;
    overlook_leaks();
    start_plugin();
    assert_ok(open_way(0, 0, &along) ?: open_way(0, 1, &across));
    assert_ok(plugin->isend(along.sender, sent, SIZE, 0, along.source, NULL, &request));
    assert_null(request);
    assert_ok(pass_message(&along, true) ?: pass_message(&along, true) ?: pass_message(&across, true));
    assert_int_equal(fabric_device(0, 0)->bytes, 3 * SIZE);
    assert_int_equal(fabric_device(0, 0)->crossed_bytes, SIZE);
    assert_int_equal(fabric_device(0, 0)->connections, 3);
    assert_int_equal(fabric_device(0, 0)->most_posted, 1);
    assert_int_equal(fabric_process()->most_registered, 2 * SIZE);
    along.source = across.source;
    assert_int_equal(pass_message(&along, false), ncclInternalError);
}

static void a_send_needs_an_advert_and_a_registration_and_a_range_counts_once(void **state) {
    run_child(count, NULL);
}

static void cut_and_restore(void *spares_message) {
    struct way busy, idle, late;
    overlook_leaks();
    start_plugin();
    struct model_device *device = fabric_device(0, 0);
    assert_ok(open_way(0, 0, &busy) ?: open_way(0, 0, &idle));
    device->cut_spares_message = spares_message != NULL;
    device->cut_after = SIZE + 1;
    assert_ok(pass_message(&busy, true));
    assert_int_equal(pass_message(&busy, spares_message), ncclRemoteError);
    assert_int_equal(open_way(1, 0, &late), ncclSystemError);
    model_restore(device);
    assert_int_equal(pass_message(&busy, false), ncclRemoteError);
    assert_ok(pass_message(&idle, true) ?: open_way(1, 0, &late) ?: pass_message(&late, true));
    model_cut(device);
    assert_int_equal(pass_message(&late, false), ncclRemoteError);
}

static void a_cut_loses_a_message_or_its_acknowledgement_and_breaks_only_busy_connections(void **state) {
    run_child(cut_and_restore, NULL);
    run_child(cut_and_restore, "spares");
}

static void cross_rails(void *argument) {
    struct way way;
    setenv("NCCL_CROSS_NIC", "0", 1);
    start_plugin();
    assert_int_equal(open_way(0, 1, &way), ncclSystemError);
    assert_int_equal(fabric_device(0, 0)->refusals, 1);
}

static void rails_that_do_not_meet_refuse_a_connection(void **state) {
    run_child(cross_rails, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_send_needs_an_advert_and_a_registration_and_a_range_counts_once),
        TEST(a_cut_loses_a_message_or_its_acknowledgement_and_breaks_only_busy_connections),
        TEST(rails_that_do_not_meet_refuse_a_connection),
    };
    return RUN_TESTS(tests, argc, argv);
}
