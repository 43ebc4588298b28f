/* A communicator's options are the fields of ncclConfig_t and tuttiOptions_t that Tutti uses. Each communicator has its
 * own copy, and a child starts from its parent's. */
#ifndef TUTTI_COMM_OPTIONS_H
#define TUTTI_COMM_OPTIONS_H

#include "core/bootstrap/protocol.h"
#include "core/util/settings.h"

#include <tutti.h>
#include <tutti/net.h>

/* These are the steps of an all-gather through the KVS. In the last, rank 0 waits until all have read the result. */
enum { TUTTI_ALL_GATHER_PUT, TUTTI_ALL_GATHER_COLLECT, TUTTI_ALL_GATHER_GET, TUTTI_ALL_GATHER_LINGER };

/* The communicator calls ras/ through this table. ras/ is the higher layer, so the API passes the table down. */
struct tutti_ras_table {
    ncclResult_t (*attach)(ncclComm_t comm); /* sets comm->ras, which the communicator frees in the end */
    void (*close)(ncclComm_t comm);
    /* Takes one step of an in-place all-gather. Aborting `child`, which may be null, ends a wait. */
    ncclResult_t (*all_gather)(ncclComm_t comm, ncclComm_t child, uint32_t generation, int step, void *items,
                               size_t item_size);
    /* The leader puts *root, and any other rank waits for it. */
    ncclResult_t (*share_root)(ncclComm_t comm, ncclComm_t child, uint32_t generation, int leader,
                               struct tutti_contact *root);
};

struct tutti_options {
    const struct tutti_ras_table *ras;
    bool blocking;
    int traffic_class;
    int max_ctas; /* 0 if not given */
    int timeout;  /* -1 if not given */
    int job_rank; /* what the rank claims as its number in the job, or -1 */
    bool has_parent;
    int thread; /* the one that made the communicator or its oldest ancestor; 0 until then */
    bool host_only, always_blocks;
    bool forgoes_graph_mixing;        /* the program has promised not to mix graphs with other calls */
    int rma_contexts, rma_signals;    /* for one-sided calls */
    char net_name[64], comm_name[64]; /* empty if not given */
};

static inline struct tutti_options tutti_default_options(const struct tutti_ras_table *ras) {
    return (struct tutti_options){ras,
                                  .blocking = true,
                                  .traffic_class = NCCL_NET_TRAFFIC_CLASS_UNDEF,
                                  .timeout = -1,
                                  .job_rank = TUTTI_NO_RANK,
                                  .rma_contexts = 1,
                                  .rma_signals = 1};
}

/* These check a struct of any version, and copy its fields. If `given` is null, the options stay as they are. */
ncclResult_t tutti_options_read(const ncclConfig_t *given, struct tutti_options *options);
ncclResult_t tutti_options_read_own(const tuttiOptions_t *given, struct tutti_options *options);
/* Applies the options that take the place of a setting. */
void tutti_options_override(const struct tutti_options *options, struct tutti_settings *settings);

#endif
