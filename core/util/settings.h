/* Settings, from the environment and config files. One table drives parsing, defaults, `tutti info` and the manual.
 *
 * A struct tutti_settings is a snapshot, taken on the caller's thread. The library's threads read only snapshots. */
#ifndef TUTTI_UTIL_SETTINGS_H
#define TUTTI_UTIL_SETTINGS_H

#include "core/util/config_file.h"
#include "core/util/terms.h"

/* These are the values of TUTTI_GPU. */
enum tutti_gpu_choice { TUTTI_GPU_AUTO, TUTTI_GPU_NONE, TUTTI_GPU_HIP, TUTTI_GPU_CUDA };

struct tutti_link_settings {
    int round_ns, message_ns, megabytes_per_second;
};

/* A text field is null if its setting is unset. A number is -1 if its setting is unset and has no default. */
struct tutti_settings {
    const char *conf_file, *debug_file, *net_plugin, *net, *socket_ifname, *comm_id, *host_id, *job_key, *unique_id;
    const char *gdr_level, *topo_file, *trace, *tuning_file;
    const char *for_ib[20]; /* only the plugin reads and checks these, since another vendor's may accept more */
    int debug;              /* ncclDebugLogLevel */
    int socket_family;      /* see tutti_settings_family */
    int shm_disable, p2p_disable, shm_pull, shm_map, net_devices, net_abi, cross_nic;
    int socket_retry_count, socket_retry_pause_ms, dma_buf;
    int blocking, deterministic, timeout, stall_warning, host_timeout, rank, nranks;
    int fp8; /* enum tutti_fp8_encoding */
    int gpu; /* enum tutti_gpu_choice */
    int max_ctas, graph_mixing, graph_register, pull_from, pull_exchange_from, uncached_from, socket_reno_us;
    int cpu_kernels; /* an index into tutti_cpu_kernel_choices */
    struct tutti_link_settings shm_link, net_link;
    uint16_t algorithms[TUTTI_COLLECTIVE_COUNT]; /* for each collective, a bit per allowed algorithm */
    struct tutti_assignments assignments;        /* owns the text */
};

struct tutti_setting {
    const char *name;
    const char *fallback; /* the default, or null */
    const char *help;
    size_t offset;
    enum { TUTTI_TEXT, TUTTI_SECRET, TUTTI_SWITCH, TUTTI_NUMBER, TUTTI_CHOICE, TUTTI_ALGORITHM_LIST } kind;
    int minimum, maximum;       /* of a number */
    const char *const *choices; /* ends in null */
    const char *form;           /* of text */
};

/* The table ends with an entry that has no name. */
extern const struct tutti_setting tutti_setting_table[];
extern const char *const tutti_cpu_kernel_choices[];

/* Takes a snapshot, and configures the log from it. On failure there is nothing to free. */
ncclResult_t tutti_settings_load(struct tutti_settings *settings);
void tutti_settings_free(struct tutti_settings *settings);

/* Returns the assignment in force for the name, or null if there is none or its value is empty. */
const struct tutti_assignment *tutti_settings_find(const struct tutti_settings *settings, const char *name);
void tutti_setting_describe_values(const struct tutti_setting *setting, char *text, size_t size);
/* Returns NCCL_SOCKET_FAMILY as AF_UNSPEC, AF_INET or AF_INET6. */
int tutti_settings_family(const struct tutti_settings *settings);

/* Exports the config files' settings to the environment, where plugins read them. Hold TUTTI_LOCK_ENVIRONMENT. */
void tutti_settings_export(const struct tutti_settings *settings);

/* Sets a bit for each algorithm that a collective may use; null text allows all. Returns false for malformed text. */
bool tutti_algorithm_list_parse(const char *text, uint16_t allowed[TUTTI_COLLECTIVE_COUNT]);

#endif
