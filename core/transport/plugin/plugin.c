#include "core/transport/plugin/plugin.h"

#include "plugins/common/array.h"
#include "plugins/common/descriptor.h"

#include <limits.h>
#include <stdatomic.h>

/* Gives the plugin's function the type that it has in a version. No adapter passes a profiler. */
#define OWN(version, member) ((__typeof__(((ncclNet_v##version##_t *)0)->member))plugin->own.member)

static ncclResult_t listen_any(const struct tutti_plugin *plugin, int device, void *handle, void **listener) {
    tutti_fd_reserve_standard();
    *listener = NULL;
    return plugin->version >= 11 ? OWN(11, listen)(plugin->context, device, handle, listener)
                                 : OWN(6, listen)(device, handle, listener);
}

/* The last argument of connect and accept is where a plugin may find, or put, a pointer to a device handle. AMD's
 * plugin for Pollara reads a channel number there instead, and gives alternate channels' queue pairs to the card's two
 * DMA engines. Any other plugin could follow that number as a pointer, so only this one gets it. */
union last_argument {
    ncclNetDeviceHandle_v12_t *device_handle;
    uint32_t channel;
};

static union last_argument make_last_argument(const struct tutti_plugin *plugin) {
    enum { CHANNELS = 31 }; /* a prime, so that connections which are polled in turn do not keep getting one number */
    static atomic_uint calls;
    union last_argument last = {NULL};
    if (strcmp(plugin->name, "RCCL-ANP") == 0)
        last.channel = calls++ % CHANNELS;
    return last;
}

static ncclResult_t connect_any(const struct tutti_plugin *plugin, int device, void *handle, void **comm) {
    ncclNetCommConfig_v12_t config = plugin->config;
    union last_argument last = make_last_argument(plugin);
    tutti_fd_reserve_standard();
    *comm = NULL;
    return plugin->version >= 11   ? OWN(11, connect)(plugin->context, device, handle, comm, &last.device_handle)
           : plugin->version == 10 ? OWN(10, connect)(device, &config, handle, comm, &last.device_handle)
           : plugin->version >= 7  ? OWN(7, connect)(device, handle, comm, &last.device_handle)
                                   : OWN(6, connect)(device, handle, comm);
}

static ncclResult_t accept_any(const struct tutti_plugin *plugin, void *listener, void **comm) {
    union last_argument last = make_last_argument(plugin);
    *comm = NULL;
    return plugin->version >= 7 ? OWN(7, accept)(listener, comm, &last.device_handle) : OWN(6, accept)(listener, comm);
}

/* The data path has an adapter for each signature, named for the version that brought it. */
static ncclResult_t register_v6(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int type,
                                void **mhandle) {
    *mhandle = NULL;
    return size > INT_MAX ? ncclInvalidArgument : OWN(6, regMr)(comm, data, (int)size, type, mhandle);
}

static ncclResult_t register_v8(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int type,
                                void **mhandle) {
    *mhandle = NULL;
    return OWN(8, regMr)(comm, data, size, type, mhandle);
}

static ncclResult_t send_v6(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int tag,
                            void *mhandle, void **request) {
    *request = NULL;
    return OWN(6, isend)(comm, data, (int)size, tag, mhandle, request);
}

static ncclResult_t send_v9(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int tag,
                            void *mhandle, void **request) {
    *request = NULL;
    return OWN(9, isend)(comm, data, size, tag, mhandle, request);
}

static ncclResult_t send_v10(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int tag,
                             void *mhandle, void **request) {
    *request = NULL;
    return OWN(10, isend)(comm, data, size, tag, mhandle, NULL, request);
}

static ncclResult_t receive_v6(const struct tutti_plugin *plugin, void *comm, int count, void **data, size_t *sizes,
                               int *tags, void **mhandles, void **request) {
    int narrow_sizes[TUTTI_MAX_GROUPED_RECEIVES];
    for (int i = 0; i < count; i++)
        narrow_sizes[i] = (int)sizes[i];
    *request = NULL;
    return OWN(6, irecv)(comm, count, data, narrow_sizes, tags, mhandles, request);
}

static ncclResult_t receive_v9(const struct tutti_plugin *plugin, void *comm, int count, void **data, size_t *sizes,
                               int *tags, void **mhandles, void **request) {
    *request = NULL; /* 1 would make the completion optional */
    return OWN(9, irecv)(comm, count, data, sizes, tags, mhandles, request);
}

static ncclResult_t receive_v10(const struct tutti_plugin *plugin, void *comm, int count, void **data, size_t *sizes,
                                int *tags, void **mhandles, void **request) {
    static void *no_profiles[TUTTI_MAX_GROUPED_RECEIVES];
    *request = NULL;
    return OWN(10, irecv)(comm, count, data, sizes, tags, mhandles, no_profiles, request);
}

#define COPY(member) plugin->member = from->member
#define KEEP(member) plugin->own.member = (void (*)(void))from->member
#define READ_TABLE(number)                                                                                             \
    if (version == (number)) {                                                                                         \
        const ncclNet_v##number##_t *from = plugin->table;                                                             \
        COPY(name), COPY(devices), COPY(regMrDmaBuf), COPY(deregMr), COPY(iflush), COPY(test), COPY(closeSend),        \
            COPY(closeRecv), COPY(closeListen);                                                                        \
        KEEP(init), KEEP(getProperties), KEEP(listen), KEEP(connect), KEEP(accept), KEEP(regMr), KEEP(isend),          \
            KEEP(irecv);                                                                                               \
    }
#define NEED(place, member)                                                                                            \
    { #member, (place).member != NULL }

const char *tutti_plugin_adapt(struct tutti_plugin *plugin, bool started) {
    const int version = plugin->version;
    READ_TABLE(6)
    READ_TABLE(7)
    READ_TABLE(8)
    READ_TABLE(9)
    READ_TABLE(10)
    READ_TABLE(11)
    READ_TABLE(12)
    plugin->listen = listen_any;
    plugin->connect = connect_any;
    plugin->accept = accept_any;
    plugin->regMr = version >= 8 ? register_v8 : register_v6;
    plugin->isend = version >= 10 ? send_v10 : version == 9 ? send_v9 : send_v6;
    plugin->irecv = version >= 10 ? receive_v10 : version == 9 ? receive_v9 : receive_v6;
    const struct {
        const char *name;
        bool is_there;
    } members[] = {NEED(*plugin, name),       NEED(plugin->own, init),
                   NEED(*plugin, devices),    NEED(plugin->own, getProperties),
                   NEED(plugin->own, listen), NEED(plugin->own, connect),
                   NEED(plugin->own, accept), NEED(plugin->own, regMr),
                   NEED(*plugin, deregMr),    NEED(plugin->own, isend),
                   NEED(plugin->own, irecv),  NEED(*plugin, test),
                   NEED(*plugin, closeSend),  NEED(*plugin, closeRecv),
                   NEED(*plugin, closeListen)};
    for (size_t i = 0; i < (started ? sizeof members / sizeof *members : 2); i++)
        if (!members[i].is_there)
            return members[i].name;
    return NULL;
}

ncclResult_t tutti_plugin_init(struct tutti_plugin *plugin, uint64_t comm_id, ncclDebugLogger_t logger) {
    static const void **started; /* the tables from before version 11 whose init has succeeded */
    static size_t count, capacity;
    if (plugin->version >= 11)
        return OWN(11, init)(&plugin->context, comm_id, &plugin->config, logger, NULL);
    for (size_t i = 0; i < count; i++)
        if (started[i] == plugin->table)
            return ncclSuccess;
    if (!TUTTI_RESERVE(started, capacity, count + 1))
        return ncclSystemError;
    ncclResult_t result = plugin->version == 10 ? OWN(10, init)(logger, NULL) : OWN(6, init)(logger);
    if (!result)
        started[count++] = plugin->table;
    return result;
}

ncclResult_t tutti_plugin_finalize(const struct tutti_plugin *plugin) {
    ncclResult_t (*finalize)(void *) = plugin->version == 12   ? ((const ncclNet_v12_t *)plugin->table)->finalize
                                       : plugin->version == 11 ? ((const ncclNet_v11_t *)plugin->table)->finalize
                                                               : NULL;
    return finalize ? finalize(plugin->context) : ncclSuccess;
}

#define READ_PROPERTIES(number, copy)                                                                                  \
    ({                                                                                                                 \
        ncclNetProperties_v##number##_t old = {0};                                                                     \
        ncclResult_t result = OWN(number, getProperties)(device, &old);                                                \
        TUTTI_COPY_PROPERTIES_##copy(*properties, old);                                                                \
        result;                                                                                                        \
    })

ncclResult_t tutti_plugin_properties(const struct tutti_plugin *plugin, int device,
                                     ncclNetProperties_v12_t *properties) {
    *properties = (ncclNetProperties_v12_t){0};
    if (plugin->version == 12)
        return OWN(12, getProperties)(device, properties);
    *properties = (ncclNetProperties_v12_t){.vProps = {1, {device}},
                                            .maxP2pBytes = TUTTI_INT_ABI_MAX_BYTES,
                                            .maxCollBytes = TUTTI_INT_ABI_MAX_BYTES,
                                            .maxMultiRequestSize = 1,
                                            .railId = NCCL_NET_ID_UNDEF,
                                            .planeId = NCCL_NET_ID_UNDEF};
    return plugin->version == 11  ? READ_PROPERTIES(11, V9)
           : plugin->version >= 9 ? READ_PROPERTIES(9, V9)
           : plugin->version == 8 ? READ_PROPERTIES(8, V8)
           : plugin->version == 7 ? READ_PROPERTIES(7, V7)
                                  : READ_PROPERTIES(6, V6);
}
