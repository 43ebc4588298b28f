#include "tools/dropin/rccl_only.h"

#include "core/api/api.h"

/* Tree and Ring have NCCL's numbers. Tutti's other algorithms follow NCCL's last, as RCCL's own do. */
enum { NCCL_TREE, NCCL_RING, NCCL_ALGORITHM_COUNT = 7 };
enum { LL, LL128, SIMPLE };

static ncclResult_t find_collective(const char *function, int number, enum tutti_collective *collective) {
    static const struct {
        int number;
        enum tutti_collective collective;
    } known[] = {{0, TUTTI_BROADCAST},  {1, TUTTI_REDUCE},     {2, TUTTI_ALL_GATHER}, {3, TUTTI_REDUCE_SCATTER},
                 {4, TUTTI_ALL_REDUCE}, {8, TUTTI_ALL_TO_ALL}, {9, TUTTI_SCATTER},    {10, TUTTI_GATHER}};
    for (size_t i = 0; i < TUTTI_LENGTH(known); i++) {
        if (known[i].number == number) {
            *collective = known[i].collective;
            return ncclSuccess;
        }
    }
    return TUTTI_FAIL(ncclInvalidArgument, "%s: coll %d is not a collective's number", function, number);
}

struct answer {
    int *algorithm, *protocol, *channels;
};

/* The plan is built apart from the cache, which another thread may be using. */
static ncclResult_t describe(const struct tutti_operation *operation, struct answer answer) {
    const struct tutti_backend *backend = operation->backend;
    const struct tutti_plan_cache *plans = &backend->plans;
    struct tutti_plan plan = {0};
    struct tutti_launch_shape shape = {.channels = 1};
    ncclResult_t result = ncclSuccess;
    if (!tutti_plan_build(&plan, &operation->call, plans->rank, &plans->topology,
                          tutti_plan_choose(&operation->call, &plans->topology, &plans->policy), TUTTI_SLICE_BYTES))
        result = TUTTI_OUT_OF_MEMORY("the plan of a collective");
    else if (backend->table->find_shape)
        result = backend->table->find_shape(backend, &operation->call, &plan, &shape);
    if (!result) {
        *answer.algorithm = plan.algorithm == TUTTI_TREE   ? NCCL_TREE
                            : plan.algorithm == TUTTI_RING ? NCCL_RING
                                                           : NCCL_ALGORITHM_COUNT + (int)plan.algorithm;
        *answer.protocol = shape.is_ll ? LL : SIMPLE;
        *answer.channels = (int)shape.channels;
    }
    tutti_plan_free(&plan);
    return result;
}

static ncclResult_t query(const char *function, ncclComm_t comm, int coll, struct tutti_operation operation,
                          struct answer answer) {
    struct tutti_call *call = &operation.call;
    ncclResult_t result;
    if ((result = tutti_comm_check_alive(comm, function)) || (result = tutti_check_type(function, call->type)) ||
        (result = find_collective(function, coll, &call->collective)) ||
        (result = tutti_check_pointer(answer.algorithm, function, "algo")) ||
        (result = tutti_check_pointer(answer.protocol, function, "protocol")) ||
        (result = tutti_check_pointer(answer.channels, function, "maxChannels")))
        return result;
    if (call->count > TUTTI_MAX_COUNT >> tutti_type_log2(call->type))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: a count of %zu is more than a buffer can hold", function,
                          call->count);
    call->op = !tutti_reduces(call->collective) ? 0 : (int)tutti_min((unsigned)call->op, TUTTI_PRE_MUL_SUM);
    if (!tutti_reduces(call->collective))
        tutti_convert_to_bytes(&operation);
    operation.backend = comm->gpu && comm->gpu->table->find_shape ? comm->gpu : comm->host;
    operation.is_probe = true;
    if (call->count && (operation.input || operation.output))
        result = tutti_place_call(function, comm, &operation);
    return result ? result : describe(&operation, answer);
}

ncclResult_t prcclGetAlgoInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t datatype, int collNetSupport,
                              int nvlsSupport, int numPipeOps, int *algo, int *protocol, int *maxChannels) {
    return query("rcclGetAlgoInfo", comm, coll, (struct tutti_operation){.call = {count, .type = datatype}},
                 (struct answer){algo, protocol, maxChannels});
}
TUTTI_EXPORT(rcclGetAlgoInfo);

ncclResult_t prcclGetCollImplInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t datatype, ncclRedOp_t op,
                                  const void *sendbuff, void *recvbuff, int graphCapturing, int *algo, int *protocol,
                                  int *maxChannels) {
    return query("rcclGetCollImplInfo", comm, coll,
                 (struct tutti_operation){
                     .call = {count, .type = datatype, .op = (int)op}, .input = sendbuff, .output = recvbuff},
                 (struct answer){algo, protocol, maxChannels});
}
TUTTI_EXPORT(rcclGetCollImplInfo);

ncclResult_t prcclSymKGetInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t datatype, ncclRedOp_t op,
                              int *algo, int *protocol, int *maxChannels) {
    return query("rcclSymKGetInfo", comm, coll,
                 (struct tutti_operation){.call = {count, .type = datatype, .op = (int)op}},
                 (struct answer){algo, protocol, maxChannels});
}
TUTTI_EXPORT(rcclSymKGetInfo);

static ncclResult_t give_name(const char *function, int number, const char *found, const char **name) {
    ncclResult_t result = tutti_check_pointer(name, function, "name");
    if (result || !found)
        return result ? result : TUTTI_FAIL(ncclInvalidArgument, "%s: nothing has the number %d", function, number);
    *name = found;
    return ncclSuccess;
}

ncclResult_t prcclGetAlgoName(int algo, const char **name) {
    const unsigned own = algo == NCCL_TREE   ? TUTTI_TREE
                         : algo == NCCL_RING ? TUTTI_RING
                                             : (unsigned)algo - NCCL_ALGORITHM_COUNT;
    return give_name("rcclGetAlgoName", algo, own < TUTTI_ALGORITHM_COUNT ? tutti_algorithm_names[own] : NULL, name);
}
TUTTI_EXPORT(rcclGetAlgoName);

ncclResult_t prcclGetProtocolName(int protocol, const char **name) {
    static const char *const names[] = {[LL] = "LL", [LL128] = "LL128", [SIMPLE] = "SIMPLE"};
    return give_name("rcclGetProtocolName", protocol, (unsigned)protocol <= SIMPLE ? names[protocol] : NULL, name);
}
TUTTI_EXPORT(rcclGetProtocolName);

/* ---- MSCCL. To succeed without running the algorithm would leave wrong data in the buffers. ---- */

static ncclResult_t refuse(const char *function) {
    return TUTTI_FAIL(ncclInvalidUsage, "%s is not supported: Tutti does not run MSCCL's algorithms", function);
}

ncclResult_t pmscclLoadAlgo(const char *path, int *handle, int rank) {
    return refuse("mscclLoadAlgo");
}
TUTTI_EXPORT(mscclLoadAlgo);

ncclResult_t pmscclRunAlgo(const void *sendBuff, const size_t sendCounts[], const size_t sDisPls[], void *recvBuff,
                           const size_t recvCounts[], const size_t rDisPls[], size_t count, ncclDataType_t dataType,
                           int root, int peer, ncclRedOp_t op, int handle, ncclComm_t comm, hipStream_t stream) {
    return refuse("mscclRunAlgo");
}
TUTTI_EXPORT(mscclRunAlgo);

ncclResult_t pmscclUnloadAlgo(int handle) {
    return refuse("mscclUnloadAlgo");
}
TUTTI_EXPORT(mscclUnloadAlgo);
