/* The calls for buffers, registrations and reduction operators. An ncclWindow_t is only a registration. */
#include "core/comm/resources.h"

#include "core/api/api.h"

ncclResult_t tuttiMemAllocHost(void **ptr, size_t size) {
    ncclResult_t result = tutti_check_pointer(ptr, "tuttiMemAllocHost", "ptr");
    return result ? result : tutti_buffer_allocate(size, false, ptr);
}

ncclResult_t pncclMemAlloc(void **ptr, size_t size) {
    ncclResult_t result = tutti_check_pointer(ptr, "ncclMemAlloc", "ptr");
    return result ? result : tutti_buffer_allocate(size, true, ptr);
}
TUTTI_EXPORT(ncclMemAlloc);

ncclResult_t pncclMemFree(void *ptr) {
    return ptr ? tutti_buffer_free(ptr) : ncclSuccess;
}
TUTTI_EXPORT(ncclMemFree);

static ncclResult_t register_buffer(const char *function, ncclComm_t comm, void *buff, size_t size, void **handle) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result || (result = tutti_check_pointer(handle, function, "the place for the handle")) ||
        (result = tutti_health_report(&comm->health)) ||
        (size && (result = tutti_check_pointer(buff, function, "buff"))))
        return result;
    *handle = NULL;
    return size ? tutti_comm_register(comm, buff, size, handle) : ncclSuccess;
}

static ncclResult_t deregister_buffer(const char *function, ncclComm_t comm, void *handle) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result || !handle || tutti_comm_deregister(comm, handle))
        return result;
    return TUTTI_FAIL(ncclInvalidUsage, "%s: %p is not registered with this communicator", function, handle);
}

ncclResult_t pncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    return register_buffer("ncclCommRegister", comm, buff, size, handle);
}
TUTTI_EXPORT(ncclCommRegister);

ncclResult_t pncclCommDeregister(ncclComm_t comm, void *handle) {
    return deregister_buffer("ncclCommDeregister", comm, handle);
}
TUTTI_EXPORT(ncclCommDeregister);

ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags) {
    void *handle = NULL;
    if (winFlags & ~NCCL_WIN_COLL_SYMMETRIC)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommWindowRegister: winFlags %#x has unknown bits",
                          (unsigned)winFlags);
    ncclResult_t result = register_buffer("ncclCommWindowRegister", comm, buff, size, win ? &handle : NULL);
    if (!result)
        *win = handle;
    return result;
}
TUTTI_EXPORT(ncclCommWindowRegister);

ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
    return deregister_buffer("ncclCommWindowDeregister", comm, win);
}
TUTTI_EXPORT(ncclCommWindowDeregister);

ncclResult_t pncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                       ncclScalarResidence_t residence, ncclComm_t comm) {
    static const char function[] = "ncclRedOpCreatePreMulSum";
    ncclResult_t result = tutti_comm_check_ready(comm, function);
    if (result || (result = tutti_check_pointer(op, function, "op")) ||
        (result = tutti_check_pointer(scalar, function, "scalar")) || (result = tutti_check_type(function, datatype)))
        return result;
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: residence %d is neither 0 nor 1", function, (int)residence);
    struct tutti_operator sum = {.type = datatype, .scalar_at = residence == ncclScalarDevice ? scalar : NULL};
    if (!sum.scalar_at)
        memcpy(&sum.scalar, scalar, (size_t)1 << tutti_type_log2(datatype));
    if (!(result = tutti_operator_add(comm, &sum)))
        *op = (ncclRedOp_t)sum.id;
    return result;
}
TUTTI_EXPORT(ncclRedOpCreatePreMulSum);

ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclRedOpDestroy");
    struct tutti_operator *sum = result ? NULL : tutti_operator_find("ncclRedOpDestroy", comm, (int)op);
    if (sum)
        tutti_operator_remove(comm, sum);
    return sum || result ? result : ncclInvalidArgument;
}
TUTTI_EXPORT(ncclRedOpDestroy);
