/* The calls for buffers, registrations and reduction operators. */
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

ncclResult_t pncclCommRegister(ncclComm_t comm, void *buff, size_t size, void **handle) {
    static const char function[] = "ncclCommRegister";
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result || (result = tutti_check_pointer(handle, function, "the place for the handle")) ||
        (result = tutti_health_report(&comm->health)) ||
        (size && (result = tutti_check_pointer(buff, function, "buff"))))
        return result;
    *handle = NULL;
    return size ? tutti_comm_register(comm, buff, size, handle) : ncclSuccess;
}
TUTTI_EXPORT(ncclCommRegister);

ncclResult_t pncclCommDeregister(ncclComm_t comm, void *handle) {
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclCommDeregister");
    if (result || !handle || tutti_comm_deregister(comm, handle))
        return result;
    return TUTTI_FAIL(ncclInvalidUsage, "ncclCommDeregister: %p is not registered with this communicator", handle);
}
TUTTI_EXPORT(ncclCommDeregister);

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
