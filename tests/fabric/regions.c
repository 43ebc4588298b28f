/* The model plugin's registrations. */
#include "tests/fabric/plugin.h"

#include <pthread.h>
#include <stdlib.h>

struct region {
    struct region *next;
    const struct model_end *owner;
    uintptr_t start, end;
    bool is_on_gpu;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct region *regions; /* in the order of their starts */

static int64_t count_distinct_bytes(void) {
    uintptr_t bytes = 0, reached = 0;
    for (const struct region *region = regions; region; region = region->next) {
        if (region->end <= reached)
            continue;
        bytes += region->end - (region->start > reached ? region->start : reached);
        reached = region->end;
    }
    return (int64_t)bytes;
}

ncclResult_t model_register(void *comm, void *data, size_t size, int type, void **handle) {
    bool is_on_gpu = model.bus_address && model.bus_address(data);
    if (type != (is_on_gpu ? NCCL_PTR_CUDA : NCCL_PTR_HOST))
        return MODEL_FAIL(ncclInvalidArgument, "the memory at %p is not of type %d", data, type);
    struct region *region = malloc(sizeof *region), **place = &regions;
    if (!region)
        return MODEL_FAIL(ncclSystemError, "out of memory for a registration");
    pthread_mutex_lock(&lock);
    while (*place && (*place)->start < (uintptr_t)data)
        place = &(*place)->next;
    *region = (struct region){*place, comm, (uintptr_t)data, (uintptr_t)data + size, is_on_gpu};
    *place = region;
    model_raise(&model.process->most_registered, count_distinct_bytes());
    pthread_mutex_unlock(&lock);
    *handle = region;
    return ncclSuccess;
}

ncclResult_t model_deregister(void *comm, void *handle) {
    struct region **place = &regions;
    pthread_mutex_lock(&lock);
    while (*place && *place != handle)
        place = &(*place)->next;
    struct region *found = *place;
    if (found)
        *place = found->next;
    pthread_mutex_unlock(&lock);
    if (!found)
        return MODEL_FAIL(ncclInternalError, "%p is not a registration", handle);
    free(found);
    return ncclSuccess;
}

ncclResult_t model_locate(const struct model_end *end, const void *handle, void *data, size_t size, void **address) {
    const struct region *region = handle;
    uintptr_t start = (uintptr_t)data;
    if (size && !(region && region->owner == end && region->start <= start && start + size <= region->end))
        return MODEL_FAIL(ncclInternalError, "the %zu bytes at %p are not registered with this connection", size, data);
    *address = size && region->is_on_gpu ? model.bus_address(data) : data;
    return ncclSuccess;
}
