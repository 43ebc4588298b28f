/* Pre-multiplied sums. Their numbers are unique in the process, so one that strays to another communicator is caught.
 */
#include "core/api/arguments.h"
#include "core/api/export.h"

#include <search.h>
#include <stdlib.h>

static int compare_ids(const void *first, const void *second) {
    const struct tutti_operator *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* Reports it if there is none. */
static struct tutti_operator *find_operator(const char *function, ncclComm_t comm, int id) {
    struct tutti_operator **node = tfind(&(struct tutti_operator){.id = id}, &comm->operators, compare_ids);
    if (!node)
        tutti_report("%s: op %d was not created on this communicator, or has been destroyed", function, id);
    return node ? *node : NULL;
}

ncclResult_t tutti_resolve_operator(const char *function, ncclComm_t comm, struct tutti_operation *operation) {
    const struct tutti_operator *sum = find_operator(function, comm, operation->call.op);
    if (!sum)
        return ncclInvalidArgument;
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
    *sum = (struct tutti_operator){.type = datatype};
    struct tutti_operator **node;
    do { /* the numbers wrap, and may then meet an operator that still lives */
        sum->id = ncclNumOps + (int)(created++ % (ncclMaxRedOp - ncclNumOps));
        node = tsearch(sum, &comm->operators, compare_ids);
    } while (node && *node != sum);
    if (!node) {
        free(sum);
        return TUTTI_OUT_OF_MEMORY("the list of operators");
    }
    if (residence == ncclScalarDevice)
        sum->scalar_at = scalar;
    else
        memcpy(&sum->scalar, scalar, (size_t)1 << tutti_type_log2(datatype));
    *op = (ncclRedOp_t)sum->id;
    return ncclSuccess;
}
TUTTI_EXPORT(ncclRedOpCreatePreMulSum);

ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    ncclResult_t result = tutti_comm_check_handle(comm, "ncclRedOpDestroy");
    if (result)
        return result;
    struct tutti_operator *sum = find_operator("ncclRedOpDestroy", comm, (int)op);
    if (!sum)
        return ncclInvalidArgument;
    tdelete(sum, &comm->operators, compare_ids);
    free(sum);
    return ncclSuccess;
}
TUTTI_EXPORT(ncclRedOpDestroy);
