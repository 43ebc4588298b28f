#include "core/comm/resources.h"

#include "core/gpu/backend.h"
#include "core/host/backend.h"

#include <search.h>

ncclResult_t tutti_buffer_allocate(size_t size, bool prefers_gpu, void **start) {
    *start = NULL;
    ncclResult_t result = size && prefers_gpu && tutti_gpu_backend.allocate_buffer
                              ? tutti_gpu_backend.allocate_buffer(size, start)
                              : ncclSuccess;
    return result || *start || !size ? result : tutti_host_backend.allocate_buffer(size, start);
}

ncclResult_t tutti_buffer_free(void *start) {
    bool is_known = false;
    ncclResult_t result = tutti_host_backend.free_buffer(start, &is_known);
    if (!is_known && tutti_gpu_backend.free_buffer)
        result = tutti_gpu_backend.free_buffer(start, &is_known);
    return is_known ? result
                    : TUTTI_FAIL(ncclInvalidArgument,
                                 "ncclMemFree: %p did not come from ncclMemAlloc, or is freed already", start);
}

ncclResult_t tutti_comm_register(ncclComm_t comm, void *start, size_t size, void **handle) {
    struct tutti_region *region = malloc(sizeof *region);
    pthread_mutex_lock(&comm->registry.lock);
    bool listed = region && tutti_registry_add(&comm->registry, region, start, size);
    pthread_mutex_unlock(&comm->registry.lock);
    if (!listed) {
        free(region);
        return TUTTI_OUT_OF_MEMORY("a registration");
    }
    ncclResult_t result = TUTTI_ON_GPU(comm, register_buffer, region);
    if (result)
        tutti_comm_deregister(comm, region);
    else
        *handle = region;
    return result;
}

bool tutti_comm_deregister(ncclComm_t comm, void *handle) {
    pthread_mutex_lock(&comm->registry.lock);
    bool known = tutti_registry_has(&comm->registry, handle);
    if (known) {
        tutti_registry_remove(&comm->registry, handle);
        free(handle);
    }
    pthread_mutex_unlock(&comm->registry.lock);
    return known;
}

static int compare_ids(const void *first, const void *second) {
    const struct tutti_operator *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

ncclResult_t tutti_operator_add(ncclComm_t comm, struct tutti_operator *sum) {
    static atomic_uint created;
    struct tutti_operator *kept = malloc(sizeof *kept), **node = NULL;
    while (kept) { /* the ids wrap around, so the next one may still be in use */
        sum->id = ncclNumOps + (int)(created++ % (ncclMaxRedOp - ncclNumOps));
        *kept = *sum;
        if (!(node = tsearch(kept, &comm->operators, compare_ids)) || *node == kept)
            break;
    }
    if (!node)
        free(kept);
    return node ? ncclSuccess : TUTTI_OUT_OF_MEMORY("an operator");
}

struct tutti_operator *tutti_operator_find(const char *function, ncclComm_t comm, int id) {
    struct tutti_operator **node = tfind(&(struct tutti_operator){.id = id}, &comm->operators, compare_ids);
    if (!node)
        tutti_report("%s: op %d was not created on this communicator, or has been destroyed", function, id);
    return node ? *node : NULL;
}

void tutti_operator_remove(ncclComm_t comm, struct tutti_operator *sum) {
    tdelete(sum, &comm->operators, compare_ids);
    free(sum);
}
