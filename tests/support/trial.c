#include "tests/support/trial.h"

#include "core/comm/comm.h"
#include "tests/support/gpu.h"
#include "tests/support/random.h"
#include "tests/support/reference.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 64, GUARD_BYTES = 64, POISON = 0xa5, RANKS_IN_ORDER = 8 };

/* The input, the output and the bias lie in one arena, between guards. `expected` is the whole arena as it should be
 * after the call, so a stray write shows too. */
struct trial {
    struct trial_form form;
    int rank, nranks;
    size_t block, arena_size;
    size_t input_at, output_at, bias_at;
    size_t input_blocks, output_blocks; /* 0 where this rank has none */
    char *arena, *expected;
    char *used; /* by the call: the arena, or its twin on the GPU */
    ncclComm_t comm;
    void *registration;
    ncclResult_t result;
};

static size_t count_input_blocks(const struct trial *trial, int rank) {
    enum tutti_collective collective = trial->form.collective;
    if ((collective == TUTTI_BROADCAST || collective == TUTTI_SCATTER) && rank != trial->form.root)
        return 0;
    bool all = collective == TUTTI_REDUCE_SCATTER || collective == TUTTI_SCATTER || collective == TUTTI_ALL_TO_ALL;
    return all ? (size_t)trial->nranks : 1;
}

static size_t count_output_blocks(const struct trial *trial) {
    enum tutti_collective collective = trial->form.collective;
    if ((collective == TUTTI_REDUCE || collective == TUTTI_GATHER) && trial->rank != trial->form.root)
        return 0;
    bool all = collective == TUTTI_ALL_GATHER || collective == TUTTI_GATHER || collective == TUTTI_ALL_TO_ALL;
    return all ? (size_t)trial->nranks : 1;
}

enum { SCALAR_PART = MAX_RANKS, BIAS_PART };

/* Any rank can make any part of any rank's data. */
static void fill(const struct trial *trial, void *buffer, int rank, size_t part) {
    const struct trial_form *form = &trial->form;
    reference_fill(buffer, part == SCALAR_PART ? 1 : form->count, form->type, form->fnuz, form->exact,
                   form->seed * 1000003 + (uint64_t)rank * 101 + part);
}

static void expect_reduction(const struct trial *trial, char *output) {
    const struct trial_form *form = &trial->form;
    char *blocks = malloc(trial->block * (size_t)trial->nranks + 1);
    const void *inputs[MAX_RANKS], *scalars[MAX_RANKS];
    uint64_t factors[MAX_RANKS];
    for (int rank = 0; rank < trial->nranks; rank++) {
        char *block = blocks + (size_t)rank * trial->block;
        fill(trial, block, rank, form->collective == TUTTI_REDUCE_SCATTER ? (size_t)trial->rank : 0);
        fill(trial, &factors[rank], rank, SCALAR_PART);
        inputs[rank] = block;
        scalars[rank] = &factors[rank];
    }
    reference_reduce(
        &(struct reference_job){form->type, form->op, form->fnuz, form->count, trial->nranks, inputs, scalars}, output);
    const void *with_bias[] = {output, trial->arena + trial->bias_at};
    if (form->bias)
        reference_reduce(&(struct reference_job){form->type, form->op > ncclMin ? ncclSum : form->op, form->fnuz,
                                                 form->count, 2, with_bias, NULL},
                         output);
    free(blocks);
}

static void expect(const struct trial *trial) {
    enum tutti_collective collective = trial->form.collective;
    memcpy(trial->expected, trial->arena, trial->arena_size);
    for (size_t block = 0; block < trial->output_blocks; block++) {
        char *output = trial->expected + trial->output_at + block * trial->block;
        if (tutti_reduces(collective))
            expect_reduction(trial, output);
        else
            fill(trial, output,
                 collective == TUTTI_BROADCAST || collective == TUTTI_SCATTER ? trial->form.root : (int)block,
                 collective == TUTTI_SCATTER || collective == TUTTI_ALL_TO_ALL ? (size_t)trial->rank : 0);
    }
}

/* The buffers are aligned for their elements, and for no more; except that on a GPU they often are for vectors. */
static void lay_out(struct trial *trial) {
    size_t gap = GUARD_BYTES + (on_gpu && trial->form.seed % 3 != 1 ? 0 : reference_size(trial->form.type)),
           own = ((size_t)trial->rank + (trial->form.at_next_block >> trial->rank & 1)) % (size_t)trial->nranks *
                 trial->block;
    trial->input_blocks = count_input_blocks(trial, trial->rank);
    trial->output_blocks = count_output_blocks(trial);
    size_t input_size = trial->input_blocks * trial->block, output_size = trial->output_blocks * trial->block;
    trial->input_at = trial->output_at = gap;
    if (!(trial->form.in_place >> trial->rank & 1) || !input_size || !output_size)
        trial->output_at += input_size + gap;
    else if (input_size < output_size)
        trial->input_at += own;
    else if (input_size > output_size)
        trial->output_at += own;
    trial->bias_at = tutti_max(trial->input_at + input_size, trial->output_at + output_size) + gap;
    trial->arena_size = trial->bias_at + (trial->form.bias ? trial->block + gap : 0);
}

static ncclResult_t call_with_config(const struct trial_form *f, const void *input, void *output, ncclRedOp_t op,
                                     ncclComm_t comm) {
    switch (f->collective) {
    case TUTTI_ALL_REDUCE:
        return ncclAllReduceConfig(input, output, f->count, f->type, op, comm, gpu_stream, f->config);
    case TUTTI_REDUCE:
        return ncclReduceConfig(input, output, f->count, f->type, op, f->root, comm, gpu_stream, f->config);
    case TUTTI_REDUCE_SCATTER:
        return ncclReduceScatterConfig(input, output, f->count, f->type, op, comm, gpu_stream, f->config);
    case TUTTI_ALL_GATHER:
        return ncclAllGatherConfig(input, output, f->count, f->type, comm, gpu_stream, f->config);
    case TUTTI_BROADCAST:
        return ncclBroadcastConfig(input, output, f->count, f->type, f->root, comm, gpu_stream, f->config);
    case TUTTI_GATHER:
        return ncclGatherConfig(input, output, f->count, f->type, f->root, comm, gpu_stream, f->config);
    case TUTTI_SCATTER:
        return ncclScatterConfig(input, output, f->count, f->type, f->root, comm, gpu_stream, f->config);
    default:
        return ncclAlltoAllConfig(input, output, f->count, f->type, comm, gpu_stream, f->config);
    }
}

static ncclResult_t call(const struct trial *trial, ncclRedOp_t op, ncclComm_t comm) {
    struct trial_form given = trial->form, *f = &given;
    if (f->as_bytes >> trial->rank & 1 && !tutti_reduces(f->collective)) {
        f->count = trial->block;
        f->type = ncclUint8;
    }
    const void *input = trial->input_blocks ? trial->used + trial->input_at : NULL;
    void *output = trial->output_blocks ? trial->used + trial->output_at : NULL;
    if (f->config)
        return call_with_config(f, input, output, op, comm);
    switch (f->collective) {
    case TUTTI_ALL_REDUCE:
        return f->bias ? ncclAllReduceWithBias(input, output, f->count, f->type, op, comm, gpu_stream,
                                               trial->used + trial->bias_at)
                       : ncclAllReduce(input, output, f->count, f->type, op, comm, gpu_stream);
    case TUTTI_REDUCE:
        return ncclReduce(input, output, f->count, f->type, op, f->root, comm, gpu_stream);
    case TUTTI_REDUCE_SCATTER:
        return ncclReduceScatter(input, output, f->count, f->type, op, comm, gpu_stream);
    case TUTTI_ALL_GATHER:
        return ncclAllGather(input, output, f->count, f->type, comm, gpu_stream);
    case TUTTI_BROADCAST:
        return input == output ? ncclBcast(output, f->count, f->type, f->root, comm, gpu_stream)
                               : ncclBroadcast(input, output, f->count, f->type, f->root, comm, gpu_stream);
    case TUTTI_GATHER:
        return ncclGather(input, output, f->count, f->type, f->root, comm, gpu_stream);
    case TUTTI_SCATTER:
        return ncclScatter(input, output, f->count, f->type, f->root, comm, gpu_stream);
    default:
        return (f->seed % 2 ? ncclAllToAll : ncclAlltoAll)(input, output, f->count, f->type, comm, gpu_stream);
    }
}

static bool is_mapped(const struct trial *trial) {
    return !on_gpu && trial->form.mapped >> trial->rank & 1;
}

static void move_to_gpu(struct trial *trial) {
    trial->used = gpu_allocate(trial->arena_size);
    gpu_copy(trial->used, trial->arena, trial->arena_size);
    if (trial->form.mapped >> trial->rank & 1)
        trial->result = ncclCommRegister(trial->comm, trial->used, trial->arena_size, &trial->registration);
}

static void move_from_gpu(struct trial *trial) {
    ncclResult_t state = await_gpu(trial->comm);
    trial->result = trial->result ?: state;
    /* A revoked communicator shows no error, though its kernels were stopped. */
    if (!trial->result && trial->comm->revoked)
        trial->result = ncclInvalidUsage;
    gpu_copy(trial->arena, trial->used, trial->arena_size);
    assert_ok(ncclCommDeregister(trial->comm, trial->registration));
    hip(hipFree, trial->used);
}

struct trial *trial_start(const struct trial_form *form, ncclComm_t comm) {
    struct trial *trial = malloc(sizeof *trial);
    *trial = (struct trial){.form = *form, .block = form->count * reference_size(form->type), .comm = comm};
    trial->form.fnuz |= gpu_has_fnuz;
    assert_ok(ncclCommUserRank(comm, &trial->rank));
    assert_ok(ncclCommCount(comm, &trial->nranks));
    lay_out(trial);
    void *arena = is_mapped(trial) ? NULL : malloc(trial->arena_size);
    if (!arena)
        assert_ok(tuttiMemAllocHost(&arena, trial->arena_size));
    trial->arena = memset(arena, POISON, trial->arena_size);
    trial->expected = malloc(trial->arena_size);
    for (size_t block = 0; block < trial->input_blocks; block++)
        fill(trial, trial->arena + trial->input_at + block * trial->block, trial->rank, block);
    if (form->bias)
        fill(trial, trial->arena + trial->bias_at, trial->rank, BIAS_PART);
    expect(trial);
    trial->used = trial->arena;
    if (on_gpu)
        move_to_gpu(trial);

    ncclRedOp_t op = (ncclRedOp_t)form->op;
    uint64_t scalar;
    fill(trial, &scalar, trial->rank, SCALAR_PART);
    if (form->op == TUTTI_PRE_MUL_SUM && !trial->result)
        trial->result = ncclRedOpCreatePreMulSum(&op, &scalar, form->type, ncclScalarHostImmediate, comm);
    if (trial->result)
        return trial;
    trial->result = call(trial, op, comm);
    if (form->op == TUTTI_PRE_MUL_SUM)
        assert_ok(ncclRedOpDestroy(op, comm));
    return trial;
}

static ncclResult_t conclude(struct trial *trial) {
    const struct trial_form *f = &trial->form;
    if (on_gpu)
        move_from_gpu(trial);
    ncclResult_t result = trial->result;
    if (!result && memcmp(trial->arena, trial->expected, trial->arena_size) != 0) {
        size_t at = 0;
        while (trial->arena[at] == trial->expected[at])
            at++;
        fprintf(stderr,
                "rank %d of %d: %s of %zu %s, %s, root %d, in place %lx, mapped %lx, bias %d, seed %lu: byte %ld of "
                "the output is wrong\n",
                trial->rank, trial->nranks, tutti_collective_names[f->collective], f->count, tutti_type_names[f->type],
                tutti_op_names[f->op], f->root, f->in_place, f->mapped, f->bias, f->seed,
                (long)(at - trial->output_at));
        fail();
    }
    if (is_mapped(trial))
        assert_ok(ncclMemFree(trial->arena));
    else
        free(trial->arena);
    free(trial->expected);
    free(trial);
    return result;
}

void trial_finish(struct trial *trial) {
    assert_ok(conclude(trial));
}

ncclResult_t try_trial(const struct trial_form *form, ncclComm_t comm) {
    return conclude(trial_start(form, comm));
}

void run_trial(const struct trial_form *form, ncclComm_t comm) {
    trial_finish(trial_start(form, comm));
}

static size_t draw_count(uint64_t *state, ncclDataType_t type, size_t largest) {
    size_t bytes = largest >> random_below(state, (uint64_t)(64 - __builtin_clzl(largest)));
    if (random_below(state, 2))
        return random_below(state, bytes / reference_size(type) + 1);
    size_t edge = (random_below(state, 2) ? bytes : bytes / 4 * 3) / reference_size(type);
    return edge ? edge - 1 + random_below(state, 3) : 0;
}

/* For no rank, for all, or for some. */
static uint64_t draw_ranks(uint64_t *state) {
    uint64_t choices[] = {0, UINT64_MAX, random_bits(state)};
    return choices[random_below(state, TUTTI_LENGTH(choices))];
}

struct trial_form draw_trial(uint64_t *state, int nranks, size_t largest) {
    struct trial_form form = {.collective = random_below(state, TUTTI_ALL_TO_ALL + 1)};
    form.type = random_below(state, ncclNumTypes);
    form.op = tutti_reduces(form.collective) ? (int)random_below(state, TUTTI_PRE_MUL_SUM + 1) : 0;
    form.count = draw_count(state, form.type, largest);
    form.root = (int)random_below(state, (uint64_t)nranks);
    form.in_place = draw_ranks(state);
    form.mapped = draw_ranks(state);
    form.bias = form.collective == TUTTI_ALL_REDUCE && !random_below(state, 3);
    form.seed = random_bits(state);
    return form;
}

bool is_in_rank_order(const char *algorithm) {
    return strcmp(algorithm, "Direct") == 0 || strcmp(algorithm, "TwoShot") == 0;
}

void enter_node_of_two(struct rank *self) {
    setenv("NCCL_HOSTID", format_text("node%d", self->rank / 2), 1);
}

void run_random_trials(ncclComm_t comm, int trials, size_t largest) {
    const char *algorithms = getenv("NCCL_ALGO");
    int nranks = 0;
    assert_ok(ncclCommCount(comm, &nranks));
    uint64_t state = test_seed() * MAX_RANKS + (uint64_t)nranks;
    for (int i = 0; i < (SANITIZED ? trials / 4 + 1 : trials); i++) {
        struct trial_form form = draw_trial(&state, nranks, largest);
        form.exact = !getenv("TUTTI_DETERMINISTIC") &&
                     (nranks > RANKS_IN_ORDER || (algorithms && !is_in_rank_order(algorithms)));
        run_trial(&form, comm);
    }
}
