/* Checks that the Linux kernel is set up for GPUDirect. These are RCCL's conditions; NCCL has none on NVIDIA's GPUs. */
#ifndef TUTTI_GPU_DIRECT_SUPPORT_H
#define TUTTI_GPU_DIRECT_SUPPORT_H

#include "core/gpu/runtime/device.h"
#include "core/util/settings.h"

/* Returns the reason why GPU memory is not exported as a dma-buf, or null if it is. */
const char *tutti_gpu_dma_buf_obstacle(const struct tutti_settings *settings);
/* Warns once of each Linux setting under which GPUDirect is known to be unstable or slow. */
void tutti_gpu_warn_about_kernel(const struct tutti_device *device);

#endif
