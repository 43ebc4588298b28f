/* A path pulls or stages by what each has cost. This program's own process_vm_readv makes a pull very slow, or free. */

#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { BLOCK = 1 << 20, CALLS = 40, TRIALS_OF_EACH = 3 };

static bool pulls_are_free;
static int pulls;

/* A free one reads only its first part, which is the cookie. */
static ssize_t read_at_a_price(pid_t pid, const struct iovec *local, unsigned long local_count,
                               const struct iovec *remote, unsigned long remote_count, unsigned long flags) {
    pulls++;
    if (pulls_are_free)
        return syscall(SYS_process_vm_readv, pid, local, 1, remote, 1, flags) + (ssize_t)local[1].iov_len;
    usleep(50000);
    return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}
extern __typeof__(read_at_a_price) replacement __asm__("process_vm_readv") __attribute__((alias("read_at_a_price")));

static void count_pulls(struct rank *self) {
    static char input[BLOCK], output[2 * BLOCK];
    for (uint64_t i = 0; i < CALLS; i++)
        if (pulls_are_free)
            assert_ok(ncclAllGather(input, output, BLOCK, ncclInt8, self->comm, NULL));
        else
            run_trial(&(struct trial_form){TUTTI_ALL_GATHER, ncclInt8, .count = BLOCK - i, .seed = i}, self->comm);
    /* The choice just after a trial may come before its result. */
    assert_in_range(abs(pulls - *(const int *)self->argument), 0, 2);
}

static void assert_pulls(bool are_free, int wanted) {
    pulls_are_free = are_free;
    run_ranks(2, count_pulls, .before = allow_pulls, .argument = &wanted);
}

static void the_dearer_way_is_taken_only_to_time_it(void **state) {
    assert_pulls(false, TRIALS_OF_EACH);
    assert_pulls(true, CALLS - TRIALS_OF_EACH);
}

static void a_threshold_of_0_always_pulls_and_none_does_below_it(void **state) {
    setenv("TUTTI_PULL_FROM", "0", 1);
    setenv("TUTTI_PULL_EXCHANGE_FROM", "0", 1);
    assert_pulls(true, CALLS);
    setenv("TUTTI_PULL_FROM", "1048577", 1);
    setenv("TUTTI_PULL_EXCHANGE_FROM", "1048577", 1);
    assert_pulls(true, 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_dearer_way_is_taken_only_to_time_it),
        TEST(a_threshold_of_0_always_pulls_and_none_does_below_it),

    };
    return RUN_TESTS(tests, argc, argv);
}
