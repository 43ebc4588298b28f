/* A plugin of any ABI version, behind the calls of the newest. Its table is read anew at each call, since some plugins
 * fill theirs in during init. No profiler is passed. */
#ifndef TUTTI_TRANSPORT_PLUGIN_H
#define TUTTI_TRANSPORT_PLUGIN_H

#include "plugins/common/older_abis.h"

#include <stdbool.h>

enum { TUTTI_MAX_GROUPED_RECEIVES = 32 };

struct tutti_plugin {
    int version;
    union {
        const void *table; /* null for none */
        const ncclNet_v6_t *v6;
        const ncclNet_v7_t *v7;
        const ncclNet_v8_t *v8;
        const ncclNet_v9_t *v9;
        const ncclNet_v10_t *v10;
        const ncclNet_v11_t *v11;
        const ncclNet_v12_t *v12;
    };
    bool close_ends_requests; /* it promises to leave a request's buffer alone once the connection is closed */
    void *context;
    ncclNetCommConfig_v12_t config;
};

#define TUTTI_BY_VERSION(plugin, use, member)                                                                          \
    ((plugin)->version == 12   ? use((plugin)->v12->member)                                                            \
     : (plugin)->version == 11 ? use((plugin)->v11->member)                                                            \
     : (plugin)->version == 10 ? use((plugin)->v10->member)                                                            \
     : (plugin)->version == 9  ? use((plugin)->v9->member)                                                             \
     : (plugin)->version == 8  ? use((plugin)->v8->member)                                                             \
     : (plugin)->version == 7  ? use((plugin)->v7->member)                                                             \
                               : use((plugin)->v6->member))
/* A member that is the same in all versions: name, devices, regMrDmaBuf, deregMr, iflush, test and the three that
 * close. */
#define TUTTI_PLUGIN_MEMBER(plugin, member) TUTTI_BY_VERSION(plugin, , member)

/* The name of a member that is needed and null, or null. Only two are needed before init. */
const char *tutti_plugin_missing_member(const struct tutti_plugin *plugin, bool started);

/* Hold TUTTI_LOCK_ENVIRONMENT for these two. Before version 11 a plugin is started once, and never ends. */
ncclResult_t tutti_plugin_init(struct tutti_plugin *plugin, uint64_t comm_id, ncclDebugLogger_t logger);
ncclResult_t tutti_plugin_finalize(const struct tutti_plugin *plugin);

ncclResult_t tutti_plugin_properties(const struct tutti_plugin *plugin, int device,
                                     ncclNetProperties_v12_t *properties);
ncclResult_t tutti_plugin_listen(const struct tutti_plugin *plugin, int device, void *handle, void **listener);
ncclResult_t tutti_plugin_connect(const struct tutti_plugin *plugin, int device, void *handle, void **comm);
ncclResult_t tutti_plugin_accept(const struct tutti_plugin *plugin, void *listener, void **comm);
ncclResult_t tutti_plugin_close(const struct tutti_plugin *plugin, void *comm, bool sends);
ncclResult_t tutti_plugin_register(const struct tutti_plugin *plugin, void *comm, void *data, size_t size,
                                   void **mhandle);
/* Memory of any kind. */
struct tutti_net_memory {
    void *start;
    size_t size;
    bool on_device;
    int dma_buf;     /* or -1 */
    uint64_t offset; /* in that */
};
ncclResult_t tutti_plugin_register_memory(const struct tutti_plugin *plugin, void *comm,
                                          const struct tutti_net_memory *memory, void **mhandle);
/* Sizes are at most TUTTI_INT_ABI_MAX_BYTES. */
ncclResult_t tutti_plugin_send(const struct tutti_plugin *plugin, void *comm, void *data, size_t size, int tag,
                               void *mhandle, void **request);
ncclResult_t tutti_plugin_receive(const struct tutti_plugin *plugin, void *comm, int count, void **data, size_t *sizes,
                                  int *tags, void **mhandles, void **request);

#endif
