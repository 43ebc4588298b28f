#include "tests/support/socket_link.h"

#include "plugins/common/handshake.h"
#include "tests/support/harness.h"
#include "tests/support/isolation.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const ncclNet_v12_t *socket_plugin;
_Thread_local char socket_plugin_log[4096];

static void record(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    size_t used = strlen(socket_plugin_log);
    snprintf(socket_plugin_log + used, sizeof socket_plugin_log - used, "%s\n", text);
}

ncclResult_t init_socket_plugin_for(uint64_t comm_id, void **context) {
    if (!socket_plugin) {
        void *library = dlopen(built_path(SOCKET_PLUGIN_FILE), RTLD_NOW | RTLD_LOCAL);
        socket_plugin = library ? dlsym(library, "ncclNetPlugin_v12") : NULL;
    }
    if (!socket_plugin) {
        fail_msg("%s", dlerror());
        abort();
    }
    *socket_plugin_log = '\0';
    return socket_plugin->init(context, comm_id, &(ncclNetCommConfig_v12_t){NCCL_NET_TRAFFIC_CLASS_UNDEF}, record,
                               NULL);
}

ncclResult_t init_socket_plugin(void **context) {
    return init_socket_plugin_for(1, context);
}

static void expect_success(ncclResult_t result) {
    if (result)
        fail_msg("the plugin gave error %d:\n%s", result, socket_plugin_log);
}

void socket_link_listen(struct socket_link *link) {
    expect_success(socket_plugin->listen(link->context, 0, link->handle, &link->listener));
}

void socket_link_connect(struct socket_link *link) {
    ncclNetDeviceHandle_v12_t *device = NULL;
    while (!link->sender)
        expect_success(socket_plugin->connect(link->context, 0, link->handle, &link->sender, &device));
}

void socket_link_accept(struct socket_link *link) {
    ncclNetDeviceHandle_v12_t *device = NULL;
    while (!link->receiver)
        expect_success(socket_plugin->accept(link->listener, &link->receiver, &device));
}

struct socket_link socket_link_open(void) {
    struct socket_link link = {0};
    expect_success(init_socket_plugin(&link.context));
    socket_link_listen(&link);
    socket_link_connect(&link);
    socket_link_accept(&link);
    return link;
}

void socket_link_close(struct socket_link *link) {
    if (link->sender)
        expect_success(socket_plugin->closeSend(link->sender));
    if (link->receiver)
        expect_success(socket_plugin->closeRecv(link->receiver));
    if (link->listener)
        expect_success(socket_plugin->closeListen(link->listener));
    expect_success(socket_plugin->finalize(link->context));
    *link = (struct socket_link){0};
}

void *socket_link_send(struct socket_link *link, const void *data, size_t size) {
    void *request = NULL;
    expect_success(socket_plugin->isend(link->sender, (void *)data, size, 0, NULL, NULL, &request));
    return request;
}

void *socket_link_receive(struct socket_link *link, void *data, size_t size) {
    void *request = NULL, *memory = NULL, *profile = NULL;
    expect_success(socket_plugin->irecv(link->receiver, 1, &data, &size, &(int){0}, &memory, &profile, &request));
    return request;
}

ncclResult_t wait_for_request(void *request, int *size) {
    assert_non_null(request);
    for (int done = 0;; sched_yield()) {
        ncclResult_t result = socket_plugin->test(request, &done, size);
        if (result || done)
            return result;
    }
}

void enter_host_with_two_devices(void) {
    assert_true(isolate_network());
    configure_network("ip address add 192.0.2.1/32 dev lo label lo:second");
}

void drop_on_loopback(const char *condition) {
    configure_network(
        format_text("nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; };"
                    "add rule inet cut in %s drop'",
                    condition));
}

bool is_done_within(void *request, int polls) {
    int done = 0;
    for (int i = 0; i < polls && !done; i++, sched_yield())
        assert_int_equal(socket_plugin->test(request, &done, NULL), ncclSuccess);
    return done;
}

int socket_link_port(const struct socket_link *link) {
    struct tutti_address address;
    assert_true(tutti_handle_address(link->handle, "TuttiS", &address));
    return address.port;
}
