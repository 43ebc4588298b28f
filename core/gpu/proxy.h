/* The proxy thread. It is the far end of the kernels' links to the network, and it listens to what kernels report. */
#ifndef TUTTI_GPU_PROXY_H
#define TUTTI_GPU_PROXY_H

#include "core/gpu/connection.h"

struct tutti_proxy;

ncclResult_t tutti_proxy_start(struct tutti_gpu *gpu);
/* Work is on its way, so the proxy had better not sleep. A call from an exit handler is a call like any other. */
void tutti_proxy_note_call(struct tutti_proxy *proxy);
/* Waits until what the kernels have handed over is sent, or for a failure. */
void tutti_proxy_drain(struct tutti_gpu *gpu, int64_t deadline);
void tutti_proxy_stop(struct tutti_gpu *gpu);

/* reports.c: turns the kernels' reports into waits in the call log, or into a failure. Gives the start of the longest
 * wait, or TUTTI_NEVER. */
int64_t tutti_gpu_read_reports(struct tutti_gpu *gpu);

#endif
