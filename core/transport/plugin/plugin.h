/* Adapts a network plugin of any ABI version from 6 to 12 to one table of functions.
 *
 * tutti_plugin_adapt fills the table at load, and again after the plugin's init, since some plugins complete theirs
 * only then. Functions that are the same in all versions are copied. The others get an adapter. */
#ifndef TUTTI_TRANSPORT_PLUGIN_PLUGIN_H
#define TUTTI_TRANSPORT_PLUGIN_PLUGIN_H

#include "plugins/common/older_abis.h"

#include <poll.h>
#include <stdbool.h>

enum { TUTTI_MAX_GROUPED_RECEIVES = 32 };

struct tutti_plugin {
    int version;
    const void *table;        /* the plugin's own ncclNet_vN_t; null if it did not load */
    bool close_ends_requests; /* it promises to leave a request's buffer alone once the comm is closed */
    /* May be null. It gives the poll that shows when a request can go on, or returns false if none would. */
    bool (*find_socket)(void *request, struct pollfd *socket);
    void *context;
    ncclNetCommConfig_v12_t config;

    const char *name;
    __typeof__(((ncclNet_v12_t *)0)->devices) devices;
    __typeof__(((ncclNet_v12_t *)0)->regMrDmaBuf) regMrDmaBuf; /* may be null */
    __typeof__(((ncclNet_v12_t *)0)->deregMr) deregMr;
    __typeof__(((ncclNet_v12_t *)0)->iflush) iflush; /* may be null */
    __typeof__(((ncclNet_v12_t *)0)->test) test;
    __typeof__(((ncclNet_v12_t *)0)->closeSend) closeSend, closeRecv, closeListen;

    /* The adapters clear their last argument before they call the plugin. Sizes are at most TUTTI_INT_ABI_MAX_BYTES. */
    ncclResult_t (*listen)(const struct tutti_plugin *plugin, int device, void *handle, void **listener);
    ncclResult_t (*connect)(const struct tutti_plugin *plugin, int device, void *handle, void **comm);
    ncclResult_t (*accept)(const struct tutti_plugin *plugin, void *listener, void **comm);
    ncclResult_t (*regMr)(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int type,
                          void **mhandle);
    ncclResult_t (*isend)(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int tag,
                          void *mhandle, void **request);
    ncclResult_t (*irecv)(const struct tutti_plugin *plugin, void *comm, int count, void **data, size_t *sizes,
                          int *tags, void **mhandles, void **request);
    /* These are the plugin's own functions. Each adapter casts one back to the type that it has in its version. */
    struct {
        void (*init)(void), (*getProperties)(void), (*listen)(void), (*connect)(void), (*accept)(void), (*regMr)(void),
            (*isend)(void), (*irecv)(void);
    } own;
};

/* Fills the table from `version` and `table`. Returns the name of a member that is needed and null, or else null.
 * Before the plugin has `started`, only its name and its init are needed. */
const char *tutti_plugin_adapt(struct tutti_plugin *plugin, bool started);
/* The caller of these two holds TUTTI_LOCK_ENVIRONMENT. Before version 11 a plugin starts once and is never ended. */
ncclResult_t tutti_plugin_init(struct tutti_plugin *plugin, uint64_t comm_id, ncclDebugLogger_t logger);
ncclResult_t tutti_plugin_finalize(const struct tutti_plugin *plugin);
ncclResult_t tutti_plugin_properties(const struct tutti_plugin *plugin, int device,
                                     ncclNetProperties_v12_t *properties);

static inline ncclResult_t tutti_plugin_close(const struct tutti_plugin *plugin, void *comm, bool sends) {
    return (sends ? plugin->closeSend : plugin->closeRecv)(comm);
}

#endif
