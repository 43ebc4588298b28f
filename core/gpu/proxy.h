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

#endif
