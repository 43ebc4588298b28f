/* What a loadable plugin exports: its version 12 table, which the build names as TUTTI_PLUGIN, and versions 8 to 11
 * made from that for older releases of RCCL and NCCL. */
#include "plugins/common/host.h"
#include "plugins/common/log_numbering.h"
#include "plugins/common/older_abis.h"

#include <pthread.h>
#include <stdlib.h>

#define EXPORTED __attribute__((visibility("default")))
enum { MAX_RECEIVES = 32 };

extern const ncclNet_v12_t TUTTI_PLUGIN;
static const ncclNet_v12_t *const plugin = &TUTTI_PLUGIN;

EXPORTED ncclNet_v8_t ncclNetPlugin_v8;
EXPORTED ncclNet_v9_t ncclNetPlugin_v9;
EXPORTED ncclNet_v10_t ncclNetPlugin_v10;
EXPORTED ncclNet_v11_t ncclNetPlugin_v11;
EXPORTED ncclNet_v12_t ncclNetPlugin_v12;
/* Lets Tutti hand over the program's own buffers. */
EXPORTED const int tuttiNetCloseEndsRequests = 1;
/* Tutti prefers a vendor's plugin of the same file name to one that has this. */
EXPORTED const int tuttiNetIsOwnPlugin = 1;

#ifdef TUTTI_PLUGIN_socket
#include "plugins/net-socket/socket.h"

/* Lets Tutti sleep until a request's socket is ready. */
EXPORTED __typeof__(tutti_net_find_socket) tuttiNetFindSocket;

bool tuttiNetFindSocket(void *request, struct pollfd *socket) {
    return tutti_net_find_socket(request, socket);
}
#endif

/* Before version 11 there is no context and no finalize. So there is one for each traffic class, made when that is
 * first asked for, and kept. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct context {
    struct context *next;
    ncclNetCommConfig_v12_t config;
    void *inner;
} * contexts;

static ncclResult_t find_context(const ncclNetCommConfig_v12_t *config, void **inner) {
    int wanted = config ? config->trafficClass : NCCL_NET_TRAFFIC_CLASS_UNDEF;
    ncclResult_t result = ncclSuccess;
    pthread_mutex_lock(&lock);
    struct context *context = contexts;
    while (context && context->config.trafficClass != wanted)
        context = context->next;
    if (!context && (context = malloc(sizeof *context))) {
        *context = (struct context){.next = contexts, .config = {wanted}};
        result = plugin->init(&context->inner, 0, &context->config, tutti_plugin_logger, NULL);
        if (result)
            free(context);
        else
            contexts = context;
    } else if (!context) {
        result = TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a context");
    }
    if (!result)
        *inner = context->inner;
    pthread_mutex_unlock(&lock);
    return result;
}

static ncclResult_t init_v8(ncclDebugLogger_t logger) {
    tutti_plugin_set_logger(tutti_plugin_adapt_logger(logger));
    return find_context(NULL, &(void *){NULL});
}

static ncclResult_t init_v10(ncclDebugLogger_t logger, ncclProfilerCallback_t profiler) {
    return init_v8(logger);
}

static ncclResult_t init_v11(void **context, uint64_t comm_id, ncclNetCommConfig_v12_t *config,
                             ncclDebugLogger_t logger, ncclProfilerCallback_t profiler) {
    return plugin->init(context, comm_id, config, tutti_plugin_adapt_logger(logger), profiler);
}

static ncclResult_t get_properties_v8(int device, ncclNetProperties_v8_t *properties) {
    ncclNetProperties_v12_t newest = {0};
    ncclResult_t result = plugin->getProperties(device, &newest);
    TUTTI_COPY_PROPERTIES_V8(*properties, newest);
    return result;
}

static ncclResult_t get_properties_v9(int device, ncclNetProperties_v9_t *properties) {
    ncclNetProperties_v12_t newest = {0};
    ncclResult_t result = plugin->getProperties(device, &newest);
    TUTTI_COPY_PROPERTIES_V9(*properties, newest);
    properties->vProps = (ncclNetVDeviceProps_v9_t){1, {device}};
    return result;
}

static ncclResult_t get_properties_v11(int device, ncclNetProperties_v11_t *properties) {
    ncclNetProperties_v12_t newest = {0};
    ncclResult_t result = plugin->getProperties(device, &newest);
    TUTTI_COPY_PROPERTIES_V9(*properties, newest);
    properties->vProps = (ncclNetVDeviceProps_v9_t){1, {device}};
    properties->maxMultiRequestSize = newest.maxMultiRequestSize;
    return result;
}

static ncclResult_t listen_v8(int device, void *handle, void **listener) {
    void *context = NULL;
    ncclResult_t result = find_context(NULL, &context);
    return result ? result : plugin->listen(context, device, handle, listener);
}

static ncclResult_t connect_v10(int device, ncclNetCommConfig_v12_t *config, void *handle, void **connection,
                                ncclNetDeviceHandle_v12_t **device_handle) {
    void *context = NULL;
    ncclResult_t result = find_context(config, &context);
    return result ? result : plugin->connect(context, device, handle, connection, device_handle);
}

static ncclResult_t connect_v8(int device, void *handle, void **connection, ncclNetDeviceHandle_v12_t **device_handle) {
    return connect_v10(device, NULL, handle, connection, device_handle);
}

static ncclResult_t send_v9(void *connection, void *data, size_t size, int tag, void *memory, void **request) {
    return plugin->isend(connection, data, size, tag, memory, NULL, request);
}

static ncclResult_t send_v8(void *connection, void *data, int size, int tag, void *memory, void **request) {
    return send_v9(connection, data, (size_t)size, tag, memory, request);
}

static ncclResult_t receive_v9(void *connection, int count, void **data, size_t *sizes, int *tags, void **memory,
                               void **request) {
    return plugin->irecv(connection, count, data, sizes, tags, memory, NULL, request);
}

static ncclResult_t receive_v8(void *connection, int count, void **data, int *sizes, int *tags, void **memory,
                               void **request) {
    size_t wide_sizes[MAX_RECEIVES] = {0};
    for (int i = 0; i < count && i < MAX_RECEIVES; i++)
        wide_sizes[i] = (size_t)sizes[i];
    return receive_v9(connection, count, data, wide_sizes, tags, memory, request);
}

#define UNCHANGED                                                                                                      \
    .name = plugin->name, .devices = plugin->devices, .accept = plugin->accept, .regMr = plugin->regMr,                \
    .regMrDmaBuf = plugin->regMrDmaBuf, .deregMr = plugin->deregMr, .iflush = plugin->iflush, .test = plugin->test,    \
    .closeSend = plugin->closeSend, .closeRecv = plugin->closeRecv, .closeListen = plugin->closeListen

__attribute__((constructor)) static void fill_tables(void) {
    ncclNetPlugin_v8 = (ncclNet_v8_t){UNCHANGED,           .init = init_v8,       .getProperties = get_properties_v8,
                                      .listen = listen_v8, .connect = connect_v8, .isend = send_v8,
                                      .irecv = receive_v8};
    ncclNetPlugin_v9 = (ncclNet_v9_t){UNCHANGED,           .init = init_v8,       .getProperties = get_properties_v9,
                                      .listen = listen_v8, .connect = connect_v8, .isend = send_v9,
                                      .irecv = receive_v9};
    ncclNetPlugin_v10 = (ncclNet_v10_t){UNCHANGED,
                                        .init = init_v10,
                                        .getProperties = get_properties_v9,
                                        .listen = listen_v8,
                                        .connect = connect_v10,
                                        .isend = plugin->isend,
                                        .irecv = plugin->irecv};
    ncclNetPlugin_v11 = (ncclNet_v11_t){UNCHANGED,
                                        .init = init_v11,
                                        .getProperties = get_properties_v11,
                                        .listen = plugin->listen,
                                        .connect = plugin->connect,
                                        .isend = plugin->isend,
                                        .irecv = plugin->irecv,
                                        .finalize = plugin->finalize};
    ncclNetPlugin_v12 = *plugin;
    ncclNetPlugin_v12.init = init_v11;
}
