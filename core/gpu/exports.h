/* Registered buffers, which peers on the host read in place. A peer maps one in the background when it is first sent
 * from, and unmaps it when it is deregistered. Any thread may call these. */
#ifndef TUTTI_GPU_EXPORTS_H
#define TUTTI_GPU_EXPORTS_H

#include "core/gpu/connection.h"

enum tutti_ipc_action { TUTTI_IPC_IMPORT, TUTTI_IPC_ANSWER, TUTTI_IPC_UNMAP };

struct tutti_ipc_note {
    uint64_t action, key, id;  /* a key is used again, and an id is not */
    tutti_gpu_address address; /* in an answer: where the allocation is mapped, or 0 */
    hipIpcMemHandle_t handle;
    struct tutti_refusal refusal;
};

/* Memory that is not this GPU's own is passed over. `key` is the registration's handle. */
ncclResult_t tutti_exports_add(struct tutti_gpu *gpu, const void *key, void *start, size_t size);
void tutti_exports_remove(struct tutti_gpu *gpu, const void *key);
void tutti_exports_free(struct tutti_gpu *gpu);

/* A graph would copy at every replay, so a call that is being captured gives its peers a moment to map its buffers. */
void tutti_exports_begin_capture(struct tutti_gpu *gpu);
/* The range as the connection's peer sees it, or 0 if it must be copied, as it must until the peer has mapped it. What
 * a captured launch lends stays mapped until the communicator ends. */
tutti_gpu_address tutti_exports_find(struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn,
                                     tutti_gpu_address start, size_t size, bool captured);
bool tutti_exports_on_note(struct tutti_gpu *gpu, int from, const struct tutti_ipc_note *note);

#endif
