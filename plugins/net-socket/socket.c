/* The socket plugin's devices and its function table. */
#include "plugins/net-socket/socket.h"

#include "plugins/common/handshake.h"
#include "plugins/common/host.h"
#include "plugins/net-socket/stream.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#define PROTOCOL "TuttiS5"
enum { UNKNOWN_SPEED_MBPS = 10000, RENO_WITHIN_US = 20 };

struct device {
    int speed;
    char *pci_path;
};

struct context {
    struct tutti_dialer *dialer;
    struct tutti_directory directory;
    uint64_t first_party; /* that of device 0 */
};

struct listener {
    struct tutti_listener *inner;
    struct context *context;
    int device;
};

/* The ABI numbers devices per process, so they are found by the first init and kept until the last finalize. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int users;
static struct tutti_interfaces interfaces;
static struct device devices[TUTTI_MAX_INTERFACES];

static struct device describe(const char *interface) {
    char path[64], line[32] = "";
    snprintf(path, sizeof path, "/sys/class/net/%s/speed", interface);
    FILE *file = fopen(path, "re");
    long speed = file && fgets(line, sizeof line, file) ? strtol(line, NULL, 10) : 0;
    if (file)
        fclose(file);
    snprintf(path, sizeof path, "/sys/class/net/%s/device", interface);
    return (struct device){.speed = speed > 0 ? (int)speed : UNKNOWN_SPEED_MBPS, .pci_path = realpath(path, NULL)};
}

static ncclResult_t find_devices(void) {
    tutti_socket_stream_reno_within_us = RENO_WITHIN_US;
    ncclResult_t result = tutti_plugin_number("TUTTI_SOCKET_RENO_US", 0, INT_MAX, &tutti_socket_stream_reno_within_us);
    if (!result)
        result = tutti_plugin_interfaces(&interfaces);
    if (result)
        return result;
    tutti_socket_stream_confirms_sends = interfaces.count > 1;
    for (int i = 0; i < interfaces.count; i++) {
        const struct tutti_interface *interface = &interfaces.list[i];
        devices[i] = describe(interface->name);
        TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "Socket device %d is %s (%s)", i, interface->name,
                         tutti_address_format(&interface->address).text);
    }
    return ncclSuccess;
}

static void destroy(struct context *context) {
    if (context && context->dialer)
        tutti_dialer_destroy(context->dialer);
    free(context);
}

static ncclResult_t init(void **opaque, uint64_t comm_id, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t logger,
                         ncclProfilerCallback_t profiler) {
    tutti_plugin_set_logger(logger);
    struct context *context = malloc(sizeof *context);
    if (context)
        *context =
            (struct context){.dialer = tutti_dialer_create(PROTOCOL), .directory = {.lock = PTHREAD_MUTEX_INITIALIZER}};
    if (!context || !context->dialer) {
        destroy(context);
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a context");
    }
    /* With no id it serves all communicators. One's unread data must not make a socket drop another's in closing. */
    if (!comm_id || getentropy(&context->first_party, sizeof context->first_party) != 0)
        context->first_party = 0;
    pthread_mutex_lock(&lock);
    ncclResult_t result = users ? ncclSuccess : find_devices();
    users += result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    if (result)
        destroy(context);
    else
        *opaque = context;
    return result;
}

static ncclResult_t finalize(void *context) {
    destroy(context);
    pthread_mutex_lock(&lock);
    if (--users == 0)
        while (interfaces.count)
            free(devices[--interfaces.count].pci_path);
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

static ncclResult_t count_devices(int *count) {
    *count = interfaces.count;
    return ncclSuccess;
}

static ncclResult_t check_device(int device) {
    if (device >= 0 && device < interfaces.count)
        return ncclSuccess;
    return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "there is no device %d among %d", device, interfaces.count);
}

static ncclResult_t get_properties(int device, ncclNetProperties_v12_t *properties) {
    ncclResult_t result = check_device(device);
    if (result)
        return result;
    *properties = (ncclNetProperties_v12_t){
        .name = interfaces.list[device].name,
        .pciPath = devices[device].pci_path,
        .guid = (uint64_t)device,
        .ptrSupport = NCCL_PTR_HOST,
        .speed = devices[device].speed,
        .maxComms = 65536,
        .maxRecvs = 1,
        .netDeviceType = NCCL_NET_DEVICE_HOST,
        .vProps = {.ndevs = 1, .devs = {device}},
        .maxP2pBytes = TUTTI_STREAM_MAX_MESSAGE,
        .maxCollBytes = TUTTI_STREAM_MAX_MESSAGE,
        .maxMultiRequestSize = 1,
        .railId = NCCL_NET_ID_UNDEF,
        .planeId = NCCL_NET_ID_UNDEF,
    };
    return ncclSuccess;
}

static uint64_t party_of(const struct context *context, int device) {
    return context->first_party ? context->first_party + (uint64_t)device : 0;
}

/* In a handle, the listener's party follows what the handshake needs. */
static ncclResult_t listen_on(void *context, int device, void *handle, void **opened) {
    *opened = NULL;
    ncclResult_t result = check_device(device);
    if (result)
        return result;
    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a listener");
    *listener = (struct listener){.context = context, .device = device};
    result = tutti_listener_open(PROTOCOL, &interfaces.list[device], handle, &listener->inner);
    if (result) {
        free(listener);
        return result;
    }
    memcpy((char *)handle + TUTTI_HANDSHAKE_HANDLE_BYTES, &(uint64_t){party_of(context, device)}, sizeof(uint64_t));
    *opened = listener;
    return ncclSuccess;
}

static ncclResult_t connect_from(void *opaque, int device, void *handle, void **stream,
                                 ncclNetDeviceHandle_v12_t **device_handle) {
    struct context *context = opaque;
    struct tutti_line line;
    struct tutti_parties parties = {.own = party_of(context, device)};
    memcpy(&parties.peer, (char *)handle + TUTTI_HANDSHAKE_HANDLE_BYTES, sizeof parties.peer);
    ncclResult_t result = check_device(device);
    if (!result)
        result = tutti_dialer_connect(context->dialer, &interfaces.list[device], handle, &line);
    *stream = NULL;
    return result || line.fd < 0 ? result : tutti_socket_stream_open(&line, &context->directory, parties, true, stream);
}

static ncclResult_t accept_on(void *opaque, void **stream, ncclNetDeviceHandle_v12_t **device_handle) {
    struct listener *listener = opaque;
    struct tutti_line line;
    struct tutti_parties parties = {.own = party_of(listener->context, listener->device)};
    ncclResult_t result = tutti_listener_accept(listener->inner, &line);
    *stream = NULL;
    return result || line.fd < 0
               ? result
               : tutti_socket_stream_open(&line, &listener->context->directory, parties, false, stream);
}

static ncclResult_t close_listener(void *opaque) {
    struct listener *listener = opaque;
    if (listener)
        tutti_listener_close(listener->inner);
    free(listener);
    return ncclSuccess;
}

/* The kernel reads and writes any host memory, so there is nothing to remember. */
static ncclResult_t register_memory(void *stream, void *data, size_t size, int type, void **memory) {
    if (type != NCCL_PTR_HOST)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "sockets carry host memory only");
    *memory = NULL;
    return ncclSuccess;
}

static ncclResult_t deregister_memory(void *stream, void *memory) {
    return ncclSuccess;
}

/* Host memory needs no flush, which a null request says. */
static ncclResult_t flush(void *stream, int count, void **data, int *sizes, void **memory, void **request) {
    *request = NULL;
    return ncclSuccess;
}

const ncclNet_v12_t tutti_net_socket = {
    .name = "Socket",
    .init = init,
    .devices = count_devices,
    .getProperties = get_properties,
    .listen = listen_on,
    .connect = connect_from,
    .accept = accept_on,
    .regMr = register_memory,
    .deregMr = deregister_memory,
    .isend = tutti_socket_stream_send,
    .irecv = tutti_socket_stream_receive,
    .iflush = flush,
    .test = tutti_socket_stream_test,
    .closeSend = tutti_socket_stream_close,
    .closeRecv = tutti_socket_stream_close,
    .closeListen = close_listener,
    .finalize = finalize,
};
