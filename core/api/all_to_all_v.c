/* ncclAllToAllv. The plan handles buffers that are disjoint or exactly in place. With any other overlap, the back end
 * sends from a copy. */
#include "core/api/api.h"

static const char function[] = "ncclAllToAllv";

/* A group outlives the call, but the program's arrays need not. */
static ncclResult_t copy_shares(struct tutti_group *group, size_t nranks, struct tutti_shares *shares) {
    if (!shares->counts || !shares->offsets)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: an array of counts or displacements is null", function);
    size_t *copy = tutti_group_allocate(group, 2 * nranks * sizeof *copy);
    if (!copy)
        return ncclSystemError;
    shares->counts = memcpy(copy, shares->counts, nranks * sizeof *copy);
    shares->offsets = memcpy(copy + nranks, shares->offsets, nranks * sizeof *copy);
    return ncclSuccess;
}

static ncclResult_t check_shares(const char *name, const void *buffer, const struct tutti_shares *shares, size_t nranks,
                                 ncclDataType_t type, struct tutti_extent *extent) {
    size_t first = SIZE_MAX, end = 0;
    for (size_t peer = 0; peer < nranks; peer++) {
        size_t count = shares->counts[peer], offset = shares->offsets[peer];
        if (!count)
            continue;
        if (count > TUTTI_MAX_COUNT || offset > TUTTI_MAX_COUNT)
            return TUTTI_FAIL(ncclInvalidArgument, "%s: %s cannot hold %zu elements at %zu, for rank %zu", function,
                              name, count, offset, peer);
        first = tutti_min(first, offset);
        end = tutti_max(end, offset + count);
    }
    ncclResult_t result = tutti_check_buffer(function, name, buffer, end, 1, type, extent);
    extent->start += end ? first << tutti_type_log2(type) : 0;
    return result;
}

static int compare_starts(const void *first, const void *second) {
    const struct tutti_extent *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

static ncclResult_t check_disjoint(struct tutti_group *group, const struct tutti_shares *received, size_t nranks) {
    struct tutti_extent *shares = tutti_group_allocate(group, nranks * sizeof *shares);
    if (!shares)
        return ncclSystemError;
    size_t count = 0;
    for (size_t peer = 0; peer < nranks; peer++)
        if (received->counts[peer])
            shares[count++] =
                (struct tutti_extent){received->offsets[peer], received->offsets[peer] + received->counts[peer]};
    qsort(shares, count, sizeof *shares, compare_starts);
    for (size_t i = 1; i < count; i++)
        if (tutti_extents_overlap(shares[i - 1], shares[i]))
            return TUTTI_FAIL(ncclInvalidArgument, "%s: two ranks' shares of recvbuff overlap, at element %zu",
                              function, (size_t)shares[i].start);
    return ncclSuccess;
}

static bool is_in_place(const struct tutti_operation *operation, size_t nranks) {
    const struct tutti_shares *sent = &operation->call.sent, *received = &operation->call.received;
    for (size_t peer = 0; peer < nranks; peer++)
        if (sent->counts[peer] != received->counts[peer] ||
            (sent->counts[peer] && sent->offsets[peer] != received->offsets[peer]))
            return false;
    return operation->input == operation->output;
}

/* The arrays are the group's copies. */
static void convert_shares_to_bytes(const struct tutti_shares *shares, size_t nranks, ncclDataType_t type) {
    for (size_t peer = 0; peer < nranks; peer++) {
        ((size_t *)shares->counts)[peer] <<= tutti_type_log2(type);
        ((size_t *)shares->offsets)[peer] <<= tutti_type_log2(type);
    }
}

static ncclResult_t check_exchange(struct tutti_group *group, ncclComm_t comm, struct tutti_operation *operation) {
    struct tutti_call *call = &operation->call;
    size_t nranks = (size_t)comm->nranks;
    struct tutti_extent input, output;
    ncclResult_t result = copy_shares(group, nranks, &call->sent);
    if (!result)
        result = copy_shares(group, nranks, &call->received);
    if (!result)
        result = check_shares("sendbuff", operation->input, &call->sent, nranks, call->type, &input);
    if (!result)
        result = check_shares("recvbuff", operation->output, &call->received, nranks, call->type, &output);
    if (!result)
        result = check_disjoint(group, &call->received, nranks);
    if (result)
        return result;
    if (call->sent.counts[comm->rank] != call->received.counts[comm->rank])
        return TUTTI_FAIL(ncclInvalidArgument, "%s: this rank sends itself %zu elements, but expects %zu", function,
                          call->sent.counts[comm->rank], call->received.counts[comm->rank]);
    /* An unused pointer may be anything, so it decides the back end only if neither buffer is used. */
    bool reads = input.start < input.end, writes = output.start < output.end;
    if (!reads && writes)
        operation->input = NULL;
    if (reads && !writes)
        operation->output = NULL;
    call->in_place = tutti_extents_overlap(input, output) && is_in_place(operation, nranks);
    operation->copies_input = tutti_extents_overlap(input, output) && !call->in_place;
    convert_shares_to_bytes(&call->sent, nranks, call->type);
    convert_shares_to_bytes(&call->received, nranks, call->type);
    tutti_convert_to_bytes(operation);
    return tutti_place_call(function, comm, operation);
}

ncclResult_t pncclAllToAllv(const void *sendbuff, const size_t sendcounts[], const size_t sdispls[], void *recvbuff,
                            const size_t recvcounts[], const size_t rdispls[], ncclDataType_t datatype, ncclComm_t comm,
                            hipStream_t stream) {
    struct tutti_operation operation = {
        .call = {.collective = TUTTI_ALL_TO_ALL_V,
                 .type = datatype,
                 .sent = {sendcounts, sdispls},
                 .received = {recvcounts, rdispls}},
        .input = sendbuff,
        .output = recvbuff,
    };
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_check_call(function, comm, stream, &operation);
    if (!result)
        result = check_exchange(group, comm, &operation);
    return tutti_group_leave(result ? result : tutti_group_add(group, comm, &operation));
}
TUTTI_EXPORT(ncclAllToAllv);

extern __typeof__(pncclAllToAllv) pncclAlltoAllv __attribute__((alias("pncclAllToAllv")));
TUTTI_EXPORT(ncclAlltoAllv);
