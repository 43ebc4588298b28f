/* The proxy thread runs the jobs of launches that use the network, as NCCL's does. It also reads what kernels report
 * about their waits and failures. Each communicator has one, once its GPU back end has started. */
#ifndef TUTTI_GPU_PROXY_H
#define TUTTI_GPU_PROXY_H

#include "core/gpu/job.h"

struct tutti_proxy;

ncclResult_t tutti_proxy_start(struct tutti_gpu *gpu);
/* The proxy takes the job over, and stays awake until a kernel has run it, or until its graph has ended. */
void tutti_proxy_add_job(struct tutti_gpu *gpu, struct tutti_job *job);
/* A job may outlast its kernel by a moment. */
bool tutti_proxy_is_idle(const struct tutti_proxy *proxy);
/* Ends the proxy's sleep after a suspension. Its next job sees all that the caller has written. */
void tutti_proxy_wake(struct tutti_gpu *gpu);
/* Tells the proxy of a launch. A call from an exit handler is not cut short by the exit. */
void tutti_proxy_note_call(struct tutti_proxy *proxy);

void tutti_proxy_stop(struct tutti_gpu *gpu);

/* Turns the kernels' reports into waits in the call log, or into a failure (reports.c). Returns the time at which the
 * longest wait began, or TUTTI_NEVER. */
int64_t tutti_gpu_read_reports(struct tutti_gpu *gpu);
/* Lists a kernel's wait if it has become long, and its peer is not listed yet. */
void tutti_gpu_add_long_wait(struct tutti_waits *waits, struct tutti_call_entry entry, int64_t since);

#endif
