/* Zero-copy sends: peers on the host read a GPU buffer in place, through a mapping that their IPC threads make.
 *
 * A registered buffer has an export, which a peer imports in the background when it is first sent from. A large
 * captured call's buffer gets one without being registered. Only that capture finds such an export, since the program
 * may free the buffer and get the same address again. */
#ifndef TUTTI_GPU_EXPORTS_H
#define TUTTI_GPU_EXPORTS_H

#include "core/backend/backend.h"
#include "core/gpu/connection.h"
#include "core/gpu/leases.h"

struct tutti_exports {
    struct tutti_handle_cache cache; /* of the registered buffers' exports */
    struct tutti_export_table table;
    struct tutti_leases leases;

    /* The rest is about the captured launch that is being encoded. */
    hipGraph_t graph;
    uint64_t capture;
    struct tutti_capture_record *record; /* null until it is needed */
    struct tutti_captured_send *sends;
    size_t send_count, send_capacity;
    int64_t
        imports_due; /* It waits until then for its peers, or else every replay would copy. 0 until they are asked. */
    bool needs_lease;
};

/* This is the back end's register_buffer. It ignores memory that is not this GPU's own. */
ncclResult_t tutti_exports_add(struct tutti_backend *backend, struct tutti_region *region);
/* Returns a registered region's export, which lasts as long as the region; or null. */
struct tutti_export *tutti_exports_of_region(const struct tutti_gpu *gpu, struct tutti_region *region);
/* These two surround the encoding of a captured launch, which has `blocks` blocks. *lease is 0 if it needs none. The
 * first reads the submitted operations, whose connections must be open, and uses the cache of plans. */
void tutti_exports_begin_capture(struct tutti_gpu *gpu, hipGraph_t graph, uint64_t capture);
ncclResult_t tutti_exports_end_capture(struct tutti_gpu *gpu, uint32_t blocks, tutti_gpu_address *lease);
/* Returns the range's address at the connection's peer; or 0 if the range must be copied, as it must until the peer has
 * imported it. The device must be current. */
tutti_gpu_address tutti_exports_find(const struct tutti_gpu_connection *conn, tutti_gpu_address start, size_t size,
                                     bool captured);
/* This is the control thread's handler for TUTTI_GPU_IPC. */
bool tutti_exports_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size);
/* The proxy calls the first now and then, to have peers unmap what is no longer used, and the second when it stops. */
void tutti_exports_collect(struct tutti_gpu *gpu);
void tutti_exports_stop(struct tutti_gpu *gpu);

#endif
