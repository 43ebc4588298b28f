/* Settings, from the environment and config files. One table drives parsing, defaults, `tutti info` and the manual.
 *
 * A struct tutti_settings is a snapshot, taken on the caller's thread. The library's threads read only snapshots. */
#ifndef TUTTI_UTIL_SETTINGS_H
#define TUTTI_UTIL_SETTINGS_H

#include "core/util/config_file.h"
#include "core/util/terms.h"
#include "plugins/common/nccl_number.h"

enum { TUTTI_DIGITS_BYTES = 12 };

/* These are the values of TUTTI_GPU. */
enum tutti_gpu_choice { TUTTI_GPU_AUTO, TUTTI_GPU_NONE, TUTTI_GPU_HIP, TUTTI_GPU_CUDA };

struct tutti_link_settings {
    int round_ns, message_ns, megabytes_per_second;
};

/* A text field is null if its setting is unset. A number is -1 if its setting is unset and has no default. */
struct tutti_settings {
    const char *conf_file, *debug_file, *net_plugin, *net, *socket_ifname, *comm_id, *host_id, *job_key, *unique_id;
    const char *topo_file, *trace, *profiler_plugin, *tuning_file;
    const char *text_for_ib[3]; /* only the plugins use these */
    int for_ib[14];
    int ib_disable, ib_timeout, ib_retry_count;
    int gdr_level;     /* 0 to 4, for LOC to SYS */
    int debug;         /* ncclDebugLogLevel */
    int socket_family; /* see tutti_settings_family */
    int shm_disable, p2p_disable, shm_pull, shm_map, net_devices, net_abi, cross_nic;
    int socket_retry_count, socket_retry_pause_ms, dma_buf;
    int blocking, deterministic, timeout, stall_warning, host_timeout, rank, nranks;
    int fp8; /* enum tutti_fp8_encoding */
    int gpu; /* enum tutti_gpu_choice */
    int max_ctas, graph_mixing, graph_register, pull_from, pull_exchange_from, uncached_from, socket_reno_us;
    int cpu_threads, socket_streams;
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
    enum {
        TUTTI_TEXT,
        TUTTI_SECRET,
        TUTTI_SWITCH,
        TUTTI_NUMBER,
        TUTTI_PLUGIN_NUMBER, /* tutti_plugin_range has its range */
        TUTTI_CHOICE,
        TUTTI_ALGORITHM_LIST
    } kind;
    int minimum, maximum;        /* of a number, or of a choice that may be given by its index */
    bool plugin_warns;           /* in place of the core, since a vendor's plugin may take other values */
    const char *const *choices;  /* ends in null */
    const char *const *synonyms; /* pairs of a word and the choice that it means; ends in null */
    const char *form;            /* of text */
};

/* The table ends with an entry that has no name. */
extern const struct tutti_setting tutti_setting_table[];
extern const char *const tutti_cpu_kernel_choices[];

/* Takes a snapshot, and configures the log from it. Only a TUTTI_* value can be wrong enough to fail. On failure there
 * is nothing to free. */
ncclResult_t tutti_settings_load(struct tutti_settings *settings);
void tutti_settings_free(struct tutti_settings *settings);

/* Returns the assignment in force for the name, or null if there is none or its value is empty. */
const struct tutti_assignment *tutti_settings_find(const struct tutti_settings *settings, const char *name);
void tutti_setting_describe_values(const struct tutti_setting *setting, char *text, size_t size);
/* Returns where the snapshot has a setting's number or its choice's index, or null if the setting is text. */
const int *tutti_setting_number(const struct tutti_settings *settings, const struct tutti_setting *setting);
/* Returns the value in force as text, which may be in `digits`, or null if the setting has none. */
const char *tutti_setting_text(const struct tutti_settings *settings, const struct tutti_setting *setting,
                               char digits[TUTTI_DIGITS_BYTES]);
/* Returns NCCL_SOCKET_FAMILY as AF_UNSPEC, AF_INET or AF_INET6. */
int tutti_settings_family(const struct tutti_settings *settings);

/* Parses a value into its field; null gives the default. If it returns false, `remark` completes "NAME=VALUE ...". The
 * field then has what an NCCL_* or RCCL_* value counts as. */
bool tutti_setting_parse(struct tutti_settings *settings, const struct tutti_setting *setting, const char *text,
                         char remark[TUTTI_REMARK_BYTES]);

/* Exports the config files' settings to the environment, where plugins read them. Hold TUTTI_LOCK_ENVIRONMENT. */
void tutti_settings_export(const struct tutti_settings *settings);

/* Sets a bit for each algorithm that a collective may use; null text allows all. Returns false for malformed text.
 * An unknown name gets a warning, and is left out. */
bool tutti_algorithm_list_parse(const char *text, uint16_t allowed[TUTTI_COLLECTIVE_COUNT]);

#endif
