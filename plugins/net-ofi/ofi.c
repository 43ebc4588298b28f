/* The plugin for libfabric: a communicator's context, making connections, and the function table. */
#include "plugins/common/clock.h"
#include "plugins/common/host.h"
#include "plugins/net-ofi/closing.h"
#include "plugins/net-ofi/link.h"

#include <stdlib.h>
#include <string.h>

enum { ABANDONED_MS = 10000 };

struct context {
    struct ofi_connection *attempts; /* of senders, and of listeners that were closed before they accepted */
    pthread_mutex_t lock;
    struct ofi_endpoint *endpoints[2 * OFI_MAX_DEVICES]; /* opened at first use */
};

struct listener {
    struct ofi_connection *connection; /* until accept hands it over */
    struct context *context;
};

static ncclResult_t init(void **opaque, uint64_t comm_id, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t logger,
                         ncclProfilerCallback_t profiler) {
    tutti_plugin_set_logger(logger);
    struct context *context = malloc(sizeof *context);
    if (!context)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a context");
    *context = (struct context){.lock = PTHREAD_MUTEX_INITIALIZER};
    ncclResult_t result = ofi_devices_acquire();
    if (result)
        free(context);
    else
        *opaque = context;
    return result;
}

static ncclResult_t finalize(void *opaque) {
    struct context *context = opaque;
    for (struct ofi_connection *next; context->attempts; context->attempts = next) {
        next = context->attempts->next;
        ofi_connection_close(context->attempts);
    }
    for (int i = 0; i < 2 * OFI_MAX_DEVICES; i++)
        ofi_endpoint_release(context->endpoints[i]);
    free(context);
    ofi_devices_release();
    return ncclSuccess;
}

static ncclResult_t count_devices(int *count) {
    *count = ofi_device_count();
    return ncclSuccess;
}

static ncclResult_t get_properties(int index, ncclNetProperties_v12_t *properties) {
    const struct ofi_device *device = NULL;
    ncclResult_t result = ofi_device_get(index, &device);
    if (!result)
        *properties = device->properties;
    return result;
}

static bool is_broken_off(struct ofi_endpoint *endpoint) {
    pthread_mutex_lock(&endpoint->lock);
    bool broken_off = !endpoint->ep;
    pthread_mutex_unlock(&endpoint->lock);
    return broken_off;
}

/* Under the context's lock. */
static ncclResult_t create_connection(struct context *context, int index, const struct ofi_greeting *handle,
                                      struct ofi_connection **connection) {
    const struct ofi_device *device = NULL;
    ncclResult_t result = ofi_device_get(index, &device);
    if (result)
        return result;
    if (ofi_link_is_down(device->info))
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "the link of %s is down", device->properties.name);
    /* Breaking an endpoint off for a send that is stuck must not lose the messages that have arrived. */
    bool is_apart = handle && device->may_fail_over && !device->bounces;
    struct ofi_endpoint **endpoint = &context->endpoints[2 * index + is_apart];
    if (*endpoint && is_broken_off(*endpoint)) {
        ofi_endpoint_release(*endpoint);
        *endpoint = NULL;
    }
    if (!*endpoint)
        result = ofi_endpoint_open(device, endpoint);
    if (!result)
        ofi_devices_give_warnings();
    return result ? result : ofi_connection_create(*endpoint, handle, connection);
}

/* The ABI cannot cancel an attempt, and a caller that probes a dead link gives many up. One that is wanted after all
 * begins again. */
static void drop_abandoned(struct context *context) {
    const double now = tutti_plugin_now_ms();
    for (struct ofi_connection **link = &context->attempts, *attempt; (attempt = *link);) {
        if (now - attempt->greeted_ms < ABANDONED_MS || (attempt->sends && !ofi_connection_withdraw(attempt))) {
            link = &attempt->next;
            continue;
        }
        *link = attempt->next;
        ofi_connection_close(attempt);
    }
}

static ncclResult_t listen_on(void *opaque, int device, void *handle, void **opened) {
    struct context *context = opaque;
    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a listener");
    listener->context = context;
    pthread_mutex_lock(&context->lock);
    drop_abandoned(context);
    ncclResult_t result = create_connection(context, device, NULL, &listener->connection);
    pthread_mutex_unlock(&context->lock);
    if (result) {
        free(listener);
        return result;
    }
    memcpy(handle, &listener->connection->own, sizeof listener->connection->own);
    *opened = listener;
    return ncclSuccess;
}

static ncclResult_t connect_from(void *opaque, int device, void *handle, void **connection,
                                 ncclNetDeviceHandle_v12_t **device_handle) {
    struct context *context = opaque;
    struct ofi_greeting receiver;
    bool open = false;
    memcpy(&receiver, handle, sizeof receiver);
    pthread_mutex_lock(&context->lock);
    struct ofi_connection **link = &context->attempts;
    while (*link && memcmp(&(*link)->peer, &receiver, sizeof receiver) != 0)
        link = &(*link)->next;
    ncclResult_t result = *link ? ncclSuccess : create_connection(context, device, &receiver, link);
    struct ofi_connection *attempt = *link;
    if (attempt)
        result = ofi_connection_greet(attempt, &open);
    if (attempt && (result || open))
        *link = attempt->next;
    drop_abandoned(context);
    pthread_mutex_unlock(&context->lock);
    if (result)
        ofi_connection_close(attempt);
    *connection = open ? attempt : NULL;
    return result;
}

static ncclResult_t accept_on(void *opaque, void **connection, ncclNetDeviceHandle_v12_t **device_handle) {
    struct listener *listener = opaque;
    bool open = false;
    ncclResult_t result = listener->connection
                              ? ofi_connection_greet(listener->connection, &open)
                              : TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "a listener accepts one connection");
    *connection = open ? listener->connection : NULL;
    if (open)
        listener->connection = NULL;
    return result;
}

/* A hello may yet come, so its receive stays posted for a while. In libfabric 2's tcp provider, a message from a new
 * peer that has no receive holds up all that the peer sends after it. */
static ncclResult_t close_listener(void *opaque) {
    struct listener *listener = opaque;
    struct ofi_connection *unused = listener ? listener->connection : NULL;
    if (unused && ofi_connection_await_hello(unused)) {
        pthread_mutex_lock(&listener->context->lock);
        unused->next = listener->context->attempts;
        listener->context->attempts = unused;
        pthread_mutex_unlock(&listener->context->lock);
    } else {
        ofi_connection_close(unused);
    }
    free(listener);
    return ncclSuccess;
}

const ncclNet_v12_t tutti_net_ofi = {
    .name = "OFI",
    .init = init,
    .devices = count_devices,
    .getProperties = get_properties,
    .listen = listen_on,
    .connect = connect_from,
    .accept = accept_on,
    .regMr = ofi_register,
    .regMrDmaBuf = ofi_register_dma_buf,
    .deregMr = ofi_deregister,
    .isend = ofi_send,
    .irecv = ofi_receive,
    .iflush = ofi_flush,
    .test = ofi_test,
    .closeSend = ofi_connection_close,
    .closeRecv = ofi_connection_close,
    .closeListen = close_listener,
    .finalize = finalize,
};
