#include "plugins/net-ib/memory.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-ib/connection.h"

#include <errno.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

struct ib_memory_text ib_memlock_hint(int error) {
    struct ib_memory_text hint = {""};
    struct rlimit limit;
    if ((error != ENOMEM && error != EPERM && error != EAGAIN) || getrlimit(RLIMIT_MEMLOCK, &limit) != 0)
        return hint;
    if (limit.rlim_cur == RLIM_INFINITY)
        snprintf(hint.text, sizeof hint.text, ". The memlock limit is not the cause: there is none");
    else
        snprintf(hint.text, sizeof hint.text, ". The memlock limit is %llu bytes: raise it with `ulimit -l unlimited`",
                 (unsigned long long)limit.rlim_cur);
    return hint;
}

/* A read need not wait for writes that have relaxed ordering, so the flush could return before the data is on the GPU.
 * RCCL puts a strictly ordered write to a GPU buffer of its own in between. A plugin has no such buffer, so here the
 * data's own writes are strictly ordered. */
static int choose_access(const struct ib_connection *connection, int type) {
    bool is_flushed = !connection->sends && type != NCCL_PTR_HOST;
    bool relaxed = connection->settings.relaxed_ordering && !(is_flushed && connection->settings.strict_gpu_receives);
    /* Senders ask for local writes too: pages that are pinned only for reading can be left behind by copy-on-write.
     * The library drops relaxed ordering where it is not to be had. */
    return IBV_ACCESS_LOCAL_WRITE | (connection->sends ? 0 : IBV_ACCESS_REMOTE_WRITE) |
           (is_flushed ? IBV_ACCESS_REMOTE_READ : 0) | (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

static int compare_regions(const void *first, const void *second) {
    const struct ib_region *a = first, *b = second;
    if (a->start != b->start)
        return (uintptr_t)a->start < (uintptr_t)b->start ? -1 : 1;
    if (a->size != b->size)
        return a->size < b->size ? -1 : 1;
    if (a->is_dma_buf != b->is_dma_buf)
        return a->is_dma_buf - b->is_dma_buf;
    return a->type != b->type ? a->type - b->type : a->access - b->access;
}

static struct ibv_mr *pin(struct ibv_pd *domain, const struct ib_region *region, int access, uint64_t offset, int fd) {
    if (fd >= 0)
        return ibv_reg_dmabuf_mr(domain, offset, region->size, (uintptr_t)region->start, fd, access);
    return ibv_reg_mr_iova2(domain, region->start, region->size, (uintptr_t)region->start, (unsigned)access);
}

static ncclResult_t add_region(const struct ib_connection *connection, struct ib_region wanted, uint64_t offset, int fd,
                               struct ib_region **added) {
    struct ib_device *device = connection->device;
    struct ib_region *region = malloc(sizeof *region);
    if (!region)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a registration");
    *region = wanted;
    region->mr = region->size ? pin(device->domain, region, wanted.access, offset, fd) : NULL;
    /* What is only sent may be read-only. */
    if (region->size && !region->mr && errno == EFAULT && connection->sends)
        region->mr = pin(device->domain, region, wanted.access & ~IBV_ACCESS_LOCAL_WRITE, offset, fd);
    if (region->size && !region->mr) {
        int error = errno;
        free(region);
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot register %zu bytes of %s with %s: %s%s", wanted.size,
                                 fd >= 0                        ? "a dma-buf"
                                 : wanted.type == NCCL_PTR_HOST ? "host memory"
                                                                : "GPU memory",
                                 device->name, tutti_errno_text(error), ib_memlock_hint(error).text);
    }
    region->shared = tsearch(region, &device->regions, compare_regions) != NULL;
    *added = region;
    return ncclSuccess;
}

ncclResult_t ib_register_dma_buf(void *comm, void *data, size_t size, int type, uint64_t offset, int fd,
                                 void **mhandle) {
    const struct ib_connection *connection = comm;
    struct ib_device *device = connection->device;
    struct ib_region wanted = {
        .start = data, .size = size, .type = type, .access = choose_access(connection, type), .is_dma_buf = fd >= 0};
    pthread_mutex_lock(&device->regions_lock);
    struct ib_region *const *found = (struct ib_region *const *)tfind(&wanted, &device->regions, compare_regions);
    struct ib_region *region = found ? *found : NULL;
    ncclResult_t result = region ? ncclSuccess : add_region(connection, wanted, offset, fd, &region);
    if (!result) {
        region->users++;
        *mhandle = region;
    }
    pthread_mutex_unlock(&device->regions_lock);
    return result;
}

ncclResult_t ib_register(void *comm, void *data, size_t size, int type, void **mhandle) {
    return ib_register_dma_buf(comm, data, size, type, 0, -1, mhandle);
}

ncclResult_t ib_deregister(void *comm, void *mhandle) {
    struct ib_device *device = ((struct ib_connection *)comm)->device;
    struct ib_region *region = mhandle;
    int error = 0;
    pthread_mutex_lock(&device->regions_lock);
    if (region && !--region->users) {
        if (region->shared)
            tdelete(region, &device->regions, compare_regions);
        error = region->mr ? ibv_dereg_mr(region->mr) : 0;
        free(region);
    }
    pthread_mutex_unlock(&device->regions_lock);
    return error ? TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot deregister memory from %s: %s", device->name,
                                     tutti_errno_text(error))
                 : ncclSuccess;
}
