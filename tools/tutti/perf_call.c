#include "tools/tutti/perf_call.h"

#include "tools/tutti/perf_library.h"

/* Which buffers hold a block per rank. */
static const struct {
    bool input, output;
} has_blocks[TUTTI_COLLECTIVE_COUNT] = {
    [TUTTI_REDUCE_SCATTER] = {true, false}, [TUTTI_SCATTER] = {true, false},   [TUTTI_ALL_GATHER] = {false, true},
    [TUTTI_GATHER] = {false, true},         [TUTTI_ALL_TO_ALL] = {true, true}, [TUTTI_ALL_TO_ALL_V] = {true, true},
};

size_t count_blocks(enum tutti_collective collective, int nranks) {
    return has_blocks[collective].input || has_blocks[collective].output ? (size_t)nranks : 1;
}

static int rank_after(const struct call *call, int distance) {
    return (call->rank + distance + call->nranks) % call->nranks;
}

/* All-to-all-v orders its blocks by the distance from sender to receiver. Moving every other border by half a block
 * makes them uneven, while each rank still keeps, sends and receives as much as in all-to-all. */
static size_t uneven_border(const struct call *call, int distance) {
    bool moved = distance % 2 == 0 && distance > 0 && distance < call->nranks;
    return (size_t)distance * call->count + (moved ? call->count / 2 : 0);
}

static struct piece uneven_piece(const struct call *call, int distance) {
    size_t offset = uneven_border(call, distance);
    return (struct piece){rank_after(call, -distance), offset, offset, uneven_border(call, distance + 1) - offset};
}

bool can_run_in_place(enum tutti_collective collective) {
    return collective != TUTTI_SEND_RECV;
}

void lay_out_call(struct call *call, size_t bytes, char *first, char *second, bool in_place) {
    call->count = (bytes >> tutti_type_log2(call->type)) / count_blocks(call->collective, call->nranks);
    call->input = in_place ? second : first;
    call->output = second;
    bool input_has_blocks = has_blocks[call->collective].input;
    if (in_place && input_has_blocks != has_blocks[call->collective].output)
        *(input_has_blocks ? &call->output : &call->input) += call->rank * call->count << tutti_type_log2(call->type);
    for (int distance = 0; call->collective == TUTTI_ALL_TO_ALL_V && distance < call->nranks; distance++) {
        struct piece piece = uneven_piece(call, distance);
        int receiver = rank_after(call, distance);
        call->send_counts[receiver] = call->receive_counts[piece.source] = piece.count;
        call->send_offsets[receiver] = call->receive_offsets[piece.source] = piece.offset;
    }
}

static ncclResult_t pass_round_ring(const struct call *call) {
    ncclResult_t result = begin_calls(true);
    if (result)
        return result;
    result =
        LIBRARY_CALL(ncclSend, call->input, call->count, call->type, rank_after(call, 1), call->comm, call->stream);
    if (!result)
        result = LIBRARY_CALL(ncclRecv, call->output, call->count, call->type, rank_after(call, -1), call->comm,
                              call->stream);
    return end_calls(true, result);
}

ncclResult_t make_call(const struct call *call) {
    switch (call->collective) {
    case TUTTI_ALL_REDUCE:
        return LIBRARY_CALL(ncclAllReduce, call->input, call->output, call->count, call->type, call->op, call->comm,
                            call->stream);
    case TUTTI_REDUCE:
        return LIBRARY_CALL(ncclReduce, call->input, call->output, call->count, call->type, call->op, call->root,
                            call->comm, call->stream);
    case TUTTI_REDUCE_SCATTER:
        return LIBRARY_CALL(ncclReduceScatter, call->input, call->output, call->count, call->type, call->op, call->comm,
                            call->stream);
    case TUTTI_ALL_GATHER:
        return LIBRARY_CALL(ncclAllGather, call->input, call->output, call->count, call->type, call->comm,
                            call->stream);
    case TUTTI_BROADCAST:
        return LIBRARY_CALL(ncclBroadcast, call->input, call->output, call->count, call->type, call->root, call->comm,
                            call->stream);
    case TUTTI_GATHER:
        return LIBRARY_CALL(ncclGather, call->input, call->output, call->count, call->type, call->root, call->comm,
                            call->stream);
    case TUTTI_SCATTER:
        return LIBRARY_CALL(ncclScatter, call->input, call->output, call->count, call->type, call->root, call->comm,
                            call->stream);
    case TUTTI_ALL_TO_ALL:
        return LIBRARY_CALL(ncclAllToAll, call->input, call->output, call->count, call->type, call->comm, call->stream);
    case TUTTI_ALL_TO_ALL_V:
        return LIBRARY_CALL(ncclAllToAllv, call->input, call->send_counts, call->send_offsets, call->output,
                            call->receive_counts, call->receive_offsets, call->type, call->comm, call->stream);
    default:
        return pass_round_ring(call);
    }
}

ncclResult_t find_algorithm(const struct call *call, struct algorithm *algorithm) {
    /* These start RCCL's ncclFunc_t. The later numbers differ between its versions. */
    static const enum tutti_collective functions[] = {TUTTI_BROADCAST, TUTTI_REDUCE, TUTTI_ALL_GATHER,
                                                      TUTTI_REDUCE_SCATTER, TUTTI_ALL_REDUCE};
    for (int function = 0, number, protocol; function < (int)TUTTI_LENGTH(functions); function++)
        if (functions[function] == call->collective)
            return LIBRARY_CALL(rcclGetAlgoInfo, call->comm, function, call->count, call->type, 0, 0, 1, &number, &protocol, &algorithm->channels)
            ?: LIBRARY_CALL(rcclGetAlgoName, number, &algorithm->name) ?: LIBRARY_CALL(rcclGetProtocolName, protocol, &algorithm->protocol);
    return ncclSuccess;
}

size_t input_count(const struct call *call) {
    return call->count * (has_blocks[call->collective].input ? (size_t)call->nranks : 1);
}

size_t call_bytes(const struct call *call) {
    return call->count * count_blocks(call->collective, call->nranks) << tutti_type_log2(call->type);
}

double bus_factor(const struct call *call) {
    double others_share = (call->nranks - 1.0) / call->nranks;
    if (call->collective == TUTTI_ALL_REDUCE)
        return 2 * others_share;
    return has_blocks[call->collective].input || has_blocks[call->collective].output ? others_share : 1;
}

int count_pieces(const struct call *call) {
    if ((call->collective == TUTTI_REDUCE || call->collective == TUTTI_GATHER) && call->rank != call->root)
        return 0;
    return has_blocks[call->collective].output ? call->nranks : 1;
}

struct piece find_piece(const struct call *call, int index) {
    if (call->collective == TUTTI_ALL_TO_ALL_V)
        return uneven_piece(call, index);
    struct piece piece = {.source = index, .offset = (size_t)index * call->count, .count = call->count};
    if (has_blocks[call->collective].input)
        piece.source_offset = (size_t)call->rank * call->count;
    if (tutti_reduces(call->collective))
        piece.source = ALL_RANKS;
    else if (call->collective == TUTTI_BROADCAST || call->collective == TUTTI_SCATTER)
        piece.source = call->root;
    else if (call->collective == TUTTI_SEND_RECV)
        piece.source = rank_after(call, -1);
    return piece;
}
