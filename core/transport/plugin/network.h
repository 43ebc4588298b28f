/* Finding, loading and choosing a network plugin. It all happens on the caller's thread; no plugin is unloaded. */
#ifndef TUTTI_TRANSPORT_PLUGIN_NETWORK_H
#define TUTTI_TRANSPORT_PLUGIN_NETWORK_H

#include "core/topo/nics.h"
#include "core/transport/plugin/plugin.h"
#include "core/util/log.h"
#include "core/util/settings.h"
#include "plugins/common/interfaces.h"

/* The usual size of the messages that Tutti hands to a plugin, and the largest. */
enum { TUTTI_NET_PIECE_BYTES = 256 * 1024, TUTTI_NET_LONG_PIECE_BYTES = 1024 * 1024 };

/* A plugin that has started, and has a device. */
struct tutti_network {
    struct tutti_plugin plugin;
    bool started;       /* until it is closed */
    bool misconfigured; /* it did not start, and blames a setting */
    const char *name;
    int device_count;
    int usable_count, usable[TUTTI_MAX_NET_DEVICES]; /* the devices that the host drives */
    struct tutti_nic nics[TUTTI_MAX_NET_DEVICES];    /* where those devices are */
    int pointer_kinds[TUTTI_MAX_NET_DEVICES];        /* the memory that they take, as NCCL_PTR_* bits */
    char origin[256];                                /* the file, "built in" or "the program" */
    /* Of the usable devices, if they are sockets on interfaces that the user did not name. Otherwise zeros. */
    struct tutti_address addresses[TUTTI_MAX_INTERFACES];
    /* Why the built-in sockets stand in for a faster network, unless the user asked for them or has been warned. */
    char fallback_reason[TUTTI_MESSAGE_BYTES];
};

struct tutti_network_request {
    const struct tutti_settings *settings;
    const char *name; /* the one network allowed unless NCCL_NET is set, or null */
    uint64_t comm_id;
    int traffic_class;
};

/* Goes through NCCL_NET_PLUGIN or the defaults, then the built-in sockets. */
ncclResult_t tutti_network_choose(const struct tutti_network_request *request, struct tutti_network *network);
/* Tries one item of NCCL_NET_PLUGIN, or the built-in sockets for null, whatever the network's name. It prints no
 * warning, and on failure says why in `reason`. */
ncclResult_t tutti_network_try(const struct tutti_network_request *request, const char *item,
                               struct tutti_network *network, char reason[TUTTI_MESSAGE_BYTES]);
void tutti_network_close(struct tutti_network *network);

bool tutti_network_is_sockets(const struct tutti_network *network);
/* The host timeout on this network, in seconds. */
int tutti_network_host_timeout(const struct tutti_network *network, const struct tutti_settings *settings);

/* Takes the first item off a value of NCCL_NET_PLUGIN. False if none is left. */
bool tutti_network_next_item(const char **list, char item[PATH_MAX]);

/* What a plugin last warned of on this thread. Taking it clears it. */
const char *tutti_network_take_complaint(ncclResult_t result);

#endif
