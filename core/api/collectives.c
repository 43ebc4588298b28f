/* The collectives whose blocks are of one size, and send and receive. */
#include "core/api/api.h"
#include "core/comm/resources.h"

/* How many blocks of `count` elements a buffer holds, and on which ranks. */
enum use { ONE, ONE_ON_ROOT, ALL, ALL_ON_ROOT };

static const struct {
    enum use input, output;
} uses[] = {
    [TUTTI_ALL_REDUCE] = {ONE, ONE},        [TUTTI_REDUCE] = {ONE, ONE_ON_ROOT}, [TUTTI_REDUCE_SCATTER] = {ALL, ONE},
    [TUTTI_ALL_GATHER] = {ONE, ALL},        [TUTTI_GATHER] = {ONE, ALL_ON_ROOT}, [TUTTI_SCATTER] = {ALL_ON_ROOT, ONE},
    [TUTTI_BROADCAST] = {ONE_ON_ROOT, ONE}, [TUTTI_ALL_TO_ALL] = {ALL, ALL},
};

static size_t count_blocks(enum use use, ncclComm_t comm, int root) {
    if ((use == ONE_ON_ROOT || use == ALL_ON_ROOT) && comm->rank != root)
        return 0;
    return use >= ALL ? (size_t)comm->nranks : 1;
}

static bool is_in_place(struct tutti_extent input, struct tutti_extent output, int rank) {
    size_t input_size = input.end - input.start, output_size = output.end - output.start;
    if (input_size < output_size)
        return input.start == output.start + (size_t)rank * input_size;
    return output.start == input.start + (input_size > output_size ? (size_t)rank * output_size : 0);
}

/* NCCL's rings read a chunk of each block before they write that chunk of any. So its manual notwithstanding, the
 * smaller buffer may be any block of the larger, and programs pass one pointer for both. */
static ncclResult_t allow_other_block(const char *function, struct tutti_extent input, struct tutti_extent output,
                                      struct tutti_operation *operation) {
    const size_t input_size = input.end - input.start, output_size = output.end - output.start;
    const size_t distance = tutti_max(input.start, output.start) - tutti_min(input.start, output.start);
    if (distance % tutti_min(input_size, output_size))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: sendbuff and recvbuff overlap, but are not in place", function);
    operation->call.in_place = false;
    operation->copies_input = input_size < output_size;
    operation->copies_output = input_size > output_size;
    return ncclSuccess;
}

static ncclResult_t check_buffers(const char *function, ncclComm_t comm, struct tutti_operation *operation) {
    struct tutti_call *call = &operation->call;
    struct tutti_extent input, output, bias = {0};
    ncclResult_t result =
        tutti_check_buffer(function, "sendbuff", operation->input, call->count,
                           count_blocks(uses[call->collective].input, comm, call->root), call->type, &input);
    if (!result)
        result = tutti_check_buffer(function, "recvbuff", operation->output, call->count,
                                    count_blocks(uses[call->collective].output, comm, call->root), call->type, &output);
    if (!result && call->has_bias)
        result = tutti_check_buffer(function, "acc", operation->bias, call->count, 1, call->type, &bias);
    if (result)
        return result;
    uintptr_t addresses = input.start | (output.end > output.start ? output.start : 0) | bias.start;
    if (tutti_reduces(call->collective) && call->count && addresses & ((1u << tutti_type_log2(call->type)) - 1))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: a buffer is not aligned for %s", function,
                          tutti_type_names[call->type]);
    if (tutti_extents_overlap(bias, output))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: acc overlaps recvbuff", function);
    call->in_place = tutti_extents_overlap(input, output);
    if (call->in_place && !is_in_place(input, output, comm->rank) &&
        (result = allow_other_block(function, input, output, operation)))
        return result;
    if (!tutti_reduces(call->collective))
        tutti_convert_to_bytes(operation);
    if (input.start == input.end)
        operation->input = NULL;
    if (output.start == output.end)
        operation->output = NULL;
    return tutti_place_call(function, comm, operation);
}

/* Makes a created operator into TUTTI_PRE_MUL_SUM and its scalar. */
static ncclResult_t resolve_operator(const char *function, ncclComm_t comm, struct tutti_operation *operation) {
    const struct tutti_operator *sum = tutti_operator_find(function, comm, operation->call.op);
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

ncclResult_t tutti_submit_collective(const char *function, struct tutti_operation *operation, ncclComm_t comm,
                                     hipStream_t stream, const ncclCollConfig_t *config) {
    ncclResult_t result = tutti_check_call(function, comm, stream, operation);
    if (!result)
        result = tutti_check_rank(function, "root", operation->call.root, comm);
    if (!result && (unsigned)operation->call.op >= ncclNumOps)
        result = resolve_operator(function, comm, operation);
    if (!result)
        result = check_buffers(function, comm, operation);
    if (config && !result)
        result = tutti_configure_call(function, comm, config, operation);
    return tutti_submit(comm, operation, result);
}

__attribute__((noinline)) static ncclResult_t submit_in_full(const char *function, const struct tutti_plain_call *call,
                                                             ncclComm_t comm, hipStream_t stream) {
    const struct tutti_call_form *form = &call->form;
    struct tutti_operation operation = {
        .call = {form->count, form->collective, form->type, form->op, .root = form->root},
        .input = call->input,
        .output = call->output,
        .head_start = call->head_start};
    return tutti_submit_collective(function, &operation, comm, stream, NULL);
}

static inline ncclResult_t submit_plain(const char *function, struct tutti_call_form form, const void *input,
                                        void *output, ncclComm_t comm, hipStream_t stream) {
    struct tutti_plain_call call = {form, input, .output = output};
    return !stream && tutti_submit_repetition(comm, &call) ? ncclSuccess
                                                           : submit_in_full(function, &call, comm, stream);
}

/* Makes the form of a call, in a function that has a parameter `datatype`. */
#define FORM(kind, ...) ((struct tutti_call_form){.collective = (kind), .type = datatype, __VA_ARGS__})

ncclResult_t pncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                            ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclAllReduce", FORM(TUTTI_ALL_REDUCE, .count = count, .op = (int)op), sendbuff, recvbuff,
                        comm, stream);
}
TUTTI_EXPORT(ncclAllReduce);

ncclResult_t pncclAllReduceWithBias(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                                    ncclRedOp_t op, ncclComm_t comm, hipStream_t stream, const void *acc) {
    struct tutti_operation operation = {TUTTI_CALL(TUTTI_ALL_REDUCE, .count = count, .op = (int)op, .has_bias = true),
                                        .input = sendbuff, .output = recvbuff, .bias = acc};
    return tutti_submit_collective("ncclAllReduceWithBias", &operation, comm, stream, NULL);
}
TUTTI_EXPORT(ncclAllReduceWithBias);

ncclResult_t pncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                         int root, ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclReduce", FORM(TUTTI_REDUCE, .count = count, .op = (int)op, .root = root), sendbuff,
                        recvbuff, comm, stream);
}
TUTTI_EXPORT(ncclReduce);

ncclResult_t pncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                                ncclRedOp_t op, ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclReduceScatter", FORM(TUTTI_REDUCE_SCATTER, .count = recvcount, .op = (int)op), sendbuff,
                        recvbuff, comm, stream);
}
TUTTI_EXPORT(ncclReduceScatter);

ncclResult_t pncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                            ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclAllGather", FORM(TUTTI_ALL_GATHER, .count = sendcount), sendbuff, recvbuff, comm, stream);
}
TUTTI_EXPORT(ncclAllGather);

ncclResult_t pncclBroadcast(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, int root,
                            ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclBroadcast", FORM(TUTTI_BROADCAST, .count = count, .root = root), sendbuff, recvbuff, comm,
                        stream);
}
TUTTI_EXPORT(ncclBroadcast);

ncclResult_t pncclBcast(void *buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                        hipStream_t stream) {
    return submit_plain("ncclBcast", FORM(TUTTI_BROADCAST, .count = count, .root = root), buff, buff, comm, stream);
}
TUTTI_EXPORT(ncclBcast);

ncclResult_t pncclGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype, int root,
                         ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclGather", FORM(TUTTI_GATHER, .count = sendcount, .root = root), sendbuff, recvbuff, comm,
                        stream);
}
TUTTI_EXPORT(ncclGather);

ncclResult_t pncclScatter(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype, int root,
                          ncclComm_t comm, hipStream_t stream) {
    return submit_plain("ncclScatter", FORM(TUTTI_SCATTER, .count = recvcount, .root = root), sendbuff, recvbuff, comm,
                        stream);
}
TUTTI_EXPORT(ncclScatter);

ncclResult_t pncclAllToAll(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclComm_t comm,
                           hipStream_t stream) {
    return submit_plain("ncclAllToAll", FORM(TUTTI_ALL_TO_ALL, .count = count), sendbuff, recvbuff, comm, stream);
}
TUTTI_EXPORT(ncclAllToAll);

extern __typeof__(pncclAllToAll) pncclAlltoAll __attribute__((alias("pncclAllToAll")));
TUTTI_EXPORT(ncclAlltoAll);

ncclResult_t tuttiCommRejectCollective(ncclComm_t comm) {
    ncclResult_t result = tutti_comm_check_collective(comm, "tuttiCommRejectCollective");
    if (!result)
        tutti_comm_next_sequence(comm);
    return result;
}

static ncclResult_t submit_message(const char *function, struct tutti_operation *operation, ncclComm_t comm,
                                   hipStream_t stream) {
    struct tutti_extent extent;
    ncclResult_t result = tutti_check_call(function, comm, stream, operation);
    if (!result)
        result = tutti_check_rank(function, "peer", operation->peer, comm);
    if (!result)
        result = tutti_check_buffer(function, operation->sends ? "sendbuff" : "recvbuff",
                                    operation->sends ? operation->input : operation->output, operation->call.count, 1,
                                    operation->call.type, &extent);
    if (!result) {
        tutti_convert_to_bytes(operation);
        result = tutti_place_call(function, comm, operation);
    }
    return tutti_submit(comm, operation, result);
}

ncclResult_t pncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                       hipStream_t stream) {
    struct tutti_operation send = {TUTTI_CALL(TUTTI_SEND_RECV, .count = count), .input = sendbuff, .peer = peer,
                                   .sends = true};
    return submit_message("ncclSend", &send, comm, stream);
}
TUTTI_EXPORT(ncclSend);

ncclResult_t pncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                       hipStream_t stream) {
    struct tutti_operation receive = {TUTTI_CALL(TUTTI_SEND_RECV, .count = count), .output = recvbuff, .peer = peer};
    return submit_message("ncclRecv", &receive, comm, stream);
}
TUTTI_EXPORT(ncclRecv);
