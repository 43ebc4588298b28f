/* Pre-multiplied sums. Their numbers are unique in the process, so one that strays to another communicator is caught.
 */
#include "core/api/arguments.h"
#include "core/api/export.h"

#include <stdlib.h>

static ncclResult_t find_operator(const char *function, ncclComm_t comm, int id, struct tutti_operator ***found) {
    struct tutti_operator **link = &comm->operators;
    while (*link && (*link)->id != id)
        link = &(*link)->next;
    *found = link;
    return *link ? ncclSuccess
                 : TUTTI_FAIL(ncclInvalidArgument,
                              "%s: op %d was not created on this communicator, or has been destroyed", function, id);
}

ncclResult_t tutti_resolve_operator(const char *function, ncclComm_t comm, struct tutti_operation *operation) {
    struct tutti_operator **link;
    ncclResult_t result = find_operator(function, comm, operation->call.op, &link);
    if (result)
        return result;
    const struct tutti_operator *sum = *link;
    if (sum->type != operation->call.type)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: the op was created for %s, but the datatype is %s", function,
                          tutti_type_names[sum->type], tutti_type_names[operation->call.type]);
    operation->call.op = TUTTI_PRE_MUL_SUM;
    operation->scalar_at = sum->scalar_at;
    operation->scalar = sum->scalar;
    return ncclSuccess;
}

ncclResult_t pncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                       ncclScalarResidence_t residence, ncclComm_t comm) {
    static const char function[] = "ncclRedOpCreatePreMulSum";
    static atomic_uint created;
    ncclResult_t result = tutti_comm_check_ready(comm, function);
    if (!result)
        result = tutti_check_pointer(op, function, "op");
    if (!result)
        result = tutti_check_pointer(scalar, function, "scalar");
    if (!result)
        result = tutti_check_type(function, datatype);
    if (result)
        return result;
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: residence %d is neither 0 nor 1", function, (int)residence);
    struct tutti_operator *sum = malloc(sizeof *sum);
    if (!sum)
        return TUTTI_OUT_OF_MEMORY("an operator");
    int id = ncclNumOps + (int)(created++ % (ncclMaxRedOp - ncclNumOps));
    *sum = (struct tutti_operator){.next = comm->operators, .id = id, .type = datatype};
    if (residence == ncclScalarDevice)
        sum->scalar_at = scalar;
    else
        memcpy(&sum->scalar, scalar, (size_t)1 << tutti_type_shift(datatype));
    comm->operators = sum;
    *op = (ncclRedOp_t)id;
    return ncclSuccess;
}
TUTTI_EXPORT(ncclRedOpCreatePreMulSum);

ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    struct tutti_operator **link;
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclRedOpDestroy");
    if (!result)
        result = find_operator("ncclRedOpDestroy", comm, (int)op, &link);
    if (result)
        return result;
    struct tutti_operator *sum = *link;
    *link = sum->next;
    free(sum);
    return ncclSuccess;
}
TUTTI_EXPORT(ncclRedOpDestroy);
