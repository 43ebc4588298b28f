#include "tests/support/pattern.h"

#include "tests/support/gpu.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 16, SUM_OF_ALL = -1, POISON = 0xa5 };

const char *const call_names[CALL_KINDS] = {"all-reduce", "all-gather", "reduce-scatter", "broadcast",    "reduce",
                                            "all-to-all", "gather",     "scatter",        "all-to-all-v", "sends"};

struct run {
    struct pattern_call call;
    const struct rank *self;
    uint32_t salt;
    size_t element, count, block; /* the bytes of an element; the elements and the bytes of a block */
    size_t input_blocks, output_blocks;
};

/* The sums are whole numbers that the type holds exactly, so they do not depend on the order. */
static uint32_t weight_of(const struct run *run, int rank) {
    return run->call.bfloat16 ? (uint32_t)rank % 9 : (uint32_t)(rank * rank + 1);
}

/* Writes `count` elements of a rank's input, or of the sum of all inputs, from element `first` on. */
static void generate(const struct run *run, void *to, int rank, size_t first, size_t count) {
    uint32_t terms = 0, weights = 0, shift = run->call.bfloat16 ? 29 : 16;
    for (int term = 0; term < run->self->nranks; term++)
        if (rank == term || rank == SUM_OF_ALL)
            terms++, weights += weight_of(run, term);
    for (size_t i = 0; i < count; i++) {
        uint32_t noise = ((uint32_t)(first + i) + run->salt) * 2654435761U >> shift;
        union {
            float number;
            uint32_t bits;
        } value = {(float)(noise * terms + weights)};
        if (run->call.bfloat16)
            ((uint16_t *)to)[i] = (uint16_t)(value.bits >> 16);
        else
            ((uint32_t *)to)[i] = value.bits;
    }
}

static size_t count_between(const struct run *run, int from, int to) {
    return run->call.kind == CALL_ALL_TO_ALL_V ? run->count * (size_t)((from + 2 * to) % 4) / 3 : run->count;
}

static struct run begin_run(const struct rank *self, struct pattern_call call) {
    static _Thread_local uint32_t calls;
    enum call_kind kind = call.kind;
    bool exchanges = kind == CALL_ALL_TO_ALL || kind >= CALL_ALL_TO_ALL_V;
    bool splits = exchanges || kind == CALL_REDUCE_SCATTER || kind == CALL_SCATTER;
    bool joins = exchanges || kind == CALL_ALL_GATHER || kind == CALL_GATHER;
    size_t nranks = (size_t)self->nranks, element = call.bfloat16 ? 2 : 4;
    size_t row = element * (splits || joins ? nranks : 1), count = (call.bytes + row - 1) / row;
    assert_true(nranks <= MOST_RANKS && !(call.in_place && kind >= CALL_ALL_TO_ALL));
    return (struct run){
        call, self, ++calls * 7919, element, count, count * element, splits ? nranks : 1, joins ? nranks : 1};
}

static void expect(const struct run *run, char *output) {
    enum call_kind kind = run->call.kind;
    int rank = run->self->rank;
    if ((kind == CALL_REDUCE || kind == CALL_GATHER) && rank != run->call.root)
        return;
    for (size_t block = 0; block < run->output_blocks; block++) {
        int source = kind == CALL_BROADCAST || kind == CALL_SCATTER ? run->call.root : (int)block;
        if (kind == CALL_ALL_REDUCE || kind == CALL_REDUCE_SCATTER || kind == CALL_REDUCE)
            source = SUM_OF_ALL;
        generate(run, output + block * run->block, source, run->input_blocks > 1 ? (size_t)rank * run->count : 0,
                 count_between(run, source, rank));
    }
}

static ncclResult_t exchange(const struct run *run, const char *input, char *output, ncclDataType_t type) {
    const struct rank *self = run->self;
    size_t sent[MOST_RANKS], received[MOST_RANKS], starts[MOST_RANKS];
    for (int peer = 0; peer < self->nranks; peer++) {
        sent[peer] = count_between(run, self->rank, peer);
        received[peer] = count_between(run, peer, self->rank);
        starts[peer] = (size_t)peer * run->count;
    }
    if (run->call.kind == CALL_ALL_TO_ALL_V)
        return ncclAllToAllv(input, sent, starts, output, received, starts, type, self->comm, gpu_stream);
    ncclResult_t result = ncclGroupStart();
    for (int peer = 0; peer < self->nranks && !result; peer++)
        result = ncclSend(input + (size_t)peer * run->block, run->count, type, peer, self->comm, gpu_stream)
                     ?: ncclRecv(output + (size_t)peer * run->block, run->count, type, peer, self->comm, gpu_stream);
    return ncclGroupEnd() ?: result;
}

static ncclResult_t issue(const struct run *run, const char *input, char *output) {
    ncclDataType_t type = run->call.bfloat16 ? ncclBfloat16 : ncclFloat32;
    ncclComm_t comm = run->self->comm;
    switch (run->call.kind) {
    case CALL_ALL_REDUCE:
        return ncclAllReduce(input, output, run->count, type, ncclSum, comm, gpu_stream);
    case CALL_ALL_GATHER:
        return ncclAllGather(input, output, run->count, type, comm, gpu_stream);
    case CALL_REDUCE_SCATTER:
        return ncclReduceScatter(input, output, run->count, type, ncclSum, comm, gpu_stream);
    case CALL_BROADCAST:
        return ncclBroadcast(input, output, run->count, type, run->call.root, comm, gpu_stream);
    case CALL_REDUCE:
        return ncclReduce(input, output, run->count, type, ncclSum, run->call.root, comm, gpu_stream);
    case CALL_ALL_TO_ALL:
        return ncclAllToAll(input, output, run->count, type, comm, gpu_stream);
    case CALL_GATHER:
        return ncclGather(input, output, run->count, type, run->call.root, comm, gpu_stream);
    case CALL_SCATTER:
        return ncclScatter(input, output, run->count, type, run->call.root, comm, gpu_stream);
    default:
        return exchange(run, input, output, type);
    }
}

/* Makes the call on the arena, or on a copy of it on the GPU. */
static ncclResult_t perform(const struct run *run, char *arena, size_t size, size_t input_at, size_t output_at) {
    ncclComm_t comm = run->self->comm;
    char *used = on_gpu ? gpu_allocate(size) : arena;
    void *registration = NULL;
    if (on_gpu)
        gpu_copy(used, arena, size);
    if (run->call.on_registered) {
        assert_ok(ncclCommRegister(comm, used, size, &registration));
        run->call.on_registered(used, size);
    }
    ncclResult_t result = issue(run, used + input_at, used + output_at), state = on_gpu ? await_gpu(comm) : ncclSuccess;
    if (registration)
        assert_ok(ncclCommDeregister(comm, registration));
    if (on_gpu) {
        gpu_copy(arena, used, size);
        hip(hipFree, used);
    }
    return result ?: state;
}

ncclResult_t try_pattern(struct rank *self, struct pattern_call call) {
    const struct run run = begin_run(self, call);
    size_t input_size = run.input_blocks * run.block, output_size = run.output_blocks * run.block;
    size_t own = (size_t)self->rank * run.block, input_at = call.in_place && input_size < output_size ? own : 0;
    size_t output_at = !call.in_place ? input_size : input_size > output_size ? own : 0;
    size_t size = input_size > output_at + output_size ? input_size : output_at + output_size;
    char *arena = memset(malloc(size), POISON, size);
    generate(&run, arena + input_at, self->rank, 0, run.input_blocks * run.count);
    char *expected = memcpy(malloc(size), arena, size);
    expect(&run, expected + output_at);
    ncclResult_t result = perform(&run, arena, size, input_at, output_at);
    if (!result && memcmp(arena, expected, size) != 0) {
        size_t at = 0;
        while (arena[at] == expected[at])
            at++;
        fail_msg("rank %d: %s of %zu bytes%s: byte %ld of the output is wrong", self->rank, call_names[call.kind],
                 call.bytes, call.in_place ? ", in place" : "", (long)(at - output_at));
    }
    free(arena);
    free(expected);
    return result;
}
