/* Which network devices are nearest to a GPU in the PCI tree. */
#ifndef TUTTI_GPU_GPUDIRECT_H
#define TUTTI_GPU_GPUDIRECT_H

#include "core/gpu/gpu.h"

/* Sets the links' devices for GPU traffic, and whether those may be given GPU memory. */
void tutti_gpu_choose_network_devices(struct tutti_gpu *gpu);
/* For when the GPU comes to use the network: says once why its data is staged, or what puts GPUDirect at risk. */
void tutti_gpu_warn_about_network(const struct tutti_gpu *gpu);

#endif
