/* What holds of floats whatever the order of folding: batch invariance under a pinned tree, finite averages, and the
 * error of 16-bit sums. Each call runs on host buffers and on the simulated GPU. */
#include "tests/support/gpu.h"
#include "tests/support/random.h"
#include "tests/support/reference.h"
#include "tests/support/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A row's length is prime, so that rows straddle the parts of a plan and the vectors of a kernel. */
enum { ROW = 67 };

struct call {
    enum tutti_collective collective;
    ncclDataType_t type;
    ncclRedOp_t op;
    size_t rows;
    bool has_bias; /* of zeros */
};

static bool has_result(const struct rank *self, struct call call) {
    return call.collective != TUTTI_REDUCE || self->rank == self->nranks - 1;
}

static void issue(const struct rank *self, struct call call, char *buffer, const char *bias, hipStream_t stream) {
    size_t count = call.rows * ROW;
    if (call.collective == TUTTI_REDUCE_SCATTER)
        assert_ok(ncclReduceScatter(buffer + count * reference_size(call.type), buffer, count, call.type, call.op,
                                    self->comm, stream));
    else if (call.collective == TUTTI_REDUCE)
        assert_ok(ncclReduce(buffer, buffer, count, call.type, call.op, self->nranks - 1, self->comm, stream));
    else if (call.has_bias)
        assert_ok(ncclAllReduceWithBias(buffer, buffer, count, call.type, call.op, self->comm, stream, bias));
    else
        assert_ok(ncclAllReduce(buffer, buffer, count, call.type, call.op, self->comm, stream));
}

/* Reduces a batch of equal rows. Gives the result, which the caller frees. */
static char *reduce_rows(const struct rank *self, struct call call, const void *row, bool on_device) {
    size_t row_bytes = ROW * reference_size(call.type), block = call.rows * row_bytes;
    size_t filled = block * (call.collective == TUTTI_REDUCE_SCATTER ? (size_t)self->nranks + 1 : 1);
    char *host = calloc(filled + block, 1);
    for (size_t offset = 0; offset < filled; offset += row_bytes)
        memcpy(host + offset, row, row_bytes);
    if (!on_device) {
        issue(self, call, host, host + filled, NULL);
        return host;
    }
    char *device = gpu_allocate(filled + block);
    gpu_copy(device, host, filled + block);
    issue(self, call, device, device + filled, gpu_stream);
    assert_ok(await_gpu(self->comm));
    gpu_copy(host, device, block);
    hip(hipFree, device);
    return host;
}

/* All ranks compare with the last one's result for one row on the host. */
static void assert_batch_invariant(const struct rank *self, struct call call, size_t most_rows) {
    uint64_t row[ROW];
    size_t row_bytes = ROW * reference_size(call.type);
    reference_fill(row, ROW, call.type, false, false, (uint64_t)self->rank);
    call.rows = 1;
    char *alone = reduce_rows(self, call, row, false);
    assert_ok(ncclBcast(alone, ROW, call.type, self->nranks - 1, self->comm, NULL));
    const size_t batches[] = {1, 3, most_rows};
    for (size_t i = 0; i < (on_gpu ? 2 : 1) * TUTTI_LENGTH(batches); i++) {
        call.rows = batches[i % TUTTI_LENGTH(batches)];
        char *batch = reduce_rows(self, call, row, i >= TUTTI_LENGTH(batches));
        for (size_t j = 0; j < call.rows && has_result(self, call); j++)
            assert_int_equal(memcmp(batch + j * row_bytes, alone, row_bytes), 0);
        free(batch);
    }
    free(alone);
}

static void reduce_batches(struct rank *self) {
    enum { SEVERAL_SLICES = 1100, SEVERAL_CHANNELS = 40 };
    assert_batch_invariant(self, (struct call){TUTTI_ALL_REDUCE, ncclFloat32, .op = ncclSum}, SEVERAL_SLICES);
    assert_batch_invariant(self, (struct call){TUTTI_ALL_REDUCE, ncclBfloat16, .op = ncclAvg}, SEVERAL_CHANNELS);
    assert_batch_invariant(self, (struct call){TUTTI_REDUCE, ncclFloat64, .op = ncclSum}, SEVERAL_SLICES);
    assert_batch_invariant(self, (struct call){TUTTI_REDUCE_SCATTER, ncclFloat32, .op = ncclSum}, SEVERAL_CHANNELS);
    assert_batch_invariant(self, (struct call){TUTTI_REDUCE_SCATTER, ncclFloat16, .op = ncclAvg}, SEVERAL_CHANNELS);
}

static void enter_gpu_in_node_of_two(struct rank *self) {
    enter_node_of_two(self);
    enter_gpu(self);
}

static void use_few_blocks(void) {
    use_simulator("hip6");
    setenv("NCCL_MAX_CTAS", "2", 1);
    setenv("SIM_GPU_THREADS", "64", 1);
}

static void under_a_pinned_tree_a_rows_bits_do_not_depend_on_its_batch(void **state) {
    setenv("NCCL_ALGO", "allreduce:tree", 1);
    run_ranks(4, reduce_batches);
    run_ranks(11, reduce_batches);
    setenv("NCCL_ALGO", "Tree,TwoLevelTree", 1);
    run_ranks(10, reduce_batches, .before = enter_node_of_two);
}

static void nor_on_whether_a_gpu_reduces_it(void **state) {
    use_few_blocks();
    setenv("NCCL_ALGO", "ring,tree;allreduce:tree", 1);
    run_on_gpus(7, reduce_batches);
    setenv("NCCL_ALGO", "TwoLevelTree", 1);
    run_ranks(10, reduce_batches, .before = enter_gpu_in_node_of_two);
}

/* As a share of the type's largest value. The first two elements are the extremes on all ranks. */
static double share_of_largest(int rank, int element) {
    if (element < 2)
        return element ? -1 : 1;
    return (1 - (rank + element) % 5 / 8.0) * ((rank * 3 + element) % 7 ? 1 : -1);
}

static void assert_averages_are_right(const struct rank *self, struct call call, const char *averages) {
    static const int precisions[ncclNumTypes] = {[ncclFloat16] = 11, [ncclFloat32] = 21,   [ncclFloat64] = 50,
                                                 [ncclBfloat16] = 8, [ncclFloat8e4m3] = 4, [ncclFloat8e5m2] = 3};
    double largest = reference_largest(call.type, gpu_has_fnuz);
    for (int i = 0; i < ROW - 1; i++) {
        double sum = 0;
        for (int rank = 0; rank < self->nranks; rank++) {
            uint64_t input;
            reference_encode(call.type, gpu_has_fnuz, share_of_largest(rank, i) * largest, &input);
            sum += reference_decode(call.type, gpu_has_fnuz, &input) / largest;
        }
        double found = reference_decode(call.type, gpu_has_fnuz, averages + i * reference_size(call.type)) / largest;
        if (!(fabs(found - sum / self->nranks) <= ldexp(1, -precisions[call.type])))
            fail_msg("%s of %s: element %d is %g of the largest value, not %g", tutti_collective_names[call.collective],
                     tutti_type_names[call.type], i, found, sum / self->nranks);
    }
}

/* The last element is the least subnormal, which shares a vector with sums that overflow. */
static void average_extremes(const struct rank *self, struct call call) {
    uint64_t row[ROW] = {0};
    size_t size = reference_size(call.type), last = (ROW - 1) * size;
    for (int i = 0; i < ROW - 1; i++)
        reference_encode(call.type, gpu_has_fnuz,
                         share_of_largest(self->rank, i) * reference_largest(call.type, gpu_has_fnuz),
                         (char *)row + i * size);
    ((char *)row)[last] = 1;
    char *on_host = reduce_rows(self, call, row, false),
         *on_device = on_gpu ? reduce_rows(self, call, row, true) : NULL;
    if (has_result(self, call)) {
        assert_averages_are_right(self, call, on_host);
        if (size <= 2 || (is_in_rank_order(self->argument) && self->nranks <= 16))
            assert_memory_equal(on_host + last, (char *)row + last, size);
        if (on_device)
            assert_memory_equal(on_device, on_host, ROW * size);
    }
    free(on_host);
    free(on_device);
}

static void all_reduce_extremes(struct rank *self) {
    for (ncclDataType_t type = ncclFloat16; type < ncclNumTypes; type++)
        average_extremes(self, (struct call){TUTTI_ALL_REDUCE, type, ncclAvg, 1, .has_bias = type == ncclFloat64});
}

static void average_extremes_every_way(struct rank *self) {
    all_reduce_extremes(self);
    for (ncclDataType_t type = ncclFloat16; type < ncclNumTypes; type++)
        for (enum tutti_collective collective = TUTTI_REDUCE; tutti_reduces(collective); collective++)
            average_extremes(self, (struct call){collective, type, ncclAvg, .rows = 1});
}

static void averages_of_the_largest_floats_are_finite_by_every_algorithm(void **state) {
    for (int algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++) {
        const char *name = tutti_algorithm_names[algorithm];
        setenv("NCCL_ALGO", name, 1);
        run_ranks(6, average_extremes_every_way, .argument = name,
                  .before = algorithm >= TUTTI_TWO_LEVEL ? enter_node_of_two : NULL);
        run_ranks(2 + algorithm % 3, average_extremes_every_way, .argument = name);
    }
}

static void gpus_give_the_same_averages(void **state) {
    static const struct {
        const char *algorithm;
        int nranks;
    } jobs[] = {{"Direct", 2}, {"TwoShot", 3}, {"Ring", 3}, {"Tree", 5}, {"RecursiveDoubling", 4}, {"Direct", 17}};
    use_few_blocks();
    setenv("SIM_GPUS", "gfx942", 1);
    setenv("TUTTI_FP8", "fnuz", 1);
    for (size_t i = 0; i < TUTTI_LENGTH(jobs); i++) {
        setenv("NCCL_ALGO", jobs[i].algorithm, 1);
        run_on_gpus(jobs[i].nranks, all_reduce_extremes, .argument = jobs[i].algorithm);
    }
}

enum { HOSTS = 4, HOST_SIZE = 3 };

static void enter_gpu_on_one_of_four_hosts(struct rank *self) {
    setenv("NCCL_HOSTID", format_text("node%d", self->rank / HOST_SIZE), 1);
    enter_gpu(self);
}

/* In the first element, a host's sum is exact in float32 and is lost in steps of 16 bits. The second is the largest. */
static double narrow_input(struct call call, int rank, int element) {
    uint64_t row[ROW], state = (uint64_t)rank * ROW + (uint64_t)element;
    if (element == 0)
        return rank >= HOST_SIZE ? 0 : rank ? 1 : call.type == ncclFloat16 ? 2048 : 256;
    if (element == 1)
        return call.op == ncclAvg ? reference_largest(call.type, false) : 0;
    reference_encode(call.type, false, (double)random_below(&state, 20001) / 1000 - 7, row);
    return reference_decode(call.type, false, row);
}

static void assert_within_bound(const struct rank *self, struct call call, const uint16_t *result, int roundings) {
    const double unit = ldexp(1, call.type == ncclFloat16 ? -11 : -8), divisor = call.op == ncclAvg ? self->nranks : 1;
    for (int i = 0; i < ROW; i++) {
        double sum = 0, magnitude = 0, found = reference_decode(call.type, false, &result[i]);
        for (int rank = 0; rank < self->nranks; rank++) {
            sum += narrow_input(call, rank, i) / divisor;
            magnitude += fabs(narrow_input(call, rank, i)) / divisor;
        }
        double bound = roundings == 1 ? unit * fabs(sum) + 1e-6 * magnitude : roundings * unit * magnitude;
        if (!(fabs(found - sum) <= (i || call.op == ncclAvg ? bound : 0)))
            fail_msg("%s of %s: element %d is %g, not %g", tutti_collective_names[call.collective],
                     tutti_type_names[call.type], i, found, sum);
    }
}

static void reduce_narrow_floats(struct rank *self) {
    for (int i = 0; i < 12; i++) {
        const struct call call = {i / 4, i & 1 ? ncclFloat16 : ncclBfloat16, i & 2 ? ncclAvg : ncclSum, .rows = 1};
        uint16_t row[ROW];
        for (int element = 0; element < ROW; element++)
            reference_encode(call.type, false, narrow_input(call, self->rank, element), &row[element]);
        char *on_host = reduce_rows(self, call, row, false), *on_device = reduce_rows(self, call, row, true);
        if (has_result(self, call)) {
            assert_within_bound(self, call, (const uint16_t *)on_host, *(const int *)self->argument);
            assert_memory_equal(on_device, on_host, sizeof row);
        }
        free(on_host);
        free(on_device);
    }
}

static void between_hosts_16_bit_floats_round_once_for_each_host_unless_deterministic(void **state) {
    static const char *const lists[] = {"Ring", "Tree;ReduceScatter:Ring", "TwoLevel;Reduce:Tree", "Chain"};
    use_few_blocks();
    for (size_t i = 0; i < TUTTI_LENGTH(lists); i++) {
        setenv("NCCL_ALGO", lists[i], 1);
        run_ranks(HOSTS * HOST_SIZE, reduce_narrow_floats, .before = enter_gpu_on_one_of_four_hosts,
                  .argument = &(int){HOSTS});
    }
    setenv("TUTTI_DETERMINISTIC", "1", 1);
    run_ranks(HOSTS * HOST_SIZE, reduce_narrow_floats, .before = enter_gpu_on_one_of_four_hosts, .argument = &(int){1});
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(under_a_pinned_tree_a_rows_bits_do_not_depend_on_its_batch),
        TEST(nor_on_whether_a_gpu_reduces_it),
        TEST(averages_of_the_largest_floats_are_finite_by_every_algorithm),
        TEST(gpus_give_the_same_averages),
        TEST(between_hosts_16_bit_floats_round_once_for_each_host_unless_deterministic),
    };
    return RUN_TESTS(tests, argc, argv);
}
