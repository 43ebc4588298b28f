#include "tests/support/network_trials.h"

#include "tests/support/command.h"
#include "tests/support/puts.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { BYTES = 1 << 20 };

void use_network(const char *plugin, const char *name) {
    setenv("NCCL_NET_PLUGIN", plugin, 1);
    setenv("NCCL_NET", name, 1);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    setenv("NCCL_P2P_DISABLE", "1", 1);
}

static void assert_sweep_passes(const char *options, int rows) {
    struct outcome outcome = run_with_tutti("tutti run -n 3 -- tutti perf all -n 1 -w 0 --json %s", options);
    assert_succeeded(outcome);
    assert_int_equal(count_occurrences(outcome.out, "\"collective\""), rows);
    assert_contains(outcome.out, "\n  \"wrong\": 0,");
    assert_string_equal(outcome.err, "");
}

void assert_matrix_passes(size_t large) {
    enum { TYPES = 12, OPERATORS = 6, REDUCING = 3, MOVING = 7 };
    assert_sweep_passes("-d all -o all -b 1000 -e 1000", TYPES * (REDUCING * OPERATORS + MOVING));
    assert_sweep_passes(format_text("-b %zu -e %zu", large, large), REDUCING + MOVING);
}

const char *assert_conforms(const char *arguments) {
    struct outcome outcome = run_with_tutti("tutti check-net -t %d %s", TEST_SECONDS, arguments);
    assert_succeeded(outcome);
    assert_contains(outcome.out, " passed, 0 failed\n");
    return outcome.out;
}

void send_from_remapped_memory(struct rank *self) {
    char *buffer = NULL;
    for (char turn = 1; turn <= 4; turn++) {
        buffer =
            mmap(buffer, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (buffer ? MAP_FIXED : 0), -1, 0);
        if (!buffer || buffer == MAP_FAILED)
            abort();
        memset(buffer, self->rank ? 0 : turn, BYTES);
        assert_ok(ncclBcast(buffer, BYTES, ncclInt8, 0, self->comm, NULL));
        assert_true(*buffer == turn && memcmp(buffer, buffer + 1, BYTES - 1) == 0);
    }
}

void put_to_each_other(struct rank *self) {
    struct test_window window;
    assert_ok(open_test_window(&window, self->comm, BYTES));
    assert_ok(put_bytes(&window, !self->rank, 0, BYTES, 0) ?: wait_for_signals(self->comm, !self->rank, 1));
    for (uint64_t round = 0; round < 3; round++)
        assert_ok(try_puts(&window, test_seed() + round));
    free_test_window(&window);
}

void disagree_on_the_count(struct rank *self) {
    char *buffer = calloc(1, BYTES);
    *buffer = (char)!self->rank;
    ncclResult_t result = ncclBcast(buffer, self->rank ? BYTES / 2 : BYTES, ncclInt8, 0, self->comm, NULL);
    assert_error(result ? result : await_change(self->comm, ncclSuccess), ncclInvalidUsage,
                 format_text("(%d bytes,", BYTES / 2));
    assert_int_equal(*buffer, !self->rank);
    free(buffer);
}

void lose_a_peer(struct rank *self) {
    char *buffer = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert_ok(ncclAllToAll(buffer, buffer + BYTES / 2, BYTES / 4, ncclInt8, self->comm, NULL));
    meet(self);
    if (self->rank)
        die(self);
    assert_error(ncclAllToAll(buffer, buffer + BYTES / 2, BYTES / 4, ncclInt8, self->comm, NULL), ncclRemoteError,
                 "rank 1 (");
    munmap(buffer, BYTES);
}
