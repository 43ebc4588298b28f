/* Counts past 2^31. Inputs are untouched pages with a few marks, so that a test needs about 2 GiB for each output. */
#include "tests/support/job.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The sanitizers' shadow memory would multiply that, so they run the same code at a small size. */
#define COUNT (((size_t)1 << (SANITIZED ? 24 : 31)) + 4099)
enum { MARK_SPACING = 1000003 };

static char *map_bytes(void) {
    char *bytes = mmap(NULL, COUNT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_true(bytes != MAP_FAILED);
    return bytes;
}

static char mark_at(size_t from_end, int factor) {
    return (char)((from_end / MARK_SPACING % 31 + 1) * (size_t)factor);
}

static char *make_input(int factor) {
    char *input = map_bytes();
    for (size_t from_end = 0; from_end < COUNT; from_end += MARK_SPACING)
        input[COUNT - 1 - from_end] = mark_at(from_end, factor);
    return input;
}

static char *make_output(void) {
    char *output = map_bytes();
    madvise(output, COUNT, MADV_HUGEPAGE);
    return memset(output, 0x7f, COUNT);
}

static void assert_marks_and_zeros(char *output, int factor) {
    for (size_t from_end = 0; from_end < COUNT; from_end += MARK_SPACING) {
        assert_int_equal(output[COUNT - 1 - from_end], mark_at(from_end, factor));
        output[COUNT - 1 - from_end] = 0;
    }
    assert_true(!output[0] && memcmp(output, output + 1, COUNT - 1) == 0);
}

static void reduce_broadcast_and_send(struct rank *self) {
    char *input = make_input(self->rank + 1), *output = self->rank ? make_output() : NULL;
    assert_ok(ncclReduce(input, output, COUNT, ncclInt8, ncclSum, 1, self->comm, NULL));
    if (output)
        assert_marks_and_zeros(output, 3);
    assert_ok(ncclBcast(output ? output : input, COUNT, ncclInt8, 0, self->comm, NULL));
    if (output)
        assert_marks_and_zeros(output, 1);
    assert_ok(output ? ncclRecv(output, COUNT, ncclInt8, 0, self->comm, NULL)
                     : ncclSend(input, COUNT, ncclInt8, 1, self->comm, NULL));
    if (output)
        assert_marks_and_zeros(output, 1);
}

static void over_shared_memory_in_one_step(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_ranks(2, reduce_broadcast_and_send);
}

static void over_sockets_in_slices(void **state) {
    setenv("NCCL_ALGO", "Ring", 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_ranks(2, reduce_broadcast_and_send);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {TEST(over_shared_memory_in_one_step), TEST(over_sockets_in_slices)};
    return RUN_TESTS(tests, argc, argv);
}
