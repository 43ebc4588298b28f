/* Registers memory with an endpoint, whose lock the caller holds. The endpoint's connections share a registration of
 * the same range with the same rights. None is shared after its last deregMr, so none can go stale. */
#ifndef TUTTI_NET_OFI_MEMORY_H
#define TUTTI_NET_OFI_MEMORY_H

#include "plugins/net-ofi/endpoint.h"

struct ofi_memory {
    char *start;
    size_t size;
    uint64_t access; /* libfabric's */
    bool on_gpu, is_dma_buf;
    int fd; /* these two are a dma-buf's, and hold only during its registration */
    uint64_t offset;
};

struct ofi_region {
    struct ofi_memory memory;
    struct ofi_region *next, **link; /* among those that are bound to the endpoint; link is null for any other */
    struct fid_mr *mr;               /* null once breaking off has closed it */
    int users, holds;
};

/* *registered is null where the provider needs none. */
ncclResult_t ofi_region_get(struct ofi_endpoint *endpoint, struct ofi_memory memory, struct ofi_region **registered);
/* The region may be null. */
ncclResult_t ofi_region_put(struct ofi_endpoint *endpoint, struct ofi_region *region);
void *ofi_region_descriptor(const struct ofi_region *region);
/* A hold keeps a region open, after its last user has gone, for requests that are still posted. */
void ofi_region_hold(struct ofi_region *region);
void ofi_region_drop_hold(struct ofi_endpoint *endpoint, struct ofi_region *region);
/* An endpoint refuses to close while a registration is bound to it. */
void ofi_regions_unbind(struct ofi_endpoint *endpoint);

#endif
