/* Chooses and starts a communicator's network plugin, on the caller's thread. No plugin is ever unloaded. */
#ifndef TUTTI_TRANSPORT_PLUGIN_NETWORK_H
#define TUTTI_TRANSPORT_PLUGIN_NETWORK_H

#include "core/bootstrap/protocol.h"
#include "core/topo/nics.h"
#include "core/transport/plugin/plugin.h"
#include "core/util/log.h"
#include "core/util/settings.h"
#include "plugins/common/interfaces.h"

/* These are the usual size and the largest size of the messages that Tutti hands to a plugin. */
enum { TUTTI_NET_PIECE_BYTES = 256 * 1024, TUTTI_NET_LONG_PIECE_BYTES = 1024 * 1024 };

/* A network is a plugin that has started and has a usable device. The communicator owns it. */
struct tutti_network {
    struct tutti_plugin plugin;
    bool started;       /* until it is closed */
    bool misconfigured; /* init refused a setting */
    const char *name;
    int device_count;
    int usable_count, usable[TUTTI_MAX_NET_DEVICES]; /* the devices that the host drives */
    struct tutti_nic nics[TUTTI_MAX_NET_DEVICES];    /* where those devices are. Their rails are distinct. */
    int pointer_kinds[TUTTI_MAX_NET_DEVICES];        /* the memory that they take, as NCCL_PTR_* bits */
    uint32_t rails;                                  /* a bit for each device's */
    int device_on[TUTTI_MAX_NET_DEVICES];            /* by rail */
    int megabits_per_second;                         /* of the slowest device, or 0 */
    float latency_us;
    char origin[256]; /* the file, "built in" or "the program" */
    /* These are the usable devices' addresses, if they are sockets on interfaces that the user did not name, or 0. */
    struct tutti_address addresses[TUTTI_MAX_INTERFACES];
    /* This says why built-in sockets replace a faster network. It is empty if the user chose them. */
    char fallback_reason[TUTTI_MESSAGE_BYTES];
};

struct tutti_network_request {
    const struct tutti_settings *settings;
    const char *name; /* the one network allowed unless NCCL_NET is set, or null */
    uint64_t comm_id;
    int traffic_class;
};

/* This stands for NCCL_NET_PLUGIN if that is not set. */
#define TUTTI_DEFAULT_PLUGINS "librccl-net.so,libnccl-net.so"

/* Tries the items of NCCL_NET_PLUGIN, then Tutti's plugins for the host's RDMA cards, and then the built-in sockets. */
ncclResult_t tutti_network_choose(const struct tutti_network_request *request, struct tutti_network *network);
/* Tries one item of NCCL_NET_PLUGIN, or the built-in sockets for null, whatever the network's name. It prints no
 * warning, and on failure says why in `reason`. */
ncclResult_t tutti_network_try(const struct tutti_network_request *request, const char *item,
                               struct tutti_network *network, char reason[TUTTI_MESSAGE_BYTES]);
void tutti_network_close(struct tutti_network *network);

/* Adds the devices to a peer info that has the rank's CPUs. */
void tutti_network_describe(const struct tutti_network *network, const struct tutti_settings *settings,
                            struct tutti_peer_info *info);
bool tutti_network_is_sockets(const struct tutti_network *network);
/* Returns TUTTI_HOST_TIMEOUT in seconds. Its default is raised to outlast the network's own retries. */
int tutti_network_host_timeout(const struct tutti_network *network, const struct tutti_settings *settings);

/* Takes the first item off a value of NCCL_NET_PLUGIN. Returns false if none is left. */
bool tutti_network_next_item(const char **list, char item[PATH_MAX]);

/* Returns and clears the last warning that a plugin logged on this thread, or else a text that names `result`. */
const char *tutti_network_take_warning(ncclResult_t result);

/* With several devices, a failure that a plugin warns of may be mended. While a thread holds warnings back, they are
 * logged as information. When it stops, it prints the last one, unless that has been taken or is to be kept. */
void tutti_network_hold_warnings(const struct tutti_network *network, bool holds);
void tutti_network_keep_warning(void);

struct tutti_plugin_file {
    struct tutti_plugin plugin; /* its table is null if it did not load */
    int newest_version;
    bool exists;
    bool is_own; /* it is one of Tutti's plugins */
    char origin[PATH_MAX];
    char problem[TUTTI_MESSAGE_BYTES];
};

/* Tries the item as a file, then librccl-net-ITEM.so and libnccl-net-ITEM.so. STATIC_PLUGIN is the program's own.
 * A vendor's file is preferred to Tutti's own. The second function passes the vendor's over. */
void tutti_plugin_file_load(const char *item, int newest_version, struct tutti_plugin_file *file);
void tutti_plugin_file_load_own(const char *item, int newest_version, struct tutti_plugin_file *file);

/* These are the two steps of tutti_network_try. The second returns null, or what is wrong. */
void tutti_network_load(const struct tutti_network_request *request, const char *item, bool own_only,
                        struct tutti_plugin_file *file);
const char *tutti_network_start(const struct tutti_network_request *request, const struct tutti_plugin_file *file,
                                struct tutti_network *network);

#endif
