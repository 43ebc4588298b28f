/* The API's values, and what bad arguments get: an error code and a message, with no harm done. */
#include "tests/support/forked.h"
#include "tests/support/job.h"

#include <stdlib.h>
#include <string.h>

#define assert_invalid(call, text) assert_error(call, ncclInvalidArgument, text)

static void values_are_rccls(void **state) {
    const int values[][2] = {
        {ncclUnhandledCudaError, 1},
        {ncclSystemError, 2},
        {ncclInternalError, 3},
        {ncclInvalidArgument, 4},
        {ncclInvalidUsage, 5},
        {ncclRemoteError, 6},
        {ncclInProgress, 7},
        {ncclTimeout, 8},
        {ncclUint8, 1},
        {ncclInt32, 2},
        {ncclUint32, 3},
        {ncclInt64, 4},
        {ncclUint64, 5},
        {ncclFloat16, 6},
        {ncclFloat32, 7},
        {ncclFloat64, 8},
        {ncclBfloat16, 9},
        {ncclFloat8e4m3, 10},
        {ncclFloat8e5m2, 11},
        {ncclProd, 1},
        {ncclMax, 2},
        {ncclMin, 3},
        {ncclAvg, 4},
        {sizeof(ncclUniqueId), 128},
        {sizeof(ncclSimInfo_t), 24},
        {NCCL_VERSION(2, 8, 4), 2804},
        {NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH), 23004},
    };
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        assert_int_equal(values[i][0], values[i][1]);
    int version = 0;
    assert_ok(ncclGetVersion(&version));
    assert_int_equal(version, 23004);
    for (int result = 0; result < ncclNumResults; result++)
        assert_string_not_equal(ncclGetErrorString(result), ncclGetErrorString(result + 1));
    assert_string_equal(ncclGetErrorString(-1), "unknown result code");
}

static void call_badly(struct rank *self) {
    ncclComm_t comm = self->comm;
    int in[8] = {1, 2, 3, 4, 5, 6, 7, 8}, out[8] = {0};
    assert_invalid(ncclAllReduce(in, out, 4, ncclInt32, ncclSum, NULL, NULL),
                   "ncclAllReduce: the communicator is null");
    assert_invalid(ncclAllReduce(in, out, 4, ncclInt32, ncclSum, (ncclComm_t)(uint64_t[]){1}, NULL),
                   "is not a communicator");
    assert_invalid(ncclAllReduce(NULL, out, 4, ncclInt32, ncclSum, comm, NULL), "sendbuff is null");
    assert_invalid(ncclAllReduce(in, NULL, 4, ncclInt32, ncclSum, comm, NULL), "recvbuff is null");
    assert_invalid(ncclAllReduce(in, out, 4, ncclNumTypes, ncclSum, comm, NULL), "datatype 12");
    assert_invalid(ncclAllReduce(in, out, 4, -1, ncclSum, comm, NULL), "datatype -1");
    assert_invalid(ncclAllReduce(in, out, 4, ncclInt32, ncclNumOps, comm, NULL), "op 5");
    assert_invalid(ncclAllReduce(in, out, 4, ncclInt32, -1, comm, NULL), "op -1");
    assert_invalid(ncclAllReduce(in, out, 4, ncclInt32, ncclSum, comm, (hipStream_t)in), "the stream must be null");
    assert_invalid(ncclAllReduce(in, out, (size_t)-1, ncclInt32, ncclSum, comm, NULL), "more than sendbuff can hold");
    assert_invalid(ncclAllGather(in, out, (size_t)1 << 62, ncclInt32, comm, NULL), "can hold");
    assert_invalid(ncclAllReduce(in, in + 1, 4, ncclInt32, ncclSum, comm, NULL), "overlap");
    assert_invalid(ncclAllGather(out + 1, out, 4, ncclInt32, comm, NULL), "not in place");
    assert_invalid(ncclReduceScatter(in, in + 2, 4, ncclInt32, ncclSum, comm, NULL), "not in place");
    assert_invalid(ncclAllReduce(in, (char *)out + 1, 4, ncclInt32, ncclSum, comm, NULL), "not aligned for int32");
    assert_invalid(ncclAllReduceWithBias(in, out, 4, ncclInt32, ncclSum, comm, NULL, NULL), "acc is null");
    assert_invalid(ncclAllReduceWithBias(in, out, 4, ncclInt32, ncclSum, comm, NULL, out + 3), "acc overlaps recvbuff");
    assert_invalid(ncclReduce(in, out, 4, ncclInt32, ncclSum, 2, comm, NULL), "root 2 is not one of the ranks 0 to 1");
    assert_invalid(ncclBroadcast(in, out, 4, ncclInt32, -1, comm, NULL), "root -1");
    assert_invalid(ncclGather(NULL, out, 4, ncclInt32, 0, comm, NULL), "ncclGather: sendbuff is null");
    assert_invalid(ncclScatter(in, NULL, 4, ncclInt32, 0, comm, NULL), "ncclScatter: recvbuff is null");
    assert_invalid(ncclSend(in, 4, ncclInt32, 2, comm, NULL), "peer 2");
    assert_invalid(ncclRecv(NULL, 4, ncclInt32, 0, comm, NULL), "ncclRecv: recvbuff is null");
    for (int i = 0; i < 8; i++)
        assert_true(in[i] == i + 1 && out[i] == 0);
    assert_comm_works(comm);
}

static void bad_calls_leave_the_communicator_usable_and_the_buffers_untouched(void **state) {
    assert_contains(run_ranks(2, call_badly), "WARN: ncclAllReduce: sendbuff is null");
    setenv("NCCL_DEBUG", "NONE", 1);
    assert_string_equal(run_ranks(2, call_badly), "");
}

static void misuse_operators(struct rank *self) {
    ncclComm_t other;
    ncclRedOp_t op;
    float value = 2;
    assert_ok(ncclCommInitAll(&other, 1, NULL));
    assert_invalid(ncclRedOpCreatePreMulSum(NULL, &value, ncclFloat32, ncclScalarDevice, other), "op is null");
    assert_invalid(ncclRedOpCreatePreMulSum(&op, NULL, ncclFloat32, ncclScalarDevice, other), "scalar is null");
    assert_invalid(ncclRedOpCreatePreMulSum(&op, &value, 99, ncclScalarDevice, other), "datatype 99");
    assert_invalid(ncclRedOpCreatePreMulSum(&op, &value, ncclFloat32, 2, other), "residence 2");
    assert_ok(ncclRedOpCreatePreMulSum(&op, &value, ncclFloat32, ncclScalarHostImmediate, other));
    assert_ok(ncclRedOpCreatePreMulSum(&(ncclRedOp_t){0}, &value, ncclFloat32, ncclScalarDevice, self->comm));
    assert_invalid(ncclAllReduce(&value, &value, 1, ncclFloat32, op, self->comm, NULL), "not created on this");
    assert_invalid(ncclAllReduce(&value, &value, 1, ncclInt32, op, other, NULL), "created for float");
    assert_invalid(ncclRedOpDestroy(ncclSum, other), "op 0");
    assert_ok(ncclRedOpDestroy(op, other));
    assert_invalid(ncclRedOpDestroy(op, other), "has been destroyed");
    assert_invalid(ncclAllReduce(&value, &value, 1, ncclFloat32, op, other, NULL), "has been destroyed");
    assert_true(value == 2);
    assert_ok(ncclCommDestroy(other));
}

static void an_operator_belongs_to_its_communicator_and_type(void **state) {
    run_ranks(1, misuse_operators);
}

static void init_badly(struct rank *self) {
    ncclComm_t comm = (ncclComm_t)self;
    assert_invalid(ncclGetUniqueId(NULL), "uniqueId is null");
    assert_invalid(ncclCommInitRank(NULL, 1, self->id, 0), "comm is null");
    assert_invalid(ncclCommInitRank(&comm, 0, self->id, 0), "the number of ranks is 0");
    assert_null(comm);
    assert_invalid(ncclCommInitRank(&comm, 2, self->id, 2), "rank 2 is not one of 0 to 1");
    assert_invalid(ncclCommInitRank(&comm, 2, self->id, -1), "rank -1");
    assert_invalid(ncclCommInitRank(&comm, 1, (ncclUniqueId){"junk"}, 0), "did not come from");
    assert_invalid(ncclCommInitRankScalable(&comm, 1, 0, 0, &self->id, NULL), "nId is 0");
    assert_invalid(ncclCommInitRankScalable(&comm, 1, 0, 1, NULL, NULL), "commIds is null");
    assert_invalid(ncclCommInitAll(&comm, -1, NULL), "the number of ranks is -1");
    assert_invalid(ncclCommInitAll(&comm, 1, (int[]){-2}), "devlist[0] is -2");
    assert_invalid(tuttiCommInitFromEnv(NULL), "comm is null");

    ncclConfig_t config = {0};
    assert_invalid(ncclCommInitRankConfig(&comm, 1, self->id, 0, &config), "NCCL_CONFIG_INITIALIZER");
    config = (ncclConfig_t)NCCL_CONFIG_INITIALIZER;
    config.blocking = 2;
    assert_invalid(ncclCommInitRankConfig(&comm, 1, self->id, 0, &config), "blocking is 2, but must be 0 or 1");
    config.blocking = 1;
    config.minCTAs = 8;
    config.maxCTAs = 4;
    assert_invalid(ncclCommInitRankConfig(&comm, 1, self->id, 0, &config), "minCTAs, 8, is above");
    setenv("TUTTI_TIMEOUT", "soon", 1);
    assert_invalid(ncclCommInitRank(&comm, 1, self->id, 0), "TUTTI_TIMEOUT=soon");
    unsetenv("TUTTI_TIMEOUT");
    assert_ok(ncclCommInitRank(&self->comm, 1, self->id, 0));
    assert_invalid(ncclCommSplit(self->comm, 0, 0, NULL, NULL), "newcomm is null");
    assert_comm_works(self->comm);
}

static void a_rejected_init_does_not_use_up_its_id(void **state) {
    run_ranks(1, init_badly, .joins_by_itself = true);
}

static void reject_in_a_binding(struct rank *self) {
    int value = 1;
    assert_invalid(tuttiCommRejectCollective(NULL), "the communicator is null");
    assert_ok(tuttiCommRejectCollective(self->comm));
    assert_comm_works(self->comm);
    meet(self);
    if (self->rank == 0)
        assert_ok(tuttiCommRejectCollective(self->comm));
    assert_error(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, self->comm, NULL), ncclInvalidUsage, "AllReduce");
}

static void a_collective_that_a_binding_rejects_counts(void **state) {
    run_ranks(2, reject_in_a_binding);
}

static void ask_badly(struct rank *self) {
    int number;
    void *memory = &number;
    assert_invalid(ncclGetVersion(NULL), "version is null");
    assert_invalid(ncclCommCount(NULL, &number), "the communicator is null");
    assert_invalid(ncclCommUserRank(self->comm, NULL), "ncclCommUserRank");
    assert_invalid(ncclCommCuDevice(self->comm, NULL), "ncclCommCuDevice");
    assert_invalid(ncclCommGetAsyncError(self->comm, NULL), "asyncError is null");
    assert_invalid(ncclMemAlloc(NULL, 1), "ptr is null");
    assert_invalid(ncclMemFree(memory), "did not come from ncclMemAlloc");
    assert_error(ncclMemAlloc(&memory, SIZE_MAX), ncclSystemError, "out of memory");
    assert_null(memory);
    assert_ok(tuttiMemAllocHost(&memory, 100));
    assert_invalid(ncclMemFree((char *)memory + 1), "did not come from");
    assert_ok(ncclMemFree(memory));
    assert_invalid(ncclMemFree(memory), "freed already");
    assert_invalid(ncclCommRegister(self->comm, NULL, 1, &memory), "buff is null");
    assert_invalid(ncclCommRegister(self->comm, &number, 1, NULL), "handle");
    assert_error(ncclCommDeregister(self->comm, &number), ncclInvalidUsage, "is not registered");
    assert_ok(ncclCommDeregister(self->comm, NULL));
    assert_ok(ncclMemFree(NULL));
    assert_ok(ncclCommFinalize(NULL));
    assert_ok(ncclCommAbort(NULL));
}

static void queries_memory_and_registration_check_their_arguments(void **state) {
    run_ranks(1, ask_badly);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(values_are_rccls),
        TEST(bad_calls_leave_the_communicator_usable_and_the_buffers_untouched),
        TEST(an_operator_belongs_to_its_communicator_and_type),
        TEST(a_rejected_init_does_not_use_up_its_id),
        TEST(a_collective_that_a_binding_rejects_counts),
        TEST(queries_memory_and_registration_check_their_arguments),
    };
    return RUN_TESTS(tests, argc, argv);
}
