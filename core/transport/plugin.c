#include "core/transport/plugin.h"

#include "plugins/common/descriptor.h"

#include <stdlib.h>

/* The tables from before version 11 whose init has succeeded. */
static struct started {
    struct started *next;
    const void *table;
} * started_tables;

const char *tutti_plugin_missing_member(const struct tutti_plugin *plugin, bool started) {
#define MEMBER(member)                                                                                                 \
    { #member, TUTTI_BY_VERSION(plugin, !, member) }
    const struct {
        const char *name;
        bool missing;
    } members[] = {MEMBER(name),    MEMBER(init),   MEMBER(devices),   MEMBER(getProperties), MEMBER(listen),
                   MEMBER(connect), MEMBER(accept), MEMBER(regMr),     MEMBER(deregMr),       MEMBER(isend),
                   MEMBER(irecv),   MEMBER(test),   MEMBER(closeSend), MEMBER(closeRecv),     MEMBER(closeListen)};
    for (size_t i = 0; i < (started ? sizeof members / sizeof *members : 2); i++)
        if (members[i].missing)
            return members[i].name;
    return NULL;
}

static ncclResult_t init_once(const struct tutti_plugin *plugin, ncclDebugLogger_t logger) {
    struct started *entry = started_tables;
    while (entry && entry->table != plugin->table)
        entry = entry->next;
    if (entry)
        return ncclSuccess;
    entry = malloc(sizeof *entry);
    ncclResult_t result = !entry                  ? ncclSystemError
                          : plugin->version == 10 ? plugin->v10->init(logger, NULL)
                          : plugin->version == 9  ? plugin->v9->init(logger)
                          : plugin->version == 8  ? plugin->v8->init(logger)
                          : plugin->version == 7  ? plugin->v7->init(logger)
                                                  : plugin->v6->init(logger);
    if (result) {
        free(entry);
        return result;
    }
    *entry = (struct started){started_tables, plugin->table};
    started_tables = entry;
    return ncclSuccess;
}

ncclResult_t tutti_plugin_init(struct tutti_plugin *plugin, uint64_t comm_id, ncclDebugLogger_t logger) {
    if (plugin->version < 11)
        return init_once(plugin, logger);
    return (plugin->version == 12 ? plugin->v12->init : plugin->v11->init)(&plugin->context, comm_id, &plugin->config,
                                                                           logger, NULL);
}

ncclResult_t tutti_plugin_finalize(const struct tutti_plugin *plugin) {
    ncclResult_t (*finalize)(void *) = plugin->version == 12   ? plugin->v12->finalize
                                       : plugin->version == 11 ? plugin->v11->finalize
                                                               : NULL;
    return finalize ? finalize(plugin->context) : ncclSuccess;
}

ncclResult_t tutti_plugin_properties(const struct tutti_plugin *plugin, int device,
                                     ncclNetProperties_v12_t *properties) {
    union {
        ncclNetProperties_v11_t v11; /* the largest */
        ncclNetProperties_v9_t v9;
        ncclNetProperties_v8_t v8;
        ncclNetProperties_v7_t v7;
        ncclNetProperties_v6_t v6;
    } old = {{0}};
    ncclResult_t result;
    *properties = (ncclNetProperties_v12_t){0};
    if (plugin->version == 12)
        return plugin->v12->getProperties(device, properties);
    *properties = (ncclNetProperties_v12_t){.vProps = {1, {device}},
                                            .maxP2pBytes = TUTTI_INT_ABI_MAX_BYTES,
                                            .maxCollBytes = TUTTI_INT_ABI_MAX_BYTES,
                                            .maxMultiRequestSize = 1,
                                            .railId = NCCL_NET_ID_UNDEF,
                                            .planeId = NCCL_NET_ID_UNDEF};
    if (plugin->version == 11) {
        result = plugin->v11->getProperties(device, &old.v11);
        TUTTI_COPY_PROPERTIES_V9(*properties, old.v11);
    } else if (plugin->version >= 9) {
        result = (plugin->version == 10 ? plugin->v10->getProperties : plugin->v9->getProperties)(device, &old.v9);
        TUTTI_COPY_PROPERTIES_V9(*properties, old.v9);
    } else if (plugin->version == 8) {
        result = plugin->v8->getProperties(device, &old.v8);
        TUTTI_COPY_PROPERTIES_V8(*properties, old.v8);
    } else if (plugin->version == 7) {
        result = plugin->v7->getProperties(device, &old.v7);
        TUTTI_COPY_PROPERTIES_V7(*properties, old.v7);
    } else {
        result = plugin->v6->getProperties(device, &old.v6);
        TUTTI_COPY_PROPERTIES_V6(*properties, old.v6);
    }
    return result;
}

ncclResult_t tutti_plugin_listen(const struct tutti_plugin *plugin, int device, void *handle, void **listener) {
    tutti_fd_reserve_standard();
    *listener = NULL;
    if (plugin->version >= 11)
        return (plugin->version == 12 ? plugin->v12->listen : plugin->v11->listen)(plugin->context, device, handle,
                                                                                   listener);
    return (plugin->version == 10  ? plugin->v10->listen
            : plugin->version == 9 ? plugin->v9->listen
            : plugin->version == 8 ? plugin->v8->listen
            : plugin->version == 7 ? plugin->v7->listen
                                   : plugin->v6->listen)(device, handle, listener);
}

ncclResult_t tutti_plugin_connect(const struct tutti_plugin *plugin, int device, void *handle, void **comm) {
    ncclNetDeviceHandle_v12_t *unused = NULL;
    ncclNetCommConfig_v12_t config = plugin->config;
    tutti_fd_reserve_standard();
    *comm = NULL;
    if (plugin->version >= 11)
        return (plugin->version == 12 ? plugin->v12->connect : plugin->v11->connect)(plugin->context, device, handle,
                                                                                     comm, &unused);
    if (plugin->version == 10)
        return plugin->v10->connect(device, &config, handle, comm, &unused);
    if (plugin->version == 6)
        return plugin->v6->connect(device, handle, comm);
    return (plugin->version == 9   ? plugin->v9->connect
            : plugin->version == 8 ? plugin->v8->connect
                                   : plugin->v7->connect)(device, handle, comm, &unused);
}

ncclResult_t tutti_plugin_accept(const struct tutti_plugin *plugin, void *listener, void **comm) {
    ncclNetDeviceHandle_v12_t *unused = NULL;
    *comm = NULL;
    if (plugin->version == 6)
        return plugin->v6->accept(listener, comm);
    return (plugin->version == 12   ? plugin->v12->accept
            : plugin->version == 11 ? plugin->v11->accept
            : plugin->version == 10 ? plugin->v10->accept
            : plugin->version == 9  ? plugin->v9->accept
            : plugin->version == 8  ? plugin->v8->accept
                                    : plugin->v7->accept)(listener, comm, &unused);
}

ncclResult_t tutti_plugin_close(const struct tutti_plugin *plugin, void *comm, bool sends) {
    return (sends ? TUTTI_PLUGIN_MEMBER(plugin, closeSend) : TUTTI_PLUGIN_MEMBER(plugin, closeRecv))(comm);
}

static ncclResult_t register_as(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int type,
                                void **mhandle) {
    *mhandle = NULL;
    if (plugin->version < 8 && size > INT_MAX)
        return ncclInvalidArgument;
    if (plugin->version < 8)
        return (plugin->version == 7 ? plugin->v7->regMr : plugin->v6->regMr)(comm, data, (int)size, type, mhandle);
    return (plugin->version == 12   ? plugin->v12->regMr
            : plugin->version == 11 ? plugin->v11->regMr
            : plugin->version == 10 ? plugin->v10->regMr
            : plugin->version == 9  ? plugin->v9->regMr
                                    : plugin->v8->regMr)(comm, data, size, type, mhandle);
}

ncclResult_t tutti_plugin_register(const struct tutti_plugin *plugin, void *comm, void *data, size_t size,
                                   void **mhandle) {
    return register_as(plugin, comm, data, size, NCCL_PTR_HOST, mhandle);
}

ncclResult_t tutti_plugin_register_memory(const struct tutti_plugin *plugin, void *comm,
                                          const struct tutti_net_memory *memory, void **mhandle) {
    *mhandle = NULL;
    if (memory->dma_buf >= 0 && TUTTI_PLUGIN_MEMBER(plugin, regMrDmaBuf) &&
        !TUTTI_PLUGIN_MEMBER(plugin, regMrDmaBuf)(comm, memory->start, memory->size, NCCL_PTR_CUDA, memory->offset,
                                                  memory->dma_buf, mhandle))
        return ncclSuccess;
    return register_as(plugin, comm, memory->start, memory->size, memory->on_device ? NCCL_PTR_CUDA : NCCL_PTR_HOST,
                       mhandle);
}

ncclResult_t tutti_plugin_send(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int tag,
                               void *mhandle, void **request) {
    *request = NULL;
    if (plugin->version >= 10)
        return (plugin->version == 12   ? plugin->v12->isend
                : plugin->version == 11 ? plugin->v11->isend
                                        : plugin->v10->isend)(comm, data, size, tag, mhandle, NULL, request);
    if (plugin->version == 9)
        return plugin->v9->isend(comm, data, size, tag, mhandle, request);
    return (plugin->version == 8   ? plugin->v8->isend
            : plugin->version == 7 ? plugin->v7->isend
                                   : plugin->v6->isend)(comm, data, (int)size, tag, mhandle, request);
}

ncclResult_t tutti_plugin_receive(const struct tutti_plugin *plugin, void *comm, int count, void **data, size_t *sizes,
                                  int *tags, void **mhandles, void **request) {
    static void *no_profiles[TUTTI_MAX_GROUPED_RECEIVES];
    int narrow_sizes[TUTTI_MAX_GROUPED_RECEIVES];
    *request = NULL; /* 1 would make the completion optional */
    if (plugin->version >= 10)
        return (plugin->version == 12 ? plugin->v12->irecv
                : plugin->version == 11
                    ? plugin->v11->irecv
                    : plugin->v10->irecv)(comm, count, data, sizes, tags, mhandles, no_profiles, request);
    if (plugin->version == 9)
        return plugin->v9->irecv(comm, count, data, sizes, tags, mhandles, request);
    for (int i = 0; i < count; i++)
        narrow_sizes[i] = (int)sizes[i];
    return (plugin->version == 8   ? plugin->v8->irecv
            : plugin->version == 7 ? plugin->v7->irecv
                                   : plugin->v6->irecv)(comm, count, data, narrow_sizes, tags, mhandles, request);
}
