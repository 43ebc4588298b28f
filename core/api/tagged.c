/* Sends and receives with tags. One with tag 0 and a given peer is a plain send or receive. */
#include "core/api/api.h"

static ncclResult_t check_any_source(const char *function, const struct tutti_operation *receive, int tag,
                                     ncclComm_t comm) {
    if (comm->nranks == 1)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: peer is TUTTI_ANY_SOURCE, but there is no other rank", function);
    if (comm->skips_empty_calls && !receive->call.count && !tag)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: an empty message with tag 0 has no source to find, since a communicator with a GPU "
                          "does not send it. Use another tag",
                          function);
    return ncclSuccess;
}

static ncclResult_t place_on_host(const char *function, struct tutti_operation *message, ncclComm_t comm) {
    if (!message->call.count) { /* its buffer says nothing */
        message->backend = comm->host;
        message->skipped = comm->skips_empty_calls && !message->call.op;
        return ncclSuccess;
    }
    message->is_probe = true;
    const ncclResult_t result = tutti_place_call(function, comm, message);
    message->is_probe = false;
    if (result || !message->on_gpu)
        return result;
    return TUTTI_FAIL(ncclInvalidArgument,
                      "%s: buffer is memory that the GPU knows, but tags are only for ordinary host memory", function);
}

static ncclResult_t check_message(const char *function, struct tutti_operation *message, int tag, ncclComm_t comm) {
    const bool is_any_source = !message->sends && message->peer == TUTTI_ANY_SOURCE;
    ncclResult_t result = tutti_check_call(function, comm, NULL, message);
    if (!result && tag < 0)
        result = TUTTI_FAIL(ncclInvalidArgument, "%s: tag %d is negative", function, tag);
    if (!result)
        result = is_any_source ? check_any_source(function, message, tag, comm)
                               : tutti_check_rank(function, "peer", message->peer, comm);
    if (!result)
        result = tutti_check_buffer(function, "buffer", message->sends ? message->input : message->output,
                                    message->call.count, 1, message->call.type, &(struct tutti_extent){0});
    if (result)
        return result;
    tutti_convert_to_bytes(message);
    if (tag || is_any_source) {
        message->call.op = is_any_source ? TUTTI_ANY_SOURCE_MARK : TUTTI_TAGGED_MARK;
        message->sequence = (uint32_t)tag + 1;
    }
    return place_on_host(function, message, comm);
}

ncclResult_t tuttiSendTagged(const void *buffer, size_t count, ncclDataType_t type, int peer, int tag,
                             ncclComm_t comm) {
    struct tutti_operation send = {
        .call = {count, TUTTI_SEND_RECV, .type = type}, .input = buffer, .peer = peer, .sends = true};
    return tutti_submit(comm, &send, check_message("tuttiSendTagged", &send, tag, comm));
}

ncclResult_t tuttiRecvTagged(void *buffer, size_t count, ncclDataType_t type, int peer, int tag, int *source,
                             ncclComm_t comm) {
    struct tutti_operation receive = {.call = {count, TUTTI_SEND_RECV, .type = type}, .output = buffer, .peer = peer};
    const ncclResult_t verdict = check_message("tuttiRecvTagged", &receive, tag, comm);
    if (peer == TUTTI_ANY_SOURCE)
        receive.match.source = source;
    else if (source && !verdict)
        *source = peer;
    return tutti_submit(comm, &receive, verdict);
}
