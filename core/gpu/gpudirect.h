/* Chooses the network devices for a GPU's traffic, and decides whether they may be given GPU memory (GPUDirect RDMA).
 */
#ifndef TUTTI_GPU_GPUDIRECT_H
#define TUTTI_GPU_GPUDIRECT_H

#include "core/topo/nics.h"

#include <stdbool.h>

struct tutti_gpu;

struct tutti_gpudirect {
    struct tutti_nic_affinity nearest;
    int support; /* the kinds of memory that all the nearest devices take, as NCCL_PTR_* bits */
    bool is_allowed, has_dma_buf;
};

/* Also sets the options of the GPU's connection indices. */
void tutti_gpudirect_choose(struct tutti_gpu *gpu);
/* Call it when the GPU comes to use the network. It says once why data is staged, or what puts GPUDirect at risk. */
void tutti_gpudirect_warn(const struct tutti_gpu *gpu);

#endif
