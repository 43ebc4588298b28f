/* An export is GPU memory that peers on the host may map: one allocation, or a run of VMM allocations. It keeps track
 * of the peers that have been asked to, and tells them to unmap it once its last user has let go.
 *
 * A user is a registration, a capture, or a launch that is being encoded. */
#ifndef TUTTI_GPU_EXPORTED_MEMORY_H
#define TUTTI_GPU_EXPORTED_MEMORY_H

#include "core/gpu/imports.h"
#include "core/util/range_tree.h"

#include <stdatomic.h>

struct tutti_gpu;

struct tutti_export {
    struct tutti_range_node range; /* for the capture that made it. It is first, so that it leads to the export. */
    struct tutti_gpu *gpu;
    uint64_t id;
    char *base;
    size_t size;
    bool is_vmm, is_registered;
    hipIpcMemHandle_t ipc;
    struct tutti_refusal refusal; /* why it cannot be mapped */
    atomic_size_t users;
    /* The thread that launches writes these three. The mappings stay until the launch with that ticket has finished. */
    uint64_t last_ticket, last_capture;
    bool is_reported;                       /* the refusal */
    SLIST_HEAD(, tutti_importer) importers; /* this and the next are under the table's lock */
    SLIST_ENTRY(tutti_export) node;
};

/* A rank's exports. It starts as zeros. */
struct tutti_export_table {
    pthread_mutex_t lock;
    void *by_id;
    SLIST_HEAD(tutti_export_list, tutti_export) unused;
    uint64_t last_id;
    bool *is_late; /* by rank. A peer that has missed a deadline is neither asked nor awaited until it has answered. */
    uint64_t last_descriptor; /* of the thread that launches */
};

/* Makes an export that covers the range, or has a refusal. The caller is its user. Returns null if memory ran out. */
struct tutti_export *tutti_export_create(struct tutti_gpu *gpu, tutti_gpu_address start, size_t size,
                                         bool is_registered);
void tutti_export_release(struct tutti_export *export);

/* Returns false if the peer can read the memory at its own address. */
bool tutti_export_needs_mapping(const struct tutti_export *export, int rank);
/* Asks the peer to map it, unless that has been done or is of no use. This and tutti_export_create need the device to
 * be current. */
void tutti_export_offer(struct tutti_export *export, int rank);
/* Returns where the peer reads the export's base, or 0. It waits for the peer's answer until `due`, unless that is 0.
 */
tutti_gpu_address tutti_export_locate(struct tutti_export *export, int rank, int64_t due);

void tutti_export_table_take_answer(struct tutti_export_table *table, int rank, const struct tutti_ipc_note *answer);
/* Ends the unused exports whose launches have finished; or all unused ones, if the back end has stopped. */
void tutti_export_table_collect(struct tutti_gpu *gpu);
/* This is for a back end that has stopped. Exports may still be released. */
void tutti_export_table_stop(struct tutti_gpu *gpu);

#endif
