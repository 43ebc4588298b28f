/* A kernel stays until its frames are sent, and a network may not send before the receive has begun. So that ranks can
 * still all send first, the sender's proxy tells of a frame that has stalled, and the receiver's takes it into a free
 * slot. If it has none, and its own kernels are waiting, it says so, and the sender's kernel ends with its messages
 * unsent. */
#ifndef TUTTI_GPU_STALLS_H
#define TUTTI_GPU_STALLS_H

#include "core/gpu/connection.h"

/* For the proxy, of a send: it has begun; and it has been polled in vain. */
void tutti_stalls_begin_send(struct tutti_relay *relay);
void tutti_stalls_heed_send(const struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel);
/* For the proxy, while the kernel wants no frame. True, with the header, if the next one is to be received all the
 * same. */
bool tutti_stalls_take_frame(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel,
                             struct tutti_gpu_header *header);
/* For any proxy whose kernels have long been waiting. */
void tutti_stalls_note_waiting_kernels(int64_t now);

/* The control thread's handler for TUTTI_GPU_STALL. */
bool tutti_stalls_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size);

#endif
