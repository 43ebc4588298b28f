/* Chooses the NICs for a GPU's traffic, and decides whether they may access GPU memory directly (GPUDirect RDMA).
 * Otherwise the data is staged in pinned host memory. */
#ifndef TUTTI_GPU_GPUDIRECT_H
#define TUTTI_GPU_GPUDIRECT_H

#include "core/topo/nics.h"

#include <stdbool.h>

struct tutti_gpu;

struct tutti_gpudirect {
    struct tutti_nic_affinity nearest;
    uint32_t rails; /* of the nearest devices */
    int support;    /* the kinds of memory that all the nearest devices take, as NCCL_PTR_* bits */
    bool is_allowed, has_dma_buf;
};

/* Fills in gpu->gpudirect. */
void tutti_gpudirect_choose(struct tutti_gpu *gpu);
/* Call it when the GPU starts to use the network. It warns once of why data is staged, or of a risk to GPUDirect. */
void tutti_gpudirect_warn(const struct tutti_gpu *gpu);

#endif
