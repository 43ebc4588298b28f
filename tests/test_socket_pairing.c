/* Opposite streams of the socket plugin come to share a socket. Which of two is the guest is random. */
#include "tests/support/forked.h"
#include "tests/support/harness.h"
#include "tests/support/isolation.h"
#include "tests/support/random.h"
#include "tests/support/socket_link.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TURNS_TO_PAIR = 3 };

/* Way N goes from context N to the other. */
struct duplex {
    void *contexts[2];
    struct socket_link ways[2];
};

static struct socket_link open_way(void *from, void *to) {
    struct socket_link link = {.context = to};
    socket_link_listen(&link);
    link.context = from;
    socket_link_connect(&link);
    socket_link_accept(&link);
    assert_int_equal(socket_plugin->closeListen(link.listener), ncclSuccess);
    return link;
}

static struct duplex open_duplex(uint64_t comm_id) {
    struct duplex duplex;
    for (int i = 0; i < 2; i++)
        assert_int_equal(init_socket_plugin_for(comm_id, &duplex.contexts[i]), ncclSuccess);
    for (int i = 0; i < 2; i++)
        duplex.ways[i] = open_way(duplex.contexts[i], duplex.contexts[!i]);
    return duplex;
}

static void close_sender(struct socket_link *way) {
    assert_int_equal(socket_plugin->closeSend(way->sender), ncclSuccess);
    way->sender = NULL;
}

static void close_receiver(struct socket_link *way) {
    assert_int_equal(socket_plugin->closeRecv(way->receiver), ncclSuccess);
    way->receiver = NULL;
}

static void close_side(struct duplex *duplex, int side) {
    close_receiver(&duplex->ways[!side]);
    close_sender(&duplex->ways[side]);
}

static void close_duplex(struct duplex *duplex) {
    for (int side = 0; side < 2; side++) {
        close_side(duplex, side);
        assert_int_equal(socket_plugin->finalize(duplex->contexts[side]), ncclSuccess);
    }
}

static void send_number(struct socket_link *way, int number) {
    assert_int_equal(wait_for_request(socket_link_send(way, &number, sizeof number), NULL), ncclSuccess);
}

static void expect_number(struct socket_link *way, int wanted) {
    int number = -1;
    assert_int_equal(wait_for_request(socket_link_receive(way, &number, sizeof number), NULL), ncclSuccess);
    assert_int_equal(number, wanted);
}

static void pass_number(struct socket_link *way, int number) {
    send_number(way, number);
    expect_number(way, number);
}

static void take_turns(struct duplex *duplex) {
    for (int i = 0; i < 2 * TURNS_TO_PAIR; i++)
        pass_number(&duplex->ways[i % 2], i);
}

static int count_sockets_after_turns(uint64_t comm_id) {
    int before = count_descriptors();
    struct duplex duplex = open_duplex(comm_id);
    take_turns(&duplex);
    int sockets = count_descriptors() - before;
    close_duplex(&duplex);
    assert_int_equal(count_descriptors(), before);
    return sockets;
}

static void opposite_streams_pair_unless_communicators_share_the_context(void **state) {
    assert_int_equal(count_sockets_after_turns(1), 3);
    assert_int_equal(count_sockets_after_turns(0), 4);
}

static void pair_many_in_random_order(uint64_t seed) {
    enum { PARTIES = 3, KINDS = 2, CONNECTIONS = PARTIES * (PARTIES - 1) * KINDS };
    void *contexts[PARTIES];
    struct socket_link ways[CONNECTIONS];
    int before = count_descriptors();
    for (int i = 0; i < PARTIES; i++)
        assert_int_equal(init_socket_plugin(&contexts[i]), ncclSuccess);
    for (int i = 0; i < CONNECTIONS; i++)
        ways[i] = open_way(contexts[i % PARTIES], contexts[(i + 1 + i / PARTIES % (PARTIES - 1)) % PARTIES]);
    for (int i = 0; i < 2 * CONNECTIONS; i++)
        pass_number(&ways[random_below(&seed, CONNECTIONS)], i);
    for (int i = 0; i < TURNS_TO_PAIR * CONNECTIONS; i++)
        pass_number(&ways[i % CONNECTIONS], i);
    assert_int_equal(count_descriptors() - before, CONNECTIONS * 3 / 2);
    for (int i = 0; i < CONNECTIONS; i++) {
        close_sender(&ways[i]);
        close_receiver(&ways[i]);
    }
    for (int i = 0; i < PARTIES; i++)
        socket_plugin->finalize(contexts[i]);
}

static void each_stream_pairs_with_one_between_the_same_parties(void **state) {
    for (unsigned i = 0; i < 20; i++)
        pair_many_in_random_order(test_seed() + i);
}

/* A step is a send or a receive. */
static void take_step(struct duplex *duplex, int step) {
    (step % 2 ? expect_number : send_number)(&duplex->ways[step / 2 % 2], step / 2);
}

static void close_one_end_after(int steps, int closed_way, bool sends) {
    struct duplex duplex = open_duplex(1);
    struct socket_link *closed = &duplex.ways[closed_way];
    int step = 0;
    while (step < steps)
        take_step(&duplex, step++);
    (sends ? close_sender : close_receiver)(closed);
    if (step % 2 && (sends || step / 2 % 2 != closed_way))
        take_step(&duplex, step);
    for (int i = 0; i < TURNS_TO_PAIR; i++)
        pass_number(&duplex.ways[!closed_way], i);
    if (sends) {
        close_side(&duplex, closed_way);
        assert_int_equal(wait_for_request(socket_link_receive(closed, &step, sizeof step), NULL), ncclRemoteError);
    }
    close_duplex(&duplex);
}

static void any_end_may_close_at_any_step_and_the_other_way_goes_on(void **state) {
    int before = count_descriptors();
    for (int steps = 0; steps <= 4 * TURNS_TO_PAIR; steps++)
        for (int i = 0; i < 32; i++)
            close_one_end_after(steps, i % 2, i / 2 % 2);
    assert_int_equal(count_descriptors(), before);
}

static void a_way_that_is_not_read_does_not_hold_up_the_other(void **state) {
    enum { SIZE = 64 << 20 };
    static char unread[SIZE];
    for (int way = 0; way < 2; way++) {
        struct duplex duplex = open_duplex(1);
        take_turns(&duplex);
        void *stuck = socket_link_send(&duplex.ways[way], unread, SIZE);
        for (int i = 0, done = 0; i < 100; i++) {
            assert_true(socket_plugin->test(stuck, &done, NULL) == ncclSuccess && !done);
            pass_number(&duplex.ways[!way], i);
        }
        close_side(&duplex, !way);
        assert_int_equal(wait_for_request(stuck, NULL), ncclRemoteError);
        close_duplex(&duplex);
    }
}

static void close_many(void *argument) {
    assert_true(isolate_network());
    for (int i = 0; i < 16; i++)
        count_sockets_after_turns(1);
    assert_string_equal(run_shell("ss -Htan").out, "");
}

static void closing_leaves_no_port_taken(void **state) {
    if (!isolation_available())
        skip();
    run_child(close_many, NULL);
}

/* Sides 0 and 1 close on a pair each, and so both ends of a socket get their turn. */
static void close_while_packets_are_lost(void *argument) {
    assert_true(isolate_network());
    struct duplex pairs[2];
    pairs[1] = pairs[0] = open_duplex(1);
    take_turns(&pairs[0]);
    for (int side = 0; side < 2; side++)
        pairs[1].ways[side] = open_way(pairs[0].contexts[side], pairs[0].contexts[!side]);
    take_turns(&pairs[1]);
    for (int side = 0; side < 2; side++)
        send_number(&pairs[side].ways[!side], -1); /* never received */
    configure_network("nft 'add table ip t; add chain ip t c { type filter hook input priority 0; policy drop; }'");
    for (int side = 0; side < 2; side++) {
        send_number(&pairs[side].ways[side], side);
        close_side(&pairs[side], side);
    }
    configure_network("nft delete table ip t");
    for (int side = 0; side < 2; side++) {
        expect_number(&pairs[side].ways[side], side);
        close_side(&pairs[side], !side);
    }
    close_duplex(&pairs[0]);
}

static void a_last_message_outlives_its_closed_sender(void **state) {
    if (!isolation_available())
        skip();
    run_child(close_while_packets_are_lost, NULL);
}

enum { MESSAGES = 40, LARGEST = 300000 };

static size_t size_of(int message) {
    static const size_t sizes[] = {0, 1, 4096, 4097, 8188, 8192, 8193, LARGEST, 20};
    return sizes[(size_t)message % (sizeof sizes / sizeof *sizes)];
}

static void *send_all(void *way) {
    char *data = malloc(LARGEST);
    for (int i = 0; i < MESSAGES; i++, usleep(20))
        assert_int_equal(wait_for_request(socket_link_send(way, memset(data, i, LARGEST), size_of(i)), NULL), 0);
    free(data);
    return NULL;
}

static void *receive_all(void *way) {
    char *data = malloc(LARGEST), *wanted = malloc(LARGEST);
    for (int i = 0, size = -1; i < MESSAGES; i++) {
        assert_int_equal(wait_for_request(socket_link_receive(way, data, LARGEST), &size), ncclSuccess);
        assert_int_equal(size, size_of(i));
        assert_true(memcmp(data, memset(wanted, i, LARGEST), (size_t)size) == 0);
    }
    free(data);
    free(wanted);
    return NULL;
}

static void pair_on_four_threads(void *argument) {
    for (int round = 0; round < 20; round++) {
        struct duplex duplex = open_duplex(1);
        pthread_t threads[4];
        for (int i = 0; i < 4; i++)
            assert_int_equal(pthread_create(&threads[i], NULL, i / 2 ? send_all : receive_all, &duplex.ways[i % 2]), 0);
        for (int i = 0; i < 4; i++)
            pthread_join(threads[i], NULL);
        close_duplex(&duplex);
    }
}

static void each_end_may_have_a_thread_of_its_own(void **state) {
    run_child(pair_on_four_threads, NULL);
}

/* Gives whether the sends finish with no more polls by the receiver, once that has read the first `read` of them. */
static bool is_acknowledged_at_once(struct socket_link *way, const size_t *sizes, int count, int read) {
    static char sent[LARGEST], received[LARGEST];
    void *sends[NCCL_NET_MAX_REQUESTS];
    bool is_done[NCCL_NET_MAX_REQUESTS] = {0}, is_prompt = true;
    for (int i = 0; i < count; i++)
        sends[i] = socket_link_send(way, sent, sizes[i]);
    for (int i = 0; i < count; i++) {
        for (void *receive = socket_link_receive(way, received, LARGEST); !is_done_within(receive, 1);)
            is_done[count - 1] = is_done[count - 1] || is_done_within(sends[count - 1], 1);
        if (i == read - 1)
            is_prompt = is_done[count - 1] || (is_done[i] = is_done_within(sends[i], 20));
    }
    for (int i = 0; i < count; i++)
        assert_true(is_done[i] || wait_for_request(sends[i], NULL) == ncclSuccess);
    return is_prompt;
}

/* The kernel acknowledges a connection's first packets at once, whatever the receiver does. */
static void leave_quick_start(struct duplex *duplex) {
    for (int i = 0; i < 16; i++)
        is_acknowledged_at_once(&duplex->ways[i % 2], (const size_t[]){LARGEST, LARGEST, 8, 8}, 4, 4);
}

static bool is_acknowledged_by_idle_receiver(struct socket_link *way) {
    int number = 0;
    void *send = socket_link_send(way, &(int){1}, sizeof number);
    expect_number(way, 1);
    void *receive = socket_link_receive(way, &number, sizeof number);
    assert_false(is_done_within(receive, 100));
    bool is_prompt = is_done_within(send, 20);
    assert_true(is_prompt || wait_for_request(send, NULL) == ncclSuccess);
    send = socket_link_send(way, &(int){2}, sizeof number);
    assert_int_equal(wait_for_request(receive, NULL), ncclSuccess);
    is_acknowledged_at_once(way, (const size_t[]){LARGEST, 8}, 2, 2);
    assert_int_equal(wait_for_request(send, NULL), ncclSuccess);
    return is_prompt;
}

enum shape { FULL_WINDOW, LARGE_THEN_TAIL, LARGE_BEFORE_UNREAD, IDLE_RECEIVER, SHAPES };

static bool is_prompt_in(enum shape shape, struct socket_link *way) {
    switch (shape) {
    case FULL_WINDOW:
        return is_acknowledged_at_once(way, (const size_t[]){8, 8, 8, 8, 8, 8, 8, 8}, 8, 8);
    case LARGE_THEN_TAIL:
        return is_acknowledged_at_once(way, &(size_t){140000}, 1, 1) &&
               is_acknowledged_at_once(way, &(size_t){100}, 1, 1);
    case LARGE_BEFORE_UNREAD:
        return is_acknowledged_at_once(way, (const size_t[]){140000, 8}, 2, 1);
    default:
        return is_acknowledged_by_idle_receiver(way);
    }
}

/* A stall only gives the kernel time to acknowledge. A few misses are allowed, since it may defer loopback's work. */
static void count_late_acknowledgements(void *argument) {
    enum { ROUNDS = 32, MOST_LATE = 2 };
    enter_host_with_two_devices();
    for (uint64_t pairs = 0; pairs < 2; pairs++)
        for (enum shape shape = 0; shape < SHAPES; shape++) {
            struct duplex duplex = open_duplex(pairs);
            int late = 0;
            leave_quick_start(&duplex);
            for (int i = 0; i < ROUNDS; i++)
                late += !is_prompt_in(shape, &duplex.ways[i % 2]);
            if (late > MOST_LATE)
                fail_msg("shape %d, with pairing %d: %d of %d were late", (int)shape, (int)pairs, late, ROUNDS);
            close_duplex(&duplex);
        }
}

static void with_several_devices_no_send_waits_for_a_delayed_acknowledgement(void **state) {
    if (!isolation_available())
        skip();
    run_child(count_late_acknowledgements, NULL);
}

/* One socket is cut just before each step of pairing in turn. Whatever then completes must be readable. */
static void cut_a_socket_while_pairing(void *turns) {
    enter_host_with_two_devices();
    for (int way = 0; way < 2; way++) {
        struct duplex duplex = open_duplex(1);
        struct socket_link *ways = duplex.ways;
        for (int i = 0; i < *(int *)turns; i++) {
            pass_number(&ways[!way], i);
            pass_number(&ways[way], i);
        }
        pass_number(&ways[!way], 0);
        drop_on_loopback(format_text("tcp dport %d", socket_link_port(&ways[way])));
        void *send = socket_link_send(&ways[way], &way, sizeof way);
        bool is_done = is_done_within(send, 200);
        int number = -1;
        if (is_done)
            assert_true(is_done_within(socket_link_receive(&ways[way], &number, sizeof number), 200) && number == way);
        pass_packets(NULL);
        if (!is_done) {
            expect_number(&ways[way], way);
            assert_int_equal(wait_for_request(send, NULL), ncclSuccess);
        }
        close_sender(&ways[way]);
        close_receiver(&ways[way]);
        pass_number(&ways[!way], 1);
        close_duplex(&duplex);
    }
}

static void with_several_devices_a_send_that_is_done_can_be_read_at_any_step(void **state) {
    require_packet_filter();
    pid_t children[4 * TURNS_TO_PAIR];
    for (int i = 0; i < 4 * TURNS_TO_PAIR; i++)
        children[i] = start_child(cut_a_socket_while_pairing, &(int){i % TURNS_TO_PAIR});
    for (int i = 0; i < 4 * TURNS_TO_PAIR; i++)
        finish_child(children[i]);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(opposite_streams_pair_unless_communicators_share_the_context),
        TEST(each_stream_pairs_with_one_between_the_same_parties),
        TEST(any_end_may_close_at_any_step_and_the_other_way_goes_on),
        TEST(a_way_that_is_not_read_does_not_hold_up_the_other),
        TEST(closing_leaves_no_port_taken),
        TEST(a_last_message_outlives_its_closed_sender),
        TEST(each_end_may_have_a_thread_of_its_own),
        TEST(with_several_devices_no_send_waits_for_a_delayed_acknowledgement),
        TEST(with_several_devices_a_send_that_is_done_can_be_read_at_any_step),
    };
    return RUN_TESTS(tests, argc, argv);
}
