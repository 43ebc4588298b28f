/* Registers memory with a device. Connections that register the same range with the same rights share the registration,
 * so that it counts once against the memlock limit. A dma-buf is known by its range too, since each export of a range
 * is another file. No registration outlives its last deregMr, so none can go stale. */
#ifndef TUTTI_NET_IB_MEMORY_H
#define TUTTI_NET_IB_MEMORY_H

#include "plugins/net-ib/device.h"

struct ib_region {
    char *start;
    size_t size;
    int type, access, users; /* access is what was asked for */
    bool is_dma_buf, shared;
    struct ibv_mr *mr; /* null for an empty range */
};

struct ib_memory_text {
    char text[128];
};

/* Returns a text to append to an error's, which names the memlock limit if that may be the cause. */
struct ib_memory_text ib_memlock_hint(int error);

/* These have the ABI's signatures. A descriptor of -1 means that there is no dma-buf. */
ncclResult_t ib_register_dma_buf(void *comm, void *data, size_t size, int type, uint64_t offset, int fd,
                                 void **mhandle);
ncclResult_t ib_register(void *comm, void *data, size_t size, int type, void **mhandle);
ncclResult_t ib_deregister(void *comm, void *mhandle);

#endif
