/* What a host of many ranks needs: fan-outs, narrow stages, and plans that know its caches. The caches are made up. */
#include "core/comm/comm.h"
#include "core/topo/cpus.h"
#include "core/transport/connection.h"
#include "core/transport/shm/fan_out.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { KIB = 1 << 10, MIB = 1 << 20 };

static struct { int node, cache; } pretended = {-1, -1};

void pretend_to_locate(const char *sysfs, struct tutti_peer_info *info) __asm__("__wrap_tutti_cpus_locate");

void pretend_to_locate(const char *sysfs, struct tutti_peer_info *info) {
    info->numa_node = (int16_t)pretended.node;
    info->cache = (int16_t)pretended.cache;
}

static struct tutti_connection *connection_with(struct rank *self, int peer, bool sends) {
    return &tutti_peers_get(&self->comm->peers, peer)->conns[TUTTI_COLLECTIVE_CONN][sends];
}

static uint64_t count_copied_bytes(struct rank *self) {
    uint64_t bytes = 0;
    for (int peer = 0; peer < self->nranks; peer++)
        if (connection_with(self, peer, true)->transport)
            bytes += tutti_sender_of(connection_with(self, peer, true)->transport)->copied_bytes;
    return bytes;
}

static void connect_all(struct rank *self) {
    run_trial(&(struct trial_form){TUTTI_ALL_TO_ALL, ncclInt8, .count = 1}, self->comm);
}

/* ---- Fan-outs ---- */

static void copy_once(struct rank *self) {
    const size_t size = 3 * MIB + 5;
    connect_all(self);
    run_trial(&(struct trial_form){TUTTI_BROADCAST, ncclInt8, .count = size}, self->comm);
    assert_int_equal(count_copied_bytes(self), self->rank ? 0 : size);
    run_trial(&(struct trial_form){TUTTI_ALL_GATHER, ncclInt8, .count = size}, self->comm);
    assert_int_equal(count_copied_bytes(self), self->rank ? size : 2 * size);
    run_trial(&(struct trial_form){TUTTI_ALL_GATHER, ncclInt8, .count = size, .mapped = UINT64_MAX}, self->comm);
    assert_int_equal(count_copied_bytes(self), self->rank ? size : 2 * size);
}

static void data_for_several_readers_is_written_once(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_ranks(5, copy_once);
}

/* Rank 0 fans `size` bytes out to the ranks from `first` to `last`. It and each of them call this. */
static void fan_out_by_hand(struct rank *self, int first, int last, size_t size) {
    struct tutti_transfer transfers[2];
    const int count = self->rank ? 1 : last - first + 1;
    char *data = calloc(1, size);
    for (size_t i = 0; i < size && !self->rank; i++)
        data[i] = (char)((i + size) % 251);
    for (int i = 0; i < count; i++)
        transfers[i] = (struct tutti_transfer){connection_with(self, self->rank ? 0 : first + i, !self->rank),
                                               .data = data, .size = size, .fans_out = !self->rank};
    tutti_fan_begin(transfers, count);
    while (!transfers[0].finished || !transfers[count - 1].finished)
        for (int i = 0; i < count; i++)
            assert_true(transfers[i].finished || tutti_transfer_advance(&transfers[i]) != TUTTI_FAILED);
    for (size_t i = 0; i < size; i++)
        assert_true(data[i] == (char)((i + size) % 251));
    free(data);
}

static void pass_a_reader_of_earlier_data(struct rank *self) {
    connect_all(self);
    if (self->rank == 0 || self->rank == 2)
        fan_out_by_hand(self, 1, 2, 5000);
    if (self->rank != 1)
        fan_out_by_hand(self, 2, 3, MIB);
    meet(self);
    if (self->rank == 1)
        fan_out_by_hand(self, 1, 2, 5000);
}

static void a_reader_of_earlier_data_neither_holds_a_fan_out_up_nor_loses_its_data(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_ranks(4, pass_a_reader_of_earlier_data);
}

static void broadcast_without_the_last_rank(struct rank *self) {
    static char data[2 * MIB];
    connect_all(self);
    if (self->rank < self->nranks - 1)
        assert_error(ncclBcast(data, sizeof data, ncclInt8, 0, self->comm, NULL), ncclTimeout, "rank 19 (");
    meet(self);
    assert_ok(ncclCommAbort(self->comm));
    self->comm = NULL;
}

static void give_rank_0_a_timeout(struct rank *self) {
    setenv("TUTTI_TIMEOUT", self->rank ? "0" : "4", 1);
}

static void the_reader_that_holds_a_fan_out_up_is_named(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_ranks(20, broadcast_without_the_last_rank, .before = give_rank_0_a_timeout);
}

/* ---- Stages ---- */

static void send_before_receiving(struct rank *self) {
    enum { MESSAGES = 8, BYTES = 16 * KIB };
    static char data[BYTES];
    self->comm->peers.shm.widened_bytes = (size_t)100 * MIB;
    for (int lap = 0; lap < 2 * *(const int *)self->argument && self->rank < 2; lap++) {
        assert_ok(self->rank ? ncclRecv(data, BYTES, ncclInt8, 0, self->comm, NULL)
                             : ncclSend(data, BYTES, ncclInt8, 1, self->comm, NULL));
        assert_ok(self->rank ? ncclSend(data, BYTES, ncclInt8, 0, self->comm, NULL)
                             : ncclRecv(data, BYTES, ncclInt8, 1, self->comm, NULL));
    }
    meet(self);
    for (int turn = 0; turn < 3 * 2 * MESSAGES && self->rank < 2; turn++) {
        const bool sends = turn / MESSAGES % 2 == 0;
        memset(data, sends ? turn + 1 : 0, BYTES);
        assert_ok(sends ? ncclSend(data, BYTES, ncclInt8, !self->rank, self->comm, NULL)
                        : ncclRecv(data, BYTES, ncclInt8, !self->rank, self->comm, NULL));
        assert_true(*data == turn + 1 - (sends ? 0 : MESSAGES) && memcmp(data, data + 1, BYTES - 1) == 0);
    }
    meet(self);
}

static void a_narrow_stage_still_buffers_small_sends(void **state) {
    setenv("TUTTI_TIMEOUT", "20", 1);
    for (int earlier_laps = 0; earlier_laps < 2; earlier_laps++)
        run_ranks(18, send_before_receiving, .argument = &earlier_laps);
}

/* Pss counts half of a page for each of a ring's ends. */
static void let_all_talk(struct rank *self) {
    enum { BLOCK = 24 * KIB, MOST_KIB = 3200 };
    char *input = calloc(2 * (size_t)self->nranks, BLOCK), *output = input + (size_t)self->nranks * BLOCK;
    long kib = 0;
    for (int lap = 0; lap < 3; lap++)
        assert_ok(ncclAllToAll(input, output, BLOCK, ncclInt8, self->comm, NULL));
    meet(self);
    for (const char *at = read_file("/proc/self/smaps"); (at = strstr(at, "/memfd:tutti-")); at++)
        kib += strtol(strstr(at, "\nPss:") + strlen("\nPss:"), NULL, 10);
    assert_in_range(kib, 512, MOST_KIB);
    meet(self);
    free(input);
}

static void a_ranks_shared_memory_does_not_grow_with_its_peers(void **state) {
    setenv("NCCL_ALGO", "Direct", 1);
    run_ranks(SANITIZED ? 16 : 56, let_all_talk);
}

static void put_rank_0_on_node_0(struct rank *self) {
    pretended.node = self->rank ? 1000 : 0;
}

static void find_placed_rings(struct rank *self) {
    connect_all(self);
    meet(self);
    const char *maps = read_file("/proc/self/numa_maps"), *placed = strstr(maps, " prefer:0 file=/memfd:tutti-ring");
    assert_non_null(placed);
    assert_null(strstr(placed + 2, "prefer:"));
    meet(self);
}

/* Each rank maps the ring that rank 0 reads, and one that is read on a node which does not exist. */
static void a_ring_is_placed_on_its_readers_node(void **state) {
    if (access("/proc/self/numa_maps", R_OK) != 0)
        skip();
    run_ranks(2, find_placed_rings, .before = put_rank_0_on_node_0);
}

/* ---- Caches ---- */

/* Ranks are dealt to four caches in turn, and those to two nodes. */
static void deal_to_caches(struct rank *self) {
    pretended.cache = self->rank % 4 * 8;
    pretended.node = self->rank % 2;
}

static void count_what_leaves_the_cache(struct rank *self) {
    enum { BYTES = 3 * MIB / 2 };
    const struct tutti_hosts *caches = &self->comm->topology.caches;
    uint64_t bytes[2] = {0}; /* to another cache, and to another node */
    assert_memory_equal(caches->host_of, ((int[]){0, 2, 1, 3, 0}), 5 * sizeof(int));
    run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, ncclInt32, .count = BYTES / sizeof(int)}, self->comm);
    for (int peer = 0; peer < self->nranks; peer++) {
        struct tutti_transport *transport = connection_with(self, peer, true)->transport;
        bytes[0] += transport && peer % 4 != self->rank % 4 ? tutti_sender_of(transport)->sent_bytes : 0;
        bytes[1] += transport && peer % 2 != self->rank % 2 ? tutti_sender_of(transport)->sent_bytes : 0;
    }
    assert_ok(ncclAllReduce(bytes, bytes, 2, ncclUint64, ncclSum, self->comm, NULL));
    assert_int_equal(bytes[0], 2 * 3 * BYTES);
    assert_int_equal(bytes[1], 3 * BYTES);
}

static void an_all_reduce_crosses_between_caches_and_nodes_as_seldom_as_a_ring_can(void **state) {
    run_ranks(12, count_what_leaves_the_cache, .before = deal_to_caches);
}

static void count_frames_between_caches(struct rank *self) {
    uint64_t frames = 0;
    run_trial(&(struct trial_form){TUTTI_ALL_REDUCE, ncclBfloat16, ncclAvg, .count = 4, .exact = true}, self->comm);
    for (int peer = 0; peer < self->nranks; peer++)
        frames += peer % 4 != self->rank % 4 ? connection_with(self, peer, true)->finished : 0;
    assert_int_equal(frames, self->rank < 4 ? 3 : 0);
}

static void only_leaders_talk_to_other_caches_in_a_small_all_reduce(void **state) {
    setenv("NCCL_ALGO", "TwoLevel", 1);
    run_ranks(14, count_frames_between_caches, .before = deal_to_caches);
}

static void run_grouped_trials(struct rank *self) {
    assert_true(self->comm->host->plans.topology.hosts_are_caches);
    run_random_trials(self->comm, 16, 100000);
}

static void plans_by_cache_are_right_with_caches_of_unequal_size(void **state) {
    static const char *const algorithms[] = {"^Direct", "Ring", "TwoLevel", "Tree,TwoShot"};
    for (size_t i = 0; i < TUTTI_LENGTH(algorithms); i++) {
        setenv("NCCL_ALGO", algorithms[i], 1);
        run_ranks(10, run_grouped_trials, .before = deal_to_caches);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(data_for_several_readers_is_written_once),
        TEST(a_reader_of_earlier_data_neither_holds_a_fan_out_up_nor_loses_its_data),
        TEST(the_reader_that_holds_a_fan_out_up_is_named),
        TEST(a_narrow_stage_still_buffers_small_sends),
        TEST(a_ranks_shared_memory_does_not_grow_with_its_peers),
        TEST(a_ring_is_placed_on_its_readers_node),
        TEST(an_all_reduce_crosses_between_caches_and_nodes_as_seldom_as_a_ring_can),
        TEST(only_leaders_talk_to_other_caches_in_a_small_all_reduce),
        TEST(plans_by_cache_are_right_with_caches_of_unequal_size),
    };
    return RUN_TESTS(tests, argc, argv);
}
