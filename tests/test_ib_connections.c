/* The IB plugin's connections, on a mock libibverbs that has what Soft-RoCE lacks or does not show. */
#include "plugins/common/clock.h"
#include "plugins/net-ib/connection.h"
#include "tests/fixtures/mock_verbs.h"
#include "tests/support/command.h"
#include "tests/support/forked.h"
#include "tests/support/variables.h"

#include <sched.h>
#include <unistd.h>

enum { BYTES = 1 << 17, CARDS = 3 };

extern const ncclNet_v12_t tutti_net_ib;
static const ncclNet_v12_t *const ib = &tutti_net_ib;
static struct mock_card *cards[CARDS];
static void *context;

struct link {
    struct ib_connection *sender, *receiver;
    void *source_handle, *target_handle;
    char *source, *target;
};

static void add_cards(const char *gid) {
    mock_reset();
    for (int i = 0; i < CARDS; i++)
        cards[i] =
            mock_add_card((struct mock_card){format_text("card%d", i), .gids = {format_text("%s%d", gid, i + 1)}});
}

static void start(const char *settings) {
    set_variables(settings);
    assert_int_equal(ib->init(&context, 0, NULL, mock_log, NULL), 0);
}

static void start_roce(const char *settings) {
    add_cards("2 ::ffff:192.0.2.");
    start(settings);
}

static void stop(void) {
    assert_int_equal(ib->finalize(context), 0);
    assert_int_equal(mock_counts.contexts + mock_counts.queues + mock_counts.queue_pairs + mock_counts.regions, 0);
}

static struct link open_link(int from, int to) {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *sender = NULL, *receiver = NULL;
    assert_int_equal(ib->listen(context, to, handle, &listener), 0);
    while (!sender || !receiver) {
        assert_true(sender || !ib->connect(context, from, handle, &sender, NULL));
        assert_true(receiver || !ib->accept(listener, &receiver, NULL));
    }
    ib->closeListen(listener);
    struct link link = {sender, receiver, .source = calloc(1, BYTES), .target = calloc(1, BYTES)};
    assert_int_equal(ib->regMr(sender, link.source, BYTES, NCCL_PTR_HOST, &link.source_handle), 0);
    assert_int_equal(ib->regMr(receiver, link.target, BYTES, NCCL_PTR_HOST, &link.target_handle), 0);
    return link;
}

static void close_link(struct link *link) {
    assert_int_equal(ib->deregMr(link->sender, link->source_handle), 0);
    assert_int_equal(ib->deregMr(link->receiver, link->target_handle), 0);
    assert_int_equal(ib->closeSend(link->sender), 0);
    assert_int_equal(ib->closeRecv(link->receiver), 0);
    free(link->source);
    free(link->target);
}

static void *post_receive(struct link *link) {
    void *request = NULL;
    while (!request)
        assert_int_equal(ib->irecv(link->receiver, 1, (void *[]){link->target}, (size_t[]){BYTES}, (int[]){0},
                                   &link->target_handle, NULL, &request),
                         0);
    return request;
}

static void *post_send(struct link *link, size_t size) {
    void *request = NULL;
    for (; !request; sched_yield())
        assert_int_equal(ib->isend(link->sender, link->source, size, 0, link->source_handle, NULL, &request), 0);
    return request;
}

/* Returns the size, or the negated error. */
static int await(void *request) {
    int done = 0, sizes[IB_MAX_RECEIVES];
    ncclResult_t result;
    while (!(result = ib->test(request, &done, sizes)) && !done)
        sched_yield();
    return result ? -(int)result : *sizes;
}

static void pass_message(struct link *link, size_t size) {
    for (size_t i = 0; i < size; i++)
        link->source[i] = (char)(i % 251 + size);
    memset(link->target, 0, size + 1);
    void *receive = post_receive(link), *send = post_send(link, size);
    assert_int_equal(await(receive), size);
    assert_int_equal(await(send), size);
    assert_true(memcmp(link->source, link->target, size) == 0 && !link->target[size]);
}

static void connections_share_completion_queues_and_keep_no_socket(void **state) {
    enum { LINKS = 100 };
    static struct link links[LINKS];
    start_roce("");
    int descriptors = count_descriptors();
    for (int i = 0; i < LINKS; i++)
        links[i] = open_link(0, 1);
    assert_int_equal(count_descriptors(), descriptors);
    assert_in_range(mock_counts.queues, 2, 7);
    for (int i = 0; i < LINKS; i++) {
        pass_message(&links[i], (size_t)i);
        close_link(&links[i]);
    }
    assert_int_equal(mock_counts.queues, 0);
    stop();
}

static void adverts_are_rarely_signalled_and_every_send_ends_by_itself(void **state) {
    enum { MESSAGES = 1600 };
    start_roce("");
    struct link link = open_link(0, 1);
    for (int i = 0; i < MESSAGES; i++)
        pass_message(&link, (size_t)i % 3);
    assert_int_equal(mock_counts.adverts, MESSAGES);
    assert_int_equal(mock_counts.send_completions, MESSAGES + MESSAGES / 16);
    void *receive = post_receive(&link), *send = post_send(&link, 5);
    assert_int_equal(await(receive), 5);
    assert_int_equal(ib->deregMr(link.receiver, link.target_handle), 0);
    ib->closeRecv(link.receiver);
    assert_int_equal(await(send), 5);
    assert_int_equal(ib->deregMr(link.sender, link.source_handle), 0);
    ib->closeSend(link.sender);
    free(link.source);
    free(link.target);
    stop();
}

/* The mock fails the test if any queue overflows. */
static void all_the_requests_that_the_abi_allows_fit_the_queues(void **state) {
    enum { GROUP = IB_MAX_RECEIVES, SIZE = 40000 };
    start_roce("NCCL_IB_ADAPTIVE_ROUTING=1 NCCL_IB_QPS_PER_CONNECTION=2");
    struct link link = open_link(0, 0);
    void *data[GROUP], *handles[GROUP], *requests[IB_ADVERTS + IB_REQUESTS];
    size_t sizes[GROUP];
    for (int i = 0; i < GROUP; i++)
        data[i] = link.target, handles[i] = link.target_handle, sizes[i] = SIZE;
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < IB_ADVERTS; i++)
            assert_int_equal(ib->irecv(link.receiver, GROUP, data, sizes, (int[GROUP]){0}, handles, NULL, &requests[i]),
                             0);
        for (int i = 0; i < IB_REQUESTS; i++)
            requests[IB_ADVERTS + i] = post_send(&link, SIZE);
        for (int i = 0; i < IB_ADVERTS + IB_REQUESTS; i++)
            assert_int_equal(await(requests[i]), SIZE);
    }
    close_link(&link);
    stop();
}

static const char *describe_writes(size_t size) {
    struct link link = open_link(0, 1);
    struct mock_counts before = mock_counts;
    pass_message(&link, size);
    close_link(&link);
    return format_text("%d plain of %zu, %d with notice of %zu, %d signalled",
                       mock_counts.plain_writes - before.plain_writes, mock_counts.plain_bytes - before.plain_bytes,
                       mock_counts.notices - before.notices, mock_counts.noticed_bytes - before.noticed_bytes,
                       mock_counts.send_completions - before.send_completions);
}

static void large_messages_go_ahead_of_their_notice_where_routing_is_adaptive(void **state) {
    static const struct {
        const char *gid, *settings;
        size_t size;
        const char *writes;
    } cases[] = {
        {"i fe80::", "", 8192, "0 plain of 0, 1 with notice of 8192, 1 signalled"},
        {"i fe80::", "", 8193, "1 plain of 8192, 1 with notice of 1, 1 signalled"},
        {"i fe80::", "", 65536, "1 plain of 65536, 1 with notice of 0, 1 signalled"},
        {"2 2001:db8::", "", 65536, "0 plain of 0, 1 with notice of 65536, 1 signalled"},
        {"i fe80::", "NCCL_IB_ADAPTIVE_ROUTING=0", 65536, "0 plain of 0, 1 with notice of 65536, 1 signalled"},
        {"2 2001:db8::", "NCCL_IB_ADAPTIVE_ROUTING=1", 70000, "1 plain of 69632, 1 with notice of 368, 1 signalled"},
        {"i fe80::", "NCCL_IB_AR_THRESHOLD=70000", 70000, "0 plain of 0, 1 with notice of 70000, 1 signalled"},
        {"i fe80::", "NCCL_IB_AR_THRESHOLD=0", 4096, "1 plain of 4096, 1 with notice of 0, 1 signalled"},
        {"i fe80::", "", 0, "0 plain of 0, 1 with notice of 0, 1 signalled"},
        {"i fe80::", "NCCL_IB_QPS_PER_CONNECTION=3", 100001, "3 plain of 98304, 3 with notice of 1697, 3 signalled"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        add_cards(cases[i].gid);
        start(cases[i].settings);
        assert_string_equal(describe_writes(cases[i].size), cases[i].writes);
        stop();
    }
}

static const struct mock_queue_pair *last_pair_of(const struct ib_connection *connection) {
    return (const void *)connection->queue_pairs[connection->own.queue_pairs - 1];
}

static void adverts_have_a_traffic_class_of_their_own_on_roce(void **state) {
    for (int is_roce = 0; is_roce < 2; is_roce++) {
        add_cards(is_roce ? "2 2001:db8::" : "i fe80::");
        start("NCCL_IB_TC=96 NCCL_IB_FIFO_TC=192");
        struct link link = open_link(0, 1);
        assert_int_equal(last_pair_of(link.sender)->attributes.ah_attr.grh.traffic_class, 96);
        assert_int_equal(last_pair_of(link.receiver)->attributes.ah_attr.grh.traffic_class, is_roce ? 192 : 96);
        close_link(&link);
        stop();
    }
}

static void both_ends_take_the_ece_options_that_both_cards_have(void **state) {
    static const struct {
        struct ibv_ece sender, receiver;
        const char *settings;
        unsigned agreed;
    } cases[] = {{{7, 0x6, 0}, {7, 0x3, 0}, "NCCL_IB_QPS_PER_CONNECTION=2", 0x2},
                 {{7, 0x6, 0}, {8, 0x6, 0}, "", 0},
                 {{7, 0x6, 0}, {0}, "", 0},
                 {{0}, {7, 0x6, 0}, "", 0},
                 {{7, 0x6, 0}, {7, 0x6, 0}, "NCCL_IB_ECE_ENABLE=0", 0}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        start_roce(cases[i].settings);
        cards[0]->ece = cases[i].sender;
        cards[1]->ece = cases[i].receiver;
        struct link link = open_link(0, 1);
        assert_int_equal(last_pair_of(link.sender)->ece.options, cases[i].agreed);
        assert_int_equal(last_pair_of(link.receiver)->ece.options, cases[i].agreed);
        pass_message(&link, 1);
        close_link(&link);
        stop();
    }
}

static void a_bad_tuning_value_warns_once_at_a_connection_and_takes_the_default(void **state) {
    add_cards("i fe80::");
    start("NCCL_IB_AR_THRESHOLD=large NCCL_IB_ADAPTIVE_ROUTING=auto NCCL_IB_FIFO_TC=256 NCCL_IB_ECE_ENABLE=2 "
          "NCCL_IB_ADDR_FAMILY=IPv6 NCCL_IB_ADDR_RANGE=10.0.0.0/33");
    assert_string_equal(describe_writes(8192), "0 plain of 0, 1 with notice of 8192, 1 signalled");
    stop();
    start("");
    assert_string_equal(describe_writes(8193), "1 plain of 8192, 1 with notice of 1, 1 signalled");
    const char *warnings = mock_logged(NCCL_LOG_WARN);
    assert_int_equal(count_occurrences(warnings, "and is ignored"), 6);
    assert_contains(warnings, "NCCL_IB_FIFO_TC=256 is not a plain number from 0 to 255, and is ignored");
    assert_contains(warnings, "NCCL_IB_ADDR_RANGE=10.0.0.0/33 is not ADDRESS/BITS, and is ignored");
    stop();
}

static void a_failed_link_fails_only_its_own_connections_and_works_again_later(void **state) {
    start_roce("");
    struct link cut = open_link(0, 1), sound = open_link(0, 2);
    assert_ptr_equal(cut.sender->inbox->cq, sound.sender->inbox->cq);
    post_receive(&cut);
    cards[1]->is_cut_off = true;
    void *send = post_send(&cut, 9), *receive = post_receive(&cut);
    pass_message(&sound, 9);
    assert_string_equal(mock_logged(NCCL_LOG_WARN), "");
    assert_int_equal(await(send), -ncclRemoteError);
    assert_contains(mock_logged(NCCL_LOG_WARN), "card0 port 1, sending to 127.0.0.1 (card1 port 1, GID 192.0.2.2");
    assert_int_equal(await(receive), -ncclRemoteError);
    close_link(&cut);
    pass_message(&sound, 10);
    cards[1]->is_cut_off = false;
    cut = open_link(0, 1);
    pass_message(&cut, 11);
    close_link(&cut);
    close_link(&sound);
    stop();
}

/* The next advert fails, and with it the receiver's first queue pair. */
static void break_first_pair(struct link *link) {
    cards[1]->is_cut_off = true;
    post_receive(link);
    cards[1]->is_cut_off = false;
}

static struct link *late_link;
static void *late_send;

static void send_late(void) {
    late_send = post_send(late_link, 2);
}

/* The second message takes the second queue pair, either just before the receiver stops that or afterwards. */
static void a_receive_fails_only_if_its_send_fails_too(void **state) {
    for (int is_in_time = 0; is_in_time < 2; is_in_time++) {
        start_roce("NCCL_IB_QPS_PER_CONNECTION=2");
        struct link link = open_link(0, 1);
        pass_message(&link, 1);
        void *receive = post_receive(&link);
        break_first_pair(&link);
        late_link = &link;
        mock_before_stop = is_in_time ? send_late : NULL;
        assert_int_equal(await(receive), is_in_time ? 2 : -ncclRemoteError);
        if (!is_in_time)
            send_late();
        assert_int_equal(await(late_send), is_in_time ? 2 : -ncclRemoteError);
        close_link(&link);
        stop();
    }
}

static void a_flush_fails_only_for_its_own_queue_pair(void **state) {
    start_roce("");
    struct link link = open_link(0, 1);
    void *handle, *flush, *data = link.target, *lost = post_receive(&link);
    int done;
    assert_int_equal(ib->regMr(link.receiver, data, BYTES, NCCL_PTR_CUDA, &handle), 0);
    break_first_pair(&link);
    assert_int_equal(await(lost), -ncclRemoteError);
    cards[1]->holds_reads = true;
    assert_int_equal(ib->iflush(link.receiver, 1, &data, &(int){1}, &handle, &flush), 0);
    assert_int_equal(ib->test(flush, &done, NULL), 0);
    assert_false(done);
    mock_end_read();
    assert_int_equal(ib->test(flush, &done, NULL), 0);
    assert_true(done);
    cards[1]->is_cut_off = true;
    assert_int_equal(ib->iflush(link.receiver, 1, &data, &(int){1}, &handle, &flush), 0);
    assert_int_not_equal(ib->test(flush, &done, NULL), 0);
    assert_int_not_equal(ib->iflush(link.receiver, 1, &data, &(int){1}, &handle, &flush), 0);
    assert_int_equal(ib->deregMr(link.receiver, handle), 0);
    close_link(&link);
    stop();
}

struct attempt {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *sender, *receiver;
};

/* Goes as far as the sender can alone, which is to make its queue pair. */
static struct attempt begin_attempt(int from, int to) {
    struct attempt attempt = {0};
    assert_int_equal(ib->listen(context, to, attempt.handle, &attempt.listener), 0);
    for (int before = mock_counts.queue_pairs; mock_counts.queue_pairs <= before;)
        assert_int_equal(ib->connect(context, from, attempt.handle, &attempt.sender, NULL), 0);
    return attempt;
}

static void finish_attempt(struct attempt *attempt, int from) {
    while (!attempt->sender || !attempt->receiver) {
        assert_true(attempt->sender || !ib->connect(context, from, attempt->handle, &attempt->sender, NULL));
        assert_true(attempt->receiver || !ib->accept(attempt->listener, &attempt->receiver, NULL));
    }
    ib->closeListen(attempt->listener);
    ib->closeSend(attempt->sender);
    ib->closeRecv(attempt->receiver);
}

static void an_abandoned_attempt_is_dropped_once_its_peer_has_hung_up(void **state) {
    start_roce("");
    int descriptors = count_descriptors();
    struct attempt slow = begin_attempt(0, 1), abandoned = begin_attempt(0, 1), polled = begin_attempt(0, 1);
    ib->closeListen(abandoned.listener);
    for (; mock_counts.queue_pairs == 3; usleep(10 * 1000))
        assert_int_equal(ib->connect(context, 0, polled.handle, &polled.sender, NULL), 0);
    assert_int_equal(mock_counts.queue_pairs, 2);
    finish_attempt(&slow, 0);
    finish_attempt(&polled, 0);
    assert_int_equal(mock_counts.queues + mock_counts.queue_pairs + mock_counts.regions, 0);
    assert_int_equal(count_descriptors(), descriptors);
    stop();
}

/* Card 1 accepts from card 0, which is cut off. It may block for a fifth of the time, after its first try. */
static void tries_on_a_dead_path_are_paced_and_hold_up_no_other_peer(void **state) {
    enum { ATTEMPTS = 8, LOOKUP_MS = 30 };
    struct attempt attempts[ATTEMPTS];
    start_roce("NCCL_IB_MQP_RETRY_SLEEP_MSEC=1 NCCL_IB_MQP_RETRY_CNT=1000");
    for (int i = 0; i < ATTEMPTS; i++)
        attempts[i] = begin_attempt(0, 1);
    cards[0]->is_cut_off = true;
    cards[0]->lookup_us = LOOKUP_MS * 1000;
    const double began_ms = tutti_plugin_now_ms();
    for (int i = 0; mock_counts.failed_lookups < 3; i = (i + 1) % ATTEMPTS)
        assert_int_equal(ib->accept(attempts[i].listener, &attempts[i].receiver, NULL), 0);
    assert_true(tutti_plugin_now_ms() - began_ms >= (3 + 2 * 4) * LOOKUP_MS);
    struct link healthy = open_link(2, 1);
    assert_int_equal(healthy.receiver->join_retry.failures, 0);
    close_link(&healthy);
    cards[0]->is_cut_off = false;
    for (int i = 0; i < ATTEMPTS; i++)
        finish_attempt(&attempts[i], 0);
    stop();
}

/* Card 1 is cut off itself, so each new peer would cost it a lookup. */
static void a_device_that_reaches_nobody_pauses_for_new_peers_too(void **state) {
    enum { LOOKUP_MS = 30 };
    struct attempt attempts[CARDS];
    start_roce("NCCL_IB_MQP_RETRY_SLEEP_MSEC=1 NCCL_IB_MQP_RETRY_CNT=1000");
    for (int i = 0; i < CARDS; i++)
        attempts[i] = begin_attempt(i, 1);
    cards[1]->is_cut_off = true;
    cards[1]->lookup_us = LOOKUP_MS * 1000;
    const double began_ms = tutti_plugin_now_ms();
    for (int i = 0; i < CARDS; i++)
        while (mock_counts.failed_lookups == i)
            assert_int_equal(ib->accept(attempts[i].listener, &attempts[i].receiver, NULL), 0);
    assert_true(tutti_plugin_now_ms() - began_ms >= (CARDS + 3) * LOOKUP_MS);
    cards[1]->is_cut_off = false;
    for (int i = 0; i < CARDS; i++)
        finish_attempt(&attempts[i], i);
    stop();
}

/* Each round leaves the completions of 8 adverts and 8 messages behind, in all more than the queue holds. */
static void what_a_closed_connection_leaves_in_the_queue_reaches_no_other(void **state) {
    start_roce("");
    struct link lasting = open_link(0, 0);
    for (int round = 0; round < 300; round++) {
        struct link link = open_link(0, 0);
        for (int i = 0; i < 16; i++)
            post_receive(&link);
        for (int i = 0; i < 8; i++)
            post_send(&link, 1);
        close_link(&link);
    }
    pass_message(&lasting, 100);
    close_link(&lasting);
    stop();
}

static void a_port_that_is_down_is_refused_at_once_until_it_is_back(void **state) {
    char handle[NCCL_NET_HANDLE_MAXSIZE];
    void *listener, *sender = NULL, *receiver = NULL;
    start_roce("");
    cards[0]->is_down = true;
    assert_int_equal(ib->listen(context, 0, handle, &listener), ncclSystemError);
    assert_int_equal(ib->listen(context, 1, handle, &listener), 0);
    assert_int_equal(ib->connect(context, 0, handle, &sender, NULL), ncclSystemError);
    assert_string_equal(mock_logged(NCCL_LOG_WARN), "card0 port 1 is down\ncard0 port 1 is down\n");

    /* The receiver's port goes down while it retries. */
    ncclResult_t result;
    cards[1]->is_cut_off = true;
    do {
        assert_int_equal(ib->connect(context, 2, handle, &sender, NULL), 0);
        cards[1]->is_down = strstr(mock_logged(NCCL_LOG_INFO), " yet: ") != NULL;
    } while (!(result = ib->accept(listener, &receiver, NULL)));
    assert_int_equal(result, ncclSystemError);
    assert_contains(mock_logged(NCCL_LOG_WARN), "card1 port 1 is down");
    ib->closeListen(listener);

    cards[0]->is_down = cards[1]->is_down = cards[1]->is_cut_off = false;
    const char *address = *cards[0]->gids;
    *cards[0]->gids = "2 fe80::1";
    assert_int_equal(ib->listen(context, 1, handle, &listener), 0);
    while (!(result = ib->connect(context, 0, handle, &sender, NULL)))
        assert_int_equal(ib->accept(listener, &receiver, NULL), 0);
    assert_int_equal(result, ncclSystemError);
    assert_contains(mock_logged(NCCL_LOG_WARN), "card0 port 1 has lost its IP address");
    ib->closeListen(listener);

    *cards[0]->gids = address;
    struct link link = open_link(0, 1);
    pass_message(&link, 1);
    close_link(&link);
    stop();
}

static void a_port_that_goes_down_is_one_warning_each_time(void **state) {
    static const enum ibv_event_type events[] = {IBV_EVENT_PORT_ERR,   IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE,
                                                 IBV_EVENT_GID_CHANGE, IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE};
    start_roce("");
    struct link link = open_link(0, 1);
    mock_raise_event(cards[0], IBV_EVENT_PORT_ERR, 2);
    for (size_t i = 0; i < sizeof events / sizeof *events; i++)
        mock_raise_event(cards[1], events[i], 1);
    assert_string_equal(mock_logged(NCCL_LOG_WARN), "card1 port 1 has gone down\ncard1 port 1 has gone down\n");
    assert_contains(mock_logged(NCCL_LOG_INFO), "card1 port 1 is up again\ncard1 port 1: GID table change\n");
    pass_message(&link, 1);
    close_link(&link);
    stop();
}

static void a_fatal_event_fails_what_it_concerns_and_no_more(void **state) {
    start_roce("");
    struct link first = open_link(0, 1), second = open_link(0, 2);
    mock_raise_event(cards[1], IBV_EVENT_CQ_ERR, (uintptr_t)first.receiver->inbox->cq);
    assert_int_equal(await(post_receive(&first)), -ncclSystemError);
    struct link third = open_link(0, 1);
    pass_message(&third, 1);
    pass_message(&second, 1);
    mock_raise_event(cards[2], IBV_EVENT_DEVICE_FATAL, 0);
    assert_int_equal(await(post_receive(&second)), -ncclSystemError);
    assert_int_equal(ib->listen(context, 2, (char[NCCL_NET_HANDLE_MAXSIZE]){0}, &(void *){NULL}), ncclSystemError);
    pass_message(&third, 2);
    assert_contains(mock_logged(NCCL_LOG_WARN), "card1 port 1: a completion queue has failed");
    assert_contains(mock_logged(NCCL_LOG_WARN), "card2 port 1: the card has failed");
    close_link(&first);
    close_link(&second);
    close_link(&third);
    stop();
}

static void a_range_is_registered_once_on_a_device_until_its_last_user_has_gone(void **state) {
    static char buffer[BYTES];
    start_roce("");
    struct link links[] = {open_link(0, 1), open_link(2, 1), open_link(0, 2)};
    int before = mock_counts.regions;
    for (int is_dma_buf = 0; is_dma_buf < 2; is_dma_buf++) {
        void *handles[3];
        for (int i = 0; i < 3; i++)
            assert_int_equal(
                ib->regMrDmaBuf(links[i].receiver, buffer, BYTES, NCCL_PTR_CUDA, 0, is_dma_buf ? i : -1, &handles[i]),
                0);
        for (int i = 0; i < 3; i++) {
            assert_int_equal(mock_counts.regions - before, i < 2 ? 2 : 1);
            assert_int_equal(ib->deregMr(links[i].receiver, handles[i]), 0);
        }
        assert_int_equal(mock_counts.regions, before);
    }
    for (int i = 0; i < 3; i++)
        close_link(&links[i]);
    stop();
}

/* Each thread's polls find the others' completions, and its connections come and go among theirs. */
static void *pass_messages_on_new_links(void *unused) {
    for (int round = 0; round < 20; round++) {
        struct link link = open_link(0, 0);
        for (size_t size = 0; size < 100; size++)
            pass_message(&link, size);
        post_receive(&link);
        close_link(&link);
    }
    return NULL;
}

static void threads_use_connections_of_one_queue_at_once(void **state) {
    pthread_t threads[4];
    start_roce("");
    for (int i = 0; i < 4; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, pass_messages_on_new_links, NULL), 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
    stop();
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(connections_share_completion_queues_and_keep_no_socket),
        TEST(adverts_are_rarely_signalled_and_every_send_ends_by_itself),
        TEST(all_the_requests_that_the_abi_allows_fit_the_queues),
        TEST(large_messages_go_ahead_of_their_notice_where_routing_is_adaptive),
        TEST(adverts_have_a_traffic_class_of_their_own_on_roce),
        TEST(both_ends_take_the_ece_options_that_both_cards_have),
        TEST(a_bad_tuning_value_warns_once_at_a_connection_and_takes_the_default),
        TEST(a_failed_link_fails_only_its_own_connections_and_works_again_later),
        TEST(a_receive_fails_only_if_its_send_fails_too),
        TEST(a_flush_fails_only_for_its_own_queue_pair),
        TEST(an_abandoned_attempt_is_dropped_once_its_peer_has_hung_up),
        TEST(tries_on_a_dead_path_are_paced_and_hold_up_no_other_peer),
        TEST(a_device_that_reaches_nobody_pauses_for_new_peers_too),
        TEST(what_a_closed_connection_leaves_in_the_queue_reaches_no_other),
        TEST(a_port_that_is_down_is_refused_at_once_until_it_is_back),
        TEST(a_port_that_goes_down_is_one_warning_each_time),
        TEST(a_fatal_event_fails_what_it_concerns_and_no_more),
        TEST(a_range_is_registered_once_on_a_device_until_its_last_user_has_gone),
        TEST(threads_use_connections_of_one_queue_at_once),
    };
    return RUN_TESTS(tests, argc, argv);
}
