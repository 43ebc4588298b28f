/* The threads with which a rank shares a large copy or reduction. */
#include "core/topo/cpus.h"
#include "core/util/workers.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/random.h"
#include "tests/support/trial.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 3, MOST_ITEMS = 300000 };

static void count_items(void *counts, size_t first, size_t count) {
    assert_int_equal(first % 64, 0);
    for (size_t i = first; i < first + count; i++)
        ((char *)counts)[i]++;
}

static void each_item_is_done_once(void **state) {
    static char counts[MOST_ITEMS + 1];
    struct tutti_workers *workers = tutti_workers_create(THREADS);
    uint64_t chance = test_seed();
    for (int turn = 0; turn < 300; turn++) {
        const size_t count = 1 + random_below(&chance, MOST_ITEMS);
        memset(counts, 0, sizeof counts);
        tutti_workers_run(workers, count_items, counts, count, (size_t)1 << random_below(&chance, 4));
        assert_true(*counts == 1 && memcmp(counts, counts + 1, count - 1) == 0 && !counts[count]);
    }
    tutti_workers_free(workers);
}

static void await_all_parts(void *arrived, size_t first, size_t count) {
    for (++*(atomic_int *)arrived; *(atomic_int *)arrived < THREADS;)
        usleep(100);
}

static void workers_run_at_once_also_after_they_have_slept(void **state) {
    struct tutti_workers *workers = tutti_workers_create(THREADS);
    for (unsigned pause = 0; pause < 4000; pause += 50) {
        atomic_int arrived = 0;
        tutti_workers_run(workers, await_all_parts, &arrived, MOST_ITEMS, 1);
        assert_int_equal(arrived, THREADS);
        usleep(pause % 400);
    }
    tutti_workers_free(workers);
}

static int count_workers(void) {
    return (int)strtol(run_shell("cat /proc/%d/task/*/comm | grep -c tutti-worker", getpid()).out, NULL, 10);
}

static void reduce_with_workers(struct rank *self) {
    assert_comm_works(self->comm);
    assert_int_equal(count_workers(), 0);
    /* How large the pieces of a call are depends on how its data arrives, and a small one is not shared. */
    for (int calls = 0, fewest = 0; calls < 30 && !fewest; calls++) {
        run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, ncclBfloat16, .count = 500001, .mapped = UINT64_MAX,
                                       .exact = getenv("NCCL_ALGO")},
                  self->comm);
        assert_ok(ncclAllReduce(&(int){count_workers()}, &fewest, 1, ncclInt32, ncclMin, self->comm, NULL));
    }
    assert_int_equal(count_workers(), THREADS - 1);
    run_random_trials(self->comm, 30, 1 << 20);
}

static void shared_calls_give_the_same_bits(void **state) {
    setenv("TUTTI_CPU_THREADS", "3", 1);
    setenv("TUTTI_PULL_FROM", "0", 1);
    run_ranks(3, reduce_with_workers, .before = allow_pulls);
    setenv("NCCL_ALGO", "Ring", 1); /* which has partial sums */
    run_ranks(3, reduce_with_workers, .before = allow_pulls);
}

static int threads_for(const char *own_cpus, const char *other_cpus) {
    struct tutti_peer_info infos[2] = {0};
    tutti_cpus_parse(own_cpus, infos[0].cpus);
    tutti_cpus_parse(other_cpus, infos[1].cpus);
    return tutti_cpus_to_use(infos, 2, 0);
}

static void count_threads_in_a_container(void *unused) {
    assert_true(isolate_network() && isolate_folder("/sys/fs/cgroup", NULL));
    write_file("/sys/fs/cgroup/cpu.max", "max 100000\n");
    assert_int_equal(threads_for("0", "1"), 1);
    assert_int_equal(threads_for("0-1", "0-1"), 1);
    assert_int_equal(threads_for("0-2", "3-5"), 3);
    assert_int_equal(threads_for("0-5", "0-5"), 3);
    assert_int_equal(threads_for("0-63", "64-127"), 4);
    write_file("/sys/fs/cgroup/cpu.max", "450000 100000\n");
    assert_int_equal(threads_for("0-127", "0-127"), 2);
}

static void a_rank_uses_only_its_own_share_of_the_cpus(void **state) {
    if (!isolation_available())
        skip();
    run_child(count_threads_in_a_container, NULL);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_item_is_done_once),
        TEST(workers_run_at_once_also_after_they_have_slept),
        TEST(shared_calls_give_the_same_bits),
        TEST(a_rank_uses_only_its_own_share_of_the_cpus),
    };
    return RUN_TESTS(tests, argc, argv);
}
