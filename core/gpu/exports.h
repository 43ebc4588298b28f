/* Zero-copy sends from registered GPU buffers: peers on the host read such a buffer in place, through an IPC mapping.
 *
 * Registering a buffer exports it. A peer's IPC thread imports it in the background when it is first sent from, and
 * unmaps it when it is deregistered. The export and each peer's import are handles in the communicator's registry. */
#ifndef TUTTI_GPU_EXPORTS_H
#define TUTTI_GPU_EXPORTS_H

#include "core/backend/backend.h"
#include "core/gpu/connection.h"

enum tutti_ipc_action { TUTTI_IPC_IMPORT, TUTTI_IPC_ANSWER, TUTTI_IPC_UNMAP };

struct tutti_ipc_note {
    uint64_t action;
    const void *region; /* at the exporter. The address may be used again, but the id is not. */
    uint64_t id;
    tutti_gpu_address address; /* in an answer: where the allocation is mapped, or 0 */
    hipIpcMemHandle_t handle;
    struct tutti_refusal refusal;
};

struct tutti_exports {
    struct tutti_handle_cache cache;
    /* A call that is being captured waits until this time for its peers' imports, or else every replay would copy. */
    int64_t imports_due;
};

/* This is the back end's register_buffer. It ignores memory that is not this GPU's own. */
ncclResult_t tutti_exports_add(struct tutti_backend *backend, struct tutti_region *region);
/* These two surround the encoding of a captured launch, which has `blocks` blocks. *lease is 0 if it needs none. */
void tutti_exports_begin_capture(struct tutti_gpu *gpu, hipGraph_t graph, uint64_t capture);
ncclResult_t tutti_exports_end_capture(struct tutti_gpu *gpu, uint32_t blocks, tutti_gpu_address *lease);
/* Returns the range's address at the connection's peer; or 0 if the range must be copied, as it must until the peer has
 * imported it. A mapping that a captured launch uses stays until the communicator ends. */
tutti_gpu_address tutti_exports_find(const struct tutti_gpu_connection *conn, tutti_gpu_address start, size_t size,
                                     bool captured);
/* This is the control thread's handler for TUTTI_GPU_IPC. */
bool tutti_exports_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size);

#endif
