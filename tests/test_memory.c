/* The life of a block from ncclMemAlloc: forks, frees, and settings. */
#include "core/mem/allocation.h"
#include "core/mem/reclaim.h"
#include "core/util/system.h"
#include "tests/support/forked.h"
#include "tests/support/gpu.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BYTES = 1 << 20, FILLING = 7 };

static bool is_intact(const char *block) {
    return *block == FILLING && memcmp(block, block + 1, BYTES - 1) == 0;
}

/* The peer maps it. *file is a descriptor of the test's own, which shows what the block occupies. */
static char *share_block(struct rank *self, int *file) {
    char *block;

    assert_ok(ncclMemAlloc((void **)&block, BYTES));
    memset(block, FILLING, BYTES);
    assert_ok(ncclBcast(block, BYTES, ncclInt8, 0, self->comm, NULL));
    tutti_lock(TUTTI_LOCK_MEMORY);
    const struct tutti_memory_block *found = tutti_memory_find(block, BYTES);
    tutti_unlock(TUTTI_LOCK_MEMORY);
    assert_non_null(found);
    *file = dup(found->fd);
    return block;
}

static long occupied_bytes(int file) {
    struct stat status;
    assert_int_equal(fstat(file, &status), 0);
    return status.st_blocks * 512;
}

static void assert_exits_well(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void free_before_the_child_reads(struct rank *self) {
    int file, go[2];
    char *block = share_block(self, &file);
    assert_int_equal(pipe(go), 0);
    pid_t child = fork();
    if (!child)
        _exit(read(go[0], &(char){0}, 1) != 1 || !is_intact(block));
    assert_ok(ncclMemFree(block));
    assert_int_equal(write(go[1], "", 1), 1);
    assert_exits_well(child);
    while (tutti_reclaim_backlog())
        usleep(1000);
    assert_int_equal(occupied_bytes(file), 0);
    meet(self);
}

static void a_child_keeps_a_block_that_its_parent_frees_and_then_the_memory_goes_back(void **state) {
    run_ranks(2, free_before_the_child_reads);
}

static void outlive_children(struct rank *self) {
    int file;
    char *block = share_block(self, &file);
    for (int frees = 0; frees < 2; frees++) {
        pid_t child = fork();
        if (!child)
            _exit(frees && ncclMemFree(block));
        assert_exits_well(child);
        assert_true(is_intact(block));
    }
    assert_ok(ncclMemFree(block));
    assert_int_equal(occupied_bytes(file), 0);
    meet(self);
}

static void a_parent_keeps_a_block_that_its_child_frees_and_its_own_free_takes_effect_at_once(void **state) {
    run_ranks(2, outlive_children);
}

static void spoil_a_setting(struct rank *self) {
    void *first, *second;
    if (on_gpu) {
        setenv("TUTTI_TIMEOUT", "soon", 1);
        assert_ok(ncclMemFree(gpu_allocate(8)));
        unsetenv("TUTTI_TIMEOUT");
    }
    assert_ok(ncclMemAlloc(&first, 8));
    setenv("TUTTI_TIMEOUT", "soon", 1);
    assert_ok(ncclMemAlloc(&second, 8));
    assert_ok(ncclMemFree(first));
    assert_ok(ncclMemFree(second));
}

static void only_the_first_allocation_reads_the_settings(void **state) {
    run_ranks(1, spoil_a_setting, .joins_by_itself = true, .makes_no_id = true);
    use_simulator("hip6");
    run_on_gpus(1, spoil_a_setting, .joins_by_itself = true, .makes_no_id = true);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(a_child_keeps_a_block_that_its_parent_frees_and_then_the_memory_goes_back),
        TEST(a_parent_keeps_a_block_that_its_child_frees_and_its_own_free_takes_effect_at_once),
        TEST(only_the_first_allocation_reads_the_settings),
    };
    return RUN_TESTS(tests, argc, argv);
}
