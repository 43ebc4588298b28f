#include "plugins/net-ofi/memory.h"

#include "plugins/net-ofi/gpu.h"
#include "plugins/net-ofi/newer_api.h"

#include <rdma/fi_endpoint.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A dma-buf is known by its range too, since each export of a range is another file. */
static int compare_regions(const void *first, const void *second) {
    const struct ofi_memory *a = first, *b = second;
    const uint64_t keys[2][5] = {{(uintptr_t)a->start, a->size, a->access, a->on_gpu, a->is_dma_buf},
                                 {(uintptr_t)b->start, b->size, b->access, b->on_gpu, b->is_dma_buf}};
    return memcmp(keys[0], keys[1], sizeof *keys);
}

/* Returns libfabric's error. */
static int close_region(struct ofi_region *region) {
    int error = region->mr ? fi_close(&region->mr->fid) : 0;
    if (region->link && (*region->link = region->next))
        region->next->link = region->link;
    region->mr = NULL;
    region->link = NULL;
    return error;
}

void ofi_regions_unbind(struct ofi_endpoint *endpoint) {
    while (endpoint->bound)
        close_region(endpoint->bound);
}

static int register_with_provider(struct ofi_endpoint *endpoint, const struct ofi_memory *memory, struct fid_mr **mr) {
    struct iovec range = {memory->start, memory->size};
    struct ofi_mr_dmabuf dma_buf = {memory->fd, memory->offset, memory->size, memory->start - memory->offset};
    struct ofi_mr_attr wanted = {.known = {.mr_iov = memory->is_dma_buf ? (void *)&dma_buf : &range,
                                           .iov_count = 1,
                                           .access = memory->access,
                                           .requested_key = ++endpoint->last_key,
                                           .iface = memory->on_gpu ? endpoint->device->gpu_kind : FI_HMEM_SYSTEM}};
    /* ROCr's member of this union is an int too, which older headers lack. */
    if (memory->on_gpu)
        wanted.known.device.cuda = ofi_gpu_index(wanted.known.iface, memory->start);
    return fi_mr_regattr(endpoint->domain, &wanted.known, memory->is_dma_buf ? OFI_MR_DMABUF : 0, mr);
}

static int open_region(struct ofi_endpoint *endpoint, struct ofi_region *region) {
    struct fid_mr *mr = NULL;
    int error = register_with_provider(endpoint, &region->memory, &mr);
    region->mr = error ? NULL : mr;
    if (error || !(endpoint->device->info->domain_attr->mr_mode & FI_MR_ENDPOINT))
        return error;
    if ((region->next = endpoint->bound))
        region->next->link = &region->next;
    region->link = &endpoint->bound;
    endpoint->bound = region;
    error = fi_mr_bind(mr, &endpoint->ep->fid, 0);
    return error ? error : fi_mr_enable(mr);
}

/* Returns libfabric's error. */
static int find_or_add_region(struct ofi_endpoint *endpoint, const struct ofi_memory *memory,
                              struct ofi_region **found) {
    struct ofi_region *const *shared = (struct ofi_region *const *)tfind(memory, &endpoint->regions, compare_regions);
    struct ofi_region *region = shared ? *shared : malloc(sizeof *region);
    int error = region ? 0 : -FI_ENOMEM;
    if (region && !shared) {
        *region = (struct ofi_region){.memory = *memory};
        error = open_region(endpoint, region);
        if (!error && !tsearch(region, &endpoint->regions, compare_regions))
            error = -FI_ENOMEM;
        if (error) {
            close_region(region);
            free(region);
        }
    }
    if (!error) {
        region->users++;
        *found = region;
    }
    return error;
}

ncclResult_t ofi_region_get(struct ofi_endpoint *endpoint, struct ofi_memory memory, struct ofi_region **registered) {
    const struct ofi_device *device = endpoint->device;
    const char *kind = memory.is_dma_buf ? "a dma-buf" : memory.on_gpu ? "GPU memory" : "host memory";
    int needed = memory.is_dma_buf ? NCCL_PTR_DMABUF : memory.on_gpu ? NCCL_PTR_CUDA : NCCL_PTR_HOST;
    char action[64];
    *registered = NULL;
    snprintf(action, sizeof action, "register %zu bytes of %s", memory.size, kind);
    if (!(device->properties.ptrSupport & needed))
        return ofi_fail(endpoint, ncclInvalidArgument, action, FI_EOPNOTSUPP);
    if (!memory.size || (!memory.on_gpu && !(device->info->domain_attr->mr_mode & FI_MR_LOCAL) &&
                         ofi_provider_only_copies(device->info)))
        return ncclSuccess;
    int error = endpoint->ep ? find_or_add_region(endpoint, &memory, registered) : -FI_ESHUTDOWN;
    return error ? ofi_fail(endpoint, ncclSystemError, action, error) : ncclSuccess;
}

static ncclResult_t close_if_unused(const struct ofi_endpoint *endpoint, struct ofi_region *region) {
    if (region->users || region->holds)
        return ncclSuccess;
    int error = close_region(region);
    free(region);
    return error ? ofi_fail(endpoint, ncclSystemError, "deregister memory", error) : ncclSuccess;
}

ncclResult_t ofi_region_put(struct ofi_endpoint *endpoint, struct ofi_region *region) {
    if (!region || --region->users)
        return ncclSuccess;
    tdelete(region, &endpoint->regions, compare_regions);
    return close_if_unused(endpoint, region);
}

void *ofi_region_descriptor(const struct ofi_region *region) {
    return region && region->mr ? fi_mr_desc(region->mr) : NULL;
}

void ofi_region_hold(struct ofi_region *region) {
    region->holds++;
}

void ofi_region_drop_hold(struct ofi_endpoint *endpoint, struct ofi_region *region) {
    region->holds--;
    close_if_unused(endpoint, region);
}
