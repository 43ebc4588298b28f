/* The proxy thread moves frames between the kernels and the network, as NCCL's does. It also reads what kernels report
 * about their waits and failures. Each communicator has one, once its GPU back end has started. */
#ifndef TUTTI_GPU_PROXY_H
#define TUTTI_GPU_PROXY_H

#include "core/gpu/connection.h"

struct tutti_proxy;

ncclResult_t tutti_proxy_start(struct tutti_gpu *gpu);
/* Tells the proxy of a launch, so that it stops sleeping. A call from an exit handler is not cut short by the exit. */
void tutti_proxy_note_call(struct tutti_proxy *proxy);
/* Waits until the frames that the kernels have handed over are sent, or for a failure or the deadline. */
void tutti_proxy_drain(struct tutti_gpu *gpu, int64_t deadline);
void tutti_proxy_stop(struct tutti_gpu *gpu);

/* Turns the kernels' reports into waits in the call log, or into a failure (reports.c). Returns the time at which the
 * longest wait began, or TUTTI_NEVER. */
int64_t tutti_gpu_read_reports(struct tutti_gpu *gpu);

/* stalls.c avoids deadlock when ranks all send before they receive. A kernel runs until its frames are sent, and a
 * network may not send a frame before its receive is posted. So the sender's proxy reports a stalled frame in a control
 * message, and the receiver's proxy receives the frame early, into a free slot. If there is no free slot and the
 * receiver's own kernels are waiting, its proxy replies so, and the sender's kernel ends with its messages still
 * queued. */

/* The proxy calls the first when it begins a send, and the second whenever the send has made no progress. */
void tutti_stalls_begin_send(struct tutti_relay *relay);
void tutti_stalls_check_send(const struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel);
/* The proxy calls this while the kernel wants no frame. Returns true, and sets *header, if the next frame is to be
 * received early. */
bool tutti_stalls_take_frame(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t channel,
                             struct tutti_gpu_header *header);
/* Any proxy in the process calls this while its kernels have been waiting for long. */
void tutti_stalls_note_waiting_kernels(int64_t now);

/* This is the control thread's handler for TUTTI_GPU_STALL. */
bool tutti_stalls_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size);

#endif
