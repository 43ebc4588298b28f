/* Keeps the exports that a graph's launches use, until no launch can read through them any more.
 *
 * The end of a graph is only a hint (graph_watch.h), so each such launch has a lease (kernels/hip/memory.h). When the
 * graph has ended its leases are revoked, and once no block holds one its exports are released. The leases' memory is
 * never used again, since a launch may come at any time. */
#ifndef TUTTI_GPU_LEASES_H
#define TUTTI_GPU_LEASES_H

#include "core/gpu/exported_memory.h"
#include "core/gpu/graph_watch.h"
#include "core/gpu/resources.h"

/* A rank's record of one capture. Until its graph has ended, only the thread that launches touches it. */
struct tutti_capture_record {
    LIST_ENTRY(tutti_capture_record) node;
    uint64_t capture;
    struct tutti_graph_watch *watch; /* null if the runtime cannot tell. The record then lasts to the end. */
    struct tutti_range_tree own;     /* the exports that were made for this capture alone */
    struct tutti_export **exports;
    struct tutti_lease_place *leases;
    size_t export_count, export_capacity, lease_count, lease_capacity;
};

/* It starts as zeros. */
struct tutti_leases {
    pthread_mutex_t lock; /* guards the next three */
    LIST_HEAD(, tutti_capture_record)
    alive, revoked;                  /* the first by falling capture, so that the open ones come early */
    uint64_t ended_watches;          /* as of the last search */
    struct tutti_gpu_memory *memory; /* pinned, and filled from the start */
    size_t used;
};

/* Finds or adds the capture's record. Returns null if memory ran out. The graph's device must be current. */
struct tutti_capture_record *tutti_leases_find(struct tutti_leases *leases, hipGraph_t graph, uint64_t capture);
/* Makes the capture a user of the export. Returns false if memory ran out. */
bool tutti_capture_record_hold(struct tutti_capture_record *record, struct tutti_export *export);
/* Makes a lease for a launch of so many blocks, and gives its address on the GPU. */
ncclResult_t tutti_leases_add(struct tutti_leases *leases, struct tutti_capture_record *record,
                              struct tutti_resources *resources, uint32_t blocks, tutti_gpu_address *address);
/* Releases what it can of the graphs that have ended. Any thread may call it, and it does not call the runtime. */
void tutti_leases_collect(struct tutti_leases *leases);
/* Releases everything. This is for a back end that has stopped. */
void tutti_leases_clear(struct tutti_leases *leases);

#endif
