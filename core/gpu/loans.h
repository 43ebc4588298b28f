/* Registered buffers, which peers on the host read in place. A peer maps one in the background when it is first sent
 * from, and unmaps it when it is deregistered. Any thread may call these. */
#ifndef TUTTI_GPU_LOANS_H
#define TUTTI_GPU_LOANS_H

#include "core/gpu/connection.h"

enum tutti_loan_action { TUTTI_LOAN_OFFER, TUTTI_LOAN_ANSWER, TUTTI_LOAN_RECALL };

struct tutti_loan_note {
    uint64_t action, key, id;  /* a key is used again, and an id is not */
    tutti_gpu_address address; /* in an answer: where the allocation is mapped, or 0 */
    hipIpcMemHandle_t handle;
    struct tutti_refusal refusal;
};

/* Memory that is not this GPU's own is passed over. `key` is the registration's handle. */
ncclResult_t tutti_loans_add(struct tutti_gpu *gpu, const void *key, void *start, size_t size);
void tutti_loans_remove(struct tutti_gpu *gpu, const void *key);
void tutti_loans_free(struct tutti_gpu *gpu);

/* A graph would copy at every replay, so a call that is being captured gives its peers a moment to map its buffers. */
void tutti_loans_begin_capture(struct tutti_gpu *gpu);
/* The range as the connection's peer sees it, or 0 if it must be copied, as it must until the peer has mapped it. What
 * a captured launch lends stays mapped until the communicator ends. */
tutti_gpu_address tutti_loans_find(struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn,
                                   tutti_gpu_address start, size_t size, bool captured);
bool tutti_loans_on_note(struct tutti_gpu *gpu, int from, const struct tutti_loan_note *note);

#endif
