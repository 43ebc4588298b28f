/* A shm connection uses the protocol that has cost least. This program's own process_vm_readv can make a pull slow. */
#include "core/transport/shm/choice.h"
#include "tests/support/job.h"
#include "tests/support/trial.h"

#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { KIB = 1 << 10, MIB = 1 << 20, CALLS = 24 };

/* These are nanoseconds for a KiB, at the sender and at the receiver. */
typedef const int prices[TUTTI_PROTOCOLS][2];

struct connection {
    struct tutti_choice choice;
    struct tutti_choice_terms terms;
    uint32_t receivers_total;
};

/* Returns the percentage of the frames that went by that protocol. */
static int run_frames(struct connection *conn, prices price, int frames, enum tutti_protocol counted) {
    int count = 0;
    for (int frame = 0; frame < frames; frame++) {
        if (conn->choice.phase == TUTTI_AWAITING_RECEIVER)
            tutti_choice_end_trial(&conn->choice, &conn->terms, conn->receivers_total);
        const enum tutti_protocol protocol = tutti_choice_next(&conn->choice, &conn->terms);
        if (conn->choice.phase == TUTTI_TIMING)
            conn->receivers_total += (uint32_t)price[protocol][1] * 16;
        tutti_choice_note_frame(&conn->choice, &conn->terms, 0, (size_t)16 * KIB, (int64_t)price[protocol][0] * 16);
        count += protocol == counted;
    }
    return 100 * count / frames;
}

static void the_cheapest_protocol_is_used_and_a_change_is_noticed(void **state) {
    static prices far = {{0, 180}, {150, 100}, {60, 80}, {150, 100}, {55, 75}};
    static prices near = {{0, 120}, {30, 30}, {60, 80}, {35, 35}, {55, 75}};
    static prices pulling = {{0, 50}, {30, 30}, {60, 80}, {35, 35}, {55, 75}};
    enum { GIB_OF_FRAMES = 65536 };
    struct connection conn = {.terms = {MIB, MIB / 2, true, .readers = 1}, .receivers_total = UINT32_MAX - 1000};
    conn.choice.receivers_total = conn.receivers_total;
    assert_in_range(run_frames(&conn, far, GIB_OF_FRAMES, TUTTI_STREAMED_LONG), 97, 99);
    assert_in_range(run_frames(&conn, near, GIB_OF_FRAMES, TUTTI_CACHED), 55, 99);
    assert_in_range(run_frames(&conn, near, GIB_OF_FRAMES, TUTTI_CACHED), 97, 99);
    assert_in_range(run_frames(&conn, pulling, GIB_OF_FRAMES, TUTTI_ZERO_COPY), 55, 99);

    conn = (struct connection){.terms = {MIB, MIB / 2, false, .readers = 1}};
    assert_in_range(run_frames(&conn, pulling, GIB_OF_FRAMES, TUTTI_CACHED), 97, 99);
}

static void ends_that_overlap_cost_as_much_as_the_slower(void **state) {
    static prices price = {{0, 100}, {70, 70}, {90, 90}, {75, 75}, {90, 90}};
    struct connection exchange = {.terms = {MIB, MIB / 2, true, .readers = 1}}, one_way = exchange;
    one_way.terms.overlaps = true;
    assert_in_range(run_frames(&exchange, price, 10000, TUTTI_ZERO_COPY), 90, 100);
    assert_in_range(run_frames(&one_way, price, 10000, TUTTI_CACHED), 90, 100);
}

static void near_ends_never_stream(void **state) {
    static prices price = {{0, 180}, {150, 100}, {60, 80}, {140, 90}, {55, 75}};
    for (enum tutti_protocol protocol = TUTTI_STREAMED; protocol < TUTTI_PROTOCOLS; protocol++) {
        struct connection conn = {.terms = {MIB, MIB / 2, false, .readers = 1, .is_near = true}};
        const int share = run_frames(&conn, price, 1000, protocol);
        assert_in_range(share, protocol == TUTTI_CACHED_LONG ? 80 : 0, protocol == TUTTI_CACHED_LONG ? 100 : 0);
    }
}

static void fresh_data_that_is_read_from_afar_costs_thrice(void **state) {
    static prices price = {{0, 60}, {90, 90}, {70, 70}, {95, 95}, {75, 75}};
    for (int i = 0; i < 4; i++) {
        struct connection conn = {.terms = {MIB, MIB / 2, true, .readers = 1, .is_near = i & 1, .is_fresh = i & 2}};
        assert_in_range(run_frames(&conn, price, 10000, i == 2 ? TUTTI_STREAMED : TUTTI_ZERO_COPY), 90, 100);
    }
}

static void the_distance_follows_most_misses_and_has_its_own_choices(void **state) {
    static const struct {
        int nanoseconds, count;
        bool is_near;
    } misses[] = {{40, 3, false}, {130, 3, false}, {40, 3, false},  {40, 1, true}, {5000, 3, true},
                  {60, 1, true},  {130, 1, true},  {130, 1, false}, {-10, 4, true}};
    struct tutti_distance distance = {0};
    for (size_t i = 0; i < TUTTI_LENGTH(misses); i++) {
        for (int miss = 0; miss < misses[i].count; miss++)
            tutti_distance_note_miss(&distance, misses[i].nanoseconds);
        assert_int_equal(distance.is_near, misses[i].is_near);
    }
    bool is_taken[TUTTI_CHOICES] = {0};
    for (int i = 0; i < TUTTI_CHOICES; i++) {
        const struct tutti_choice_terms terms = {(size_t)16 * KIB << i % 4 * 3, .allows_zero_copy = i & 4,
                                                 .is_near = i & 8};
        const int index = tutti_choice_index(i / 16, &terms);
        assert_in_range(index, 0, TUTTI_CHOICES - 1);
        assert_false(is_taken[index]);
        is_taken[index] = true;
    }
}

static bool pulls_are_slow;
static size_t pulled_bytes;

/* No stall of the machine makes staging look slower than that. */
static ssize_t read_at_a_price(pid_t pid, const struct iovec *local, unsigned long local_count,
                               const struct iovec *remote, unsigned long remote_count, unsigned long flags) {
    pulled_bytes += local[1].iov_len;
    if (pulls_are_slow)
        usleep((useconds_t)(local[1].iov_len / 2));
    return syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
}
extern __typeof__(read_at_a_price) replacement __asm__("process_vm_readv") __attribute__((alias("read_at_a_price")));

struct expectation {
    enum tutti_collective collective;
    size_t fewest_mib, most_mib;
};

/* The sums are of inexact values, and are compared bit for bit. */
static void count_pulls(struct rank *self) {
    const struct expectation *expected = self->argument;
    for (uint64_t i = 0; i < CALLS; i++)
        run_trial(&(struct trial_form){expected->collective, ncclFloat32, .count = MIB / sizeof(float), .seed = i},
                  self->comm);
    assert_in_range(pulled_bytes, expected->fewest_mib * MIB, expected->most_mib * MIB);
}

static const char *assert_pulls(enum tutti_collective collective, size_t fewest_mib, size_t most_mib) {
    return run_ranks(2, count_pulls, .before = allow_pulls,
                     .argument = &(struct expectation){collective, fewest_mib, most_mib});
}

static void a_slow_pull_is_made_only_to_time_it(void **state) {
    static const char *const timed[] = {"zero-copy", "cached", "long"};
    pulls_are_slow = true;
    setenv("NCCL_DEBUG", "TRACE", 1);
    const char *log = assert_pulls(TUTTI_REDUCE_SCATTER, 1, 3);
    for (size_t i = 0; i < TUTTI_LENGTH(timed); i++)
        assert_contains(log, format_text("rank 0 times %s ", timed[i]));
    pulls_are_slow = false;
}

static void a_threshold_of_0_always_pulls_and_none_does_below_it(void **state) {
    setenv("TUTTI_PULL_FROM", "0", 1);
    setenv("TUTTI_PULL_EXCHANGE_FROM", "0", 1);
    assert_pulls(TUTTI_ALL_GATHER, CALLS, CALLS);
    assert_pulls(TUTTI_REDUCE_SCATTER, CALLS, CALLS);
    setenv("TUTTI_PULL_FROM", "1048577", 1);
    setenv("TUTTI_PULL_EXCHANGE_FROM", "1048577", 1);
    assert_pulls(TUTTI_REDUCE_SCATTER, 0, 0);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_cheapest_protocol_is_used_and_a_change_is_noticed),
        TEST(ends_that_overlap_cost_as_much_as_the_slower),
        TEST(near_ends_never_stream),
        TEST(fresh_data_that_is_read_from_afar_costs_thrice),
        TEST(the_distance_follows_most_misses_and_has_its_own_choices),
        TEST(a_slow_pull_is_made_only_to_time_it),
        TEST(a_threshold_of_0_always_pulls_and_none_does_below_it),
    };
    return RUN_TESTS(tests, argc, argv);
}
