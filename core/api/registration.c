/* Registering buffers. A window is a registration by another name. */
#include "core/api/export.h"
#include "core/comm/comm.h"
#include "core/gpu/exports.h"

static ncclResult_t add(const char *function, ncclComm_t comm, void *buff, size_t size, void **handle) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (!result)
        result = tutti_check_pointer(handle, function, "the place for the handle");
    if (!result)
        result = tutti_health_report(&comm->health);
    if (!result && size)
        result = tutti_check_pointer(buff, function, "buff");
    if (result)
        return result;
    *handle = NULL;
    if (!size)
        return ncclSuccess;
    void *added = NULL;
    result = tutti_registry_add(&comm->registry, buff, size, &added);
    if (!result && comm->executor.gpu && (result = tutti_exports_add(comm->executor.gpu, added, buff, size)))
        tutti_registry_remove(&comm->registry, added);
    if (!result)
        *handle = added;
    return result;
}

static ncclResult_t take_out(const char *function, ncclComm_t comm, const void *handle) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (!result && handle && comm->executor.gpu)
        tutti_exports_remove(comm->executor.gpu, handle);
    if (result || !handle || tutti_registry_remove(&comm->registry, handle))
        return result;
    return TUTTI_FAIL(ncclInvalidUsage, "%s: %p is not registered with this communicator", function, handle);
}

ncclResult_t pncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    return add("ncclCommRegister", comm, buff, size, handle);
}
TUTTI_EXPORT(ncclCommRegister);

ncclResult_t pncclCommDeregister(ncclComm_t comm, void *handle) {
    return take_out("ncclCommDeregister", comm, handle);
}
TUTTI_EXPORT(ncclCommDeregister);

ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags) {
    void *handle = NULL;
    if (winFlags & ~NCCL_WIN_COLL_SYMMETRIC)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommWindowRegister: winFlags %#x has unknown bits",
                          (unsigned)winFlags);
    ncclResult_t result = add("ncclCommWindowRegister", comm, buff, size, win ? &handle : NULL);
    if (!result)
        *win = handle;
    return result;
}
TUTTI_EXPORT(ncclCommWindowRegister);

ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
    return take_out("ncclCommWindowDeregister", comm, win);
}
TUTTI_EXPORT(ncclCommWindowDeregister);
