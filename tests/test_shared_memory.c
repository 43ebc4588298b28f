/* The three protocols, and falling back from each where the system forbids it. Seccomp filters do the forbidding. */
#include "core/comm/comm.h"
#include "core/transport/connection.h"
#include "core/transport/shm/receiver.h"
#include "tests/support/forked.h"
#include "tests/support/isolation.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MIB = 1 << 20 };

static void move_plain_and_mapped_buffers(struct rank *self) {
    static const enum tutti_collective collectives[] = {TUTTI_ALL_GATHER, TUTTI_REDUCE_SCATTER, TUTTI_ALL_TO_ALL};
    struct trial_form form = {.type = ncclInt32, .count = MIB / 2 + 3};
    for (int mapped = 1; mapped >= 0; mapped--) {
        for (size_t i = 0; i < TUTTI_LENGTH(collectives); i++) {
            form.collective = collectives[i];
            form.mapped = mapped ? UINT64_MAX : 0;
            form.in_place = 1;
            form.seed++;
            run_trial(&form, self->comm);
        }
    }
}

static const char *run_logged(void (*before)(struct rank *), const char *setting) {
    setenv("NCCL_DEBUG", "INFO", 1);
    return run_ranks(2, move_plain_and_mapped_buffers, .before = before, .argument = setting);
}

static void each_protocol_is_used_where_it_fits(void **state) {
    const char *log = run_logged(allow_pulls, NULL);
    assert_contains(log, "rank 0 receives staged data from rank 1");
    assert_contains(log, "rank 0 receives pulled data from rank 1");
    assert_contains(log, "rank 0 receives mapped data from rank 1");
    assert_lacks(log, "falls back");
    assert_lacks(log, "through Socket");
}

static void set_on_one_rank(struct rank *self) {
    allow_pulls(self);
    if (self->rank)
        putenv((char *)self->argument);
}

static void a_setting_on_either_end_switches_a_protocol_off(void **state) {
    const char *log = run_logged(set_on_one_rank, "TUTTI_SHM_PULL=0");
    assert_lacks(log, "receives pulled");
    assert_contains(log, "receives mapped");
    log = run_logged(set_on_one_rank, "TUTTI_SHM_MAP=0");
    assert_lacks(log, "receives mapped");
    assert_contains(log, "receives pulled");
    log = run_logged(set_on_one_rank, "NCCL_P2P_DISABLE=1");
    assert_lacks(log, "receives mapped");
    assert_lacks(log, "receives pulled");
    assert_contains(log, "receives staged");
    assert_lacks(run_logged(set_on_one_rank, "NCCL_SHM_DISABLE=1"), "through shared memory");
}

static void forbid_pulls(struct rank *self) {
    forbid_system_call(SYS_process_vm_readv);
}

static void a_forbidden_pull_is_staged(void **state) {
    const char *log = run_logged(forbid_pulls, NULL);
    assert_contains(log, "rank 0 cannot take pulled data from rank 1, and falls back: Operation not permitted");
    assert_lacks(log, "WARN");
}

static void forbid_memory_files_on_one_rank(struct rank *self) {
    if (self->rank)
        forbid_system_call(SYS_memfd_create);
}

static void a_rank_that_cannot_make_shared_memory_sends_over_the_network(void **state) {
    const char *log = run_logged(forbid_memory_files_on_one_rank, NULL);
    assert_contains(log, "WARN: rank 1 cannot share memory, and uses the network instead: Operation not permitted");
    assert_contains(log, "rank 0 receives from rank 1 through Socket");
    assert_contains(log, "rank 1 receives from rank 0 through shared memory");
}

/* The ring has come by then, and the control thread is not affected. */
static void stop_taking_descriptors(struct rank *self) {
    assert_comm_works(self->comm);
    forbid_system_call(SYS_recvmsg);
    move_plain_and_mapped_buffers(self);
}

static void a_buffer_that_cannot_be_mapped_is_staged(void **state) {
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_contains(run_ranks(2, stop_taking_descriptors), "cannot take mapped data from rank 1, and falls back");
}

static void cycle_through_buffers(struct rank *self) {
    enum { BUFFERS = 150, BYTES = 32768 };
    unsigned char *buffers[BUFFERS] = {0};
    assert_comm_works(self->comm);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){400, 400});
    for (int turn = 0; turn < 3 * BUFFERS; turn++) {
        unsigned char **buffer = &buffers[turn % BUFFERS];
        if (turn % 4 == 0 || !*buffer) {
            assert_ok(ncclMemFree(*buffer));
            assert_ok(ncclMemAlloc((void **)buffer, BYTES));
        }
        memset(*buffer, self->rank ? 0 : turn % 251 + 1, BYTES);
        assert_ok(ncclBcast(*buffer, BYTES, ncclUint8, 0, self->comm, NULL));
        assert_true(**buffer == turn % 251 + 1 && memcmp(*buffer, *buffer + 1, BYTES - 1) == 0);
    }
    assert_in_range(count_descriptors(), 100, 130);
    for (int i = 0; i < BUFFERS; i++)
        assert_ok(ncclMemFree(buffers[i]));
}

static void buffers_may_be_many_and_be_freed_and_made_again(void **state) {
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_ranks(2, cycle_through_buffers, .before = allow_pulls);
    assert_contains(log, "receives mapped data");
    assert_contains(log, "is plain memory");
    assert_lacks(log, "falls back");
}

enum { MANY_BLOCKS = 100, BLOCK_BYTES = 32768 };

static int count_peers_blocks(void) {
    char line[512];
    int count = 0;
    FILE *maps = fopen("/proc/self/maps", "re");
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "tutti-buffer") && strstr(line, " r--s ");
    fclose(maps);
    return count;
}

/* After the first round, a descriptor that was passed would be refused, and the transfer would fall back. */
static void go_round_many_blocks(struct rank *self) {
    unsigned char *blocks[MANY_BLOCKS];
    self->comm->context.oversubscribed = true; /* an idle sender would try staging too */
    for (int turn = 0; turn < 3 * MANY_BLOCKS; turn++) {
        unsigned char **block = &blocks[turn % MANY_BLOCKS];
        if (turn < MANY_BLOCKS)
            assert_ok(tuttiMemAllocHost((void **)block, BLOCK_BYTES));
        if (turn == MANY_BLOCKS)
            forbid_system_call(SYS_recvmsg);
        memset(*block, self->rank ? 0 : turn % 251 + 1, BLOCK_BYTES);
        assert_ok(ncclBcast(*block, BLOCK_BYTES, ncclUint8, 0, self->comm, NULL));
        assert_true(**block == turn % 251 + 1 && memcmp(*block, *block + 1, BLOCK_BYTES - 1) == 0);
    }
    assert_int_equal(count_peers_blocks(), self->rank ? *(const int *)self->argument : 0);
}

static void each_of_many_blocks_is_mapped_once(void **state) {
    setenv("NCCL_DEBUG", "INFO", 1);
    assert_lacks(run_ranks(2, go_round_many_blocks, .argument = &(int){MANY_BLOCKS}), "falls back");
}

/* The real limit is the whole machine's, so only what the ranks read of it is changed. */
static void go_round_under_a_low_limit(void *unused) {
    assert_true(isolate_network() && isolate_folder("/proc/sys/vm", NULL));
    write_file("/proc/sys/vm/max_map_count", "60\n");
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log = run_ranks(2, go_round_many_blocks, .argument = &(int){30});
    assert_contains(log, "WARN: further buffers of peers are copied and not mapped");
    assert_lacks(log, "cannot take mapped data");
}

static void blocks_beyond_the_share_of_mappings_are_copied(void **state) {
    if (!isolation_available())
        skip();
    run_child(go_round_under_a_low_limit, NULL);
}

/* Most of these are staged in trials. The last buffer is lent, and its receiver then maps all that was posted. */
static void send_from_new_blocks(struct rank *self) {
    void *block = NULL;
    self->comm->context.oversubscribed = false;
    for (int turn = 0; turn <= MANY_BLOCKS; turn++) {
        assert_ok(ncclMemFree(block));
        assert_ok(tuttiMemAllocHost(&block, BLOCK_BYTES));
        self->comm->context.oversubscribed = turn == MANY_BLOCKS;
        assert_ok(ncclBcast(block, BLOCK_BYTES, ncclUint8, 0, self->comm, NULL));
    }
    assert_in_range(count_peers_blocks(), self->rank, 10);
}

static void a_block_that_is_staged_is_not_posted(void **state) {
    run_ranks(2, send_from_new_blocks);
}

static void repeat_small_calls(struct rank *self) {
    static const unsigned calls[] = {SYS_read, SYS_sendmsg, SYS_sendto, SYS_recvmsg, SYS_process_vm_readv, SYS_mmap};
    int input[256] = {0}, output[256];
    assert_ok(ncclAllReduce(input, output, 256, ncclInt32, ncclSum, self->comm, NULL));
    assert_comm_works(self->comm);
    size_t allocated = mallinfo2().uordblks;
    for (size_t i = 0; i < TUTTI_LENGTH(calls) && !SANITIZED; i++)
        forbid_system_call(calls[i]);
    for (int i = 0; i < 1000; i++) {
        assert_ok(ncclAllReduce(input, output, 256, ncclInt32, ncclSum, self->comm, NULL));
        assert_comm_works(self->comm);
    }
    assert_in_range(mallinfo2().uordblks, 0,
                    allocated + 16384); /* for the control thread, and less than a block per call */
}

static void small_calls_need_no_io_and_no_more_memory(void **state) {
    run_ranks(2, repeat_small_calls);
}

static void run_some_trials(struct rank *self) {
    run_random_trials(self->comm, 40, 300000);
}

static void copies_past_the_caches_keep_every_byte(void **state) {
    setenv("TUTTI_UNCACHED_FROM", "1", 1);
    on_both_transports(3, run_some_trials, NULL);
}

static void call_from_each_cpu(struct rank *self) {
    cpu_set_t allowed, one;
    assert_int_equal(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    self->comm->context.oversubscribed = true;
    assert_comm_works(self->comm);
    struct tutti_connection *from_peer = tutti_peers_get(&self->comm->peers, !self->rank)->conns[TUTTI_COLLECTIVE_CONN];
    for (int cpu = CPU_SETSIZE - 1; cpu >= 0; cpu--) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        CPU_ZERO(&one);
        CPU_SET(cpu, &one);
        assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
        assert_comm_works(self->comm);
        meet(self);
        assert_int_equal(tutti_shm_senders_cpu(tutti_receiver_of(from_peer->transport)), cpu);
        meet(self);
    }
}

static void ranks_that_share_cpus_learn_where_their_senders_run(void **state) {
    assert_string_equal(run_ranks(2, call_from_each_cpu), "");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(each_protocol_is_used_where_it_fits),
        TEST(a_setting_on_either_end_switches_a_protocol_off),
        TEST(a_forbidden_pull_is_staged),
        TEST(a_rank_that_cannot_make_shared_memory_sends_over_the_network),
        TEST(a_buffer_that_cannot_be_mapped_is_staged),
        TEST(buffers_may_be_many_and_be_freed_and_made_again),
        TEST(each_of_many_blocks_is_mapped_once),
        TEST(blocks_beyond_the_share_of_mappings_are_copied),
        TEST(a_block_that_is_staged_is_not_posted),
        TEST(small_calls_need_no_io_and_no_more_memory),
        TEST(copies_past_the_caches_keep_every_byte),
        TEST(ranks_that_share_cpus_learn_where_their_senders_run),
    };
    return RUN_TESTS(tests, argc, argv);
}
