/* Messages with tags, and receives from any source. */
#include "core/comm/comm.h"
#include "tests/support/gpu.h"
#include "tests/support/network_trials.h"
#include "tests/support/random.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { ANY = TUTTI_ANY_SOURCE, LARGEST_BUFFERED = 8 << 10, BUFFER_BYTES = 256 << 10, LARGE = 1 << 20 };

#define QUEUE(call) (ncclGroupStart(), check_result(call, ncclSuccess, "", __FILE__, __LINE__), end_queued())

static tuttiRequest_t end_queued(void) {
    tuttiRequest_t request;
    assert_ok(tuttiGroupEndQueued(&request, NULL, NULL));
    return request;
}

static void send_int(struct rank *self, int value, int peer, int tag) {
    assert_ok(tuttiSendTagged(&value, 1, ncclInt32, peer, tag, self->comm));
}

static void expect_int(struct rank *self, int value, int peer, int tag, int sender) {
    int received = -1, source = -1;
    assert_ok(tuttiRecvTagged(&received, 1, ncclInt32, peer, tag, &source, self->comm));
    assert_int_equal(received, value);
    assert_int_equal(source, sender);
}

static void leave(struct rank *self) {
    assert_ok(ncclCommDestroy(self->comm));
    self->comm = NULL;
}

static struct tutti_waits read_waits(struct rank *self) {
    struct tutti_call_log_copy log;
    tutti_call_log_read(&self->comm->context.call_log, &log);
    return log.waits[TUTTI_CALLER];
}

static struct tutti_waits await_waits(struct rank *self, int count) {
    for (struct tutti_waits waits;; usleep(1000))
        if ((waits = read_waits(self)).count == count)
            return waits;
}

/* ---- Matching ---- */

enum { TAGS = 4, PER_TAG = 6, PER_PEER = TAGS * PER_TAG, RANKS = 3 };
static const int tags[TAGS] = {0, 1, 7, INT32_MAX};

struct message {
    int peer, tag, source;
    size_t size;
    uint8_t *data;
    tuttiRequest_t request;
};

static uint8_t byte_at(size_t index, int sender, int tag, int number) {
    return (uint8_t)(index * 31 + index / 251 + (size_t)(sender * 101 + tag * 17 + number * 5));
}

/* A round's messages with one tag are of one size, so that any receive of that tag can take them. */
static struct message draw_message(int left[RANKS][TAGS], int round, uint64_t *chance) {
    static const size_t sizes[] = {0, 4, 3000, LARGEST_BUFFERED, LARGEST_BUFFERED + 1, 300001};
    struct message message = {.source = -1};
    do {
        message.peer = (int)random_below(chance, RANKS);
        message.tag = (int)random_below(chance, TAGS);
    } while (!left[message.peer][message.tag]);
    left[message.peer][message.tag]--;
    message.size = sizes[(size_t)(round + message.tag) % TUTTI_LENGTH(sizes)];
    message.data = malloc(message.size + 1);
    return message;
}

/* Each rank orders its sends and its receives as it likes. In a round, two tags are received from any source. */
static void shuffle_round(struct rank *self, int round, uint64_t *chance) {
    enum { CALLS = 2 * (RANKS - 1) * PER_PEER };
    struct message messages[CALLS];
    bool sends[CALLS];
    const bool is_grouped = (round + self->rank) % 2;
    int left[2][RANKS][TAGS], calls_left[2] = {CALLS / 2, CALLS / 2}, received[RANKS][TAGS] = {0};
    for (int i = 0; i < 2 * RANKS * TAGS; i++)
        left[i % 2][i / 2 % RANKS][i / 2 / RANKS] = i / 2 % RANKS == self->rank ? 0 : PER_TAG;
    assert_ok(is_grouped ? ncclGroupStart() : ncclSuccess);
    for (int call = 0; call < CALLS; call++) {
        sends[call] = (int)random_below(chance, CALLS - call) < calls_left[true];
        calls_left[sends[call]]--;
        struct message *message = &messages[call];
        *message = draw_message(left[sends[call]], round, chance);
        const int number = PER_TAG - 1 - left[true][message->peer][message->tag], tag = tags[message->tag];
        for (size_t i = 0; sends[call] && i < message->size; i++)
            message->data[i] = byte_at(i, self->rank, message->tag, number);
        assert_ok(ncclGroupStart());
        assert_ok(sends[call] ? tuttiSendTagged(message->data, message->size, ncclUint8, message->peer, tag, self->comm)
                              : tuttiRecvTagged(message->data, message->size, ncclUint8,
                                                (round / 2 + message->tag) % 2 ? message->peer : ANY, tag,
                                                &message->source, self->comm));
        assert_ok(is_grouped ? ncclGroupEnd() : tuttiGroupEndQueued(&message->request, NULL, NULL));
    }
    assert_ok(is_grouped ? ncclGroupEnd() : ncclSuccess);
    for (int call = 0; call < CALLS; call++) {
        const struct message *message = &messages[call];
        assert_ok(is_grouped ? ncclSuccess : tuttiRequestWait(message->request));
        if (!sends[call]) {
            assert_in_range(message->source, 0, RANKS - 1);
            const int number = received[message->source][message->tag]++;
            size_t wrong = number >= PER_TAG;
            for (size_t i = 0; i < message->size; i++)
                wrong += message->data[i] != byte_at(i, message->source, message->tag, number);
            assert_int_equal(wrong, 0);
        }
        free(message->data);
    }
    assert_comm_works(self->comm);
}

static void shuffle(struct rank *self) {
    uint64_t chance = test_seed() + (uint64_t)self->rank;
    for (int round = 0; round < 6; round++)
        shuffle_round(self, round, &chance);
}

static void tags_match_in_any_order_and_each_keeps_its_own(void **state) {
    on_both_transports(RANKS, shuffle, NULL);
}

static void tags_work_over_a_plugin(void **state) {
    use_network(built_path("tests/librccl-net-strict.so"), "Strict");
    run_ranks(RANKS, shuffle);
}

/* Rank 1 sends 10, 11, 12 and 13, and rank 2 sends 20 only once those have been taken. */
static void mix_sources(struct rank *self) {
    static const int peers[] = {1, ANY, 1, 2, ANY};
    for (int tag = 0; tag < 2; tag++) {
        int values[5], sources[5];
        tuttiRequest_t requests[5] = {0};
        for (int i = 0; self->rank == 0 && i < 5; i++)
            requests[i] = QUEUE(
                i == 2 && !tag ? ncclRecv(&values[i], 1, ncclInt32, 1, self->comm, NULL)
                               : tuttiRecvTagged(&values[i], 1, ncclInt32, peers[i], tag, &sources[i], self->comm));
        meet(self);
        for (int value = 10; self->rank == 1 && value < 14; value++)
            send_int(self, value, 0, tag);
        assert_ok(self->rank ? ncclSuccess : tuttiRequestWait(requests[4]));
        meet(self);
        if (self->rank == 2)
            send_int(self, 20, 0, tag);
        if (self->rank)
            continue;
        for (int i = 0; i < 4; i++)
            assert_ok(tuttiRequestWait(requests[i]));
        assert_memory_equal(values, ((int[]){10, 11, 12, 20, 13}), sizeof values);
        assert_true(sources[0] == 1 && sources[1] == 1 && sources[3] == 2 && sources[4] == 1);
    }
}

static void a_message_goes_to_the_earliest_receive_that_can_take_it(void **state) {
    on_both_transports(3, mix_sources, NULL);
}

static void take_turns(struct rank *self) {
    enum { EACH = 4 };
    for (int i = 0; self->rank && i < EACH; i++)
        send_int(self, i, 0, 0);
    meet(self);
    for (int i = 0, value, source, last = -1; !self->rank && i < 2 * EACH; i++, last = source) {
        assert_ok(tuttiRecvTagged(&value, 1, ncclInt32, ANY, 0, &source, self->comm));
        assert_true(i < 2 || i > 4 || source != last); /* opening a connection takes a turn */
    }
}

static void no_sender_starves(void **state) {
    run_ranks(3, take_turns);
}

static void talk_to_self(struct rank *self) {
    int received[3] = {0}, source = -1;
    assert_ok(ncclGroupStart());
    for (int tag = 0; tag < 3; tag++)
        assert_ok(tuttiRecvTagged(&received[tag], 1, ncclInt32, 0, tag, &source, self->comm));
    for (int tag = 3; tag--;)
        assert_ok(tuttiSendTagged(&tags[tag + 1], 1, ncclInt32, 0, tag, self->comm));
    assert_ok(ncclGroupEnd());
    assert_memory_equal(received, &tags[1], sizeof received);
    assert_int_equal(source, 0);
    assert_error(tuttiRecvTagged(received, 1, ncclInt32, ANY, 0, NULL, self->comm), ncclInvalidArgument,
                 "there is no other rank");
    assert_error(tuttiSendTagged(received, 1, ncclInt32, 0, 5, self->comm), ncclInvalidUsage,
                 "sends to itself with tag 5");
}

static void a_rank_matches_its_own_messages_by_tag(void **state) {
    run_ranks(1, talk_to_self);
}

/* ---- Buffering ---- */

static void assert_room_for_two(struct rank *self) {
    static char buffer[LARGEST_BUFFERED];
    meet(self);
    for (int tag = 3; self->rank == 0 && tag < 5; tag++)
        assert_ok(tuttiSendTagged(buffer, sizeof buffer, ncclInt8, 1, tag, self->comm));
    for (int tag = 4; self->rank == 1 && tag > 2; tag--)
        assert_ok(tuttiRecvTagged(buffer, sizeof buffer, ncclInt8, 0, tag, NULL, self->comm));
}

/* Rank 1 reads all that rank 0 writes, since it waits for the last message. It must not buffer them all. */
static void flood(struct rank *self) {
    enum { COUNT = 100, INTS = LARGEST_BUFFERED / sizeof(int) };
    int(*buffers)[INTS] = calloc(COUNT, sizeof *buffers), buffered = 0;
    tuttiRequest_t requests[COUNT] = {0};
    if (self->rank == 0) {
        for (int i = 0; i < COUNT; i++) {
            buffers[i][INTS - 1] = i;
            requests[i] = QUEUE(tuttiSendTagged(buffers[i], INTS, ncclInt32, 1, 1, self->comm));
        }
        send_int(self, 5, 1, 2);
        for (int i = 0; i < COUNT; i++)
            buffered += tuttiRequestTest(requests[i]) == ncclSuccess;
        assert_in_range(buffered, BUFFER_BYTES / LARGEST_BUFFERED - 1, BUFFER_BYTES / LARGEST_BUFFERED);
    } else {
        expect_int(self, 5, 0, 2, 0);
    }
    meet(self);
    for (int i = 0; i < COUNT; i++) {
        assert_ok(self->rank ? tuttiRecvTagged(buffers[i], INTS, ncclInt32, 0, 1, NULL, self->comm)
                             : tuttiRequestWait(requests[i]));
        assert_int_equal(buffers[i][INTS - 1], i);
        if (i == 1 || i == COUNT - 1)
            assert_room_for_two(self);
    }
    free(buffers);
}

static void a_full_buffer_holds_up_no_other_tag(void **state) {
    on_both_transports(2, flood, NULL);
}

/* No buffer ever holds more than a few messages, but the ranks use up credit faster than it returns. */
static void send_before_receiving(struct rank *self) {
    static int buffer[LARGEST_BUFFERED / sizeof(int)];
    const int next = (self->rank + 1) % self->nranks, previous = (self->rank + self->nranks - 1) % self->nranks;
    for (int i = 0; i < 1000; i++) {
        *buffer = i;
        assert_ok(tuttiSendTagged(buffer, sizeof buffer, ncclInt8, next, 1, self->comm));
        assert_ok(tuttiRecvTagged(buffer, sizeof buffer, ncclInt8, previous, 1, NULL, self->comm));
        assert_int_equal(*buffer, i);
    }
}

static void a_small_send_never_waits_for_its_receive_while_there_is_room(void **state) {
    setenv("TUTTI_TIMEOUT", "5", 1);
    for (int nranks = 2; nranks < 4; nranks++)
        on_both_transports(nranks, send_before_receiving, NULL);
}

static void overtake_a_large_message(struct rank *self) {
    char *large = calloc(1, LARGE);
    for (int tag = 0; tag < 2; tag++) {
        large[LARGE - 1] = (char)(self->rank ? 0 : 3 + tag);
        tuttiRequest_t request = self->rank ? NULL : QUEUE(tuttiSendTagged(large, LARGE, ncclInt8, 1, tag, self->comm));
        if (self->rank == 0)
            send_int(self, 8, 1, 9);
        else
            expect_int(self, 8, ANY, 9, 0);
        if (request && tag)
            assert_int_equal(tuttiRequestTest(request), ncclInProgress);
        meet(self);
        assert_ok(request ? tuttiRequestWait(request)
                          : tuttiRecvTagged(large, LARGE, ncclInt8, 0, tag, NULL, self->comm));
        assert_int_equal(large[LARGE - 1], 3 + tag);
    }
    free(large);
}

static void a_large_message_waits_at_its_sender(void **state) {
    on_both_transports(2, overtake_a_large_message, NULL);
}

/* ---- Peers that leave, and calls that stall ---- */

static void send_and_leave(struct rank *self) {
    const int tag = *(const int *)self->argument;
    if (self->rank == 3) {
        assert_ok(tag ? tuttiSendTagged(&self->rank, 1, ncclInt32, 0, tag, self->comm)
                      : ncclSend(&self->rank, 1, ncclInt32, 0, self->comm, NULL));
        leave(self);
    }
    meet(self);
    if (self->rank == 0)
        expect_int(self, 3, ANY, tag, 3);
    meet(self);
    if (self->rank == 1)
        send_int(self, 1, 0, tag);
    if (self->rank)
        return;
    expect_int(self, 1, ANY, tag, 1);
    assert_error(
        tuttiRecvTagged(&(int){0}, 1, ncclInt32, ANY, tag, NULL, self->comm), ncclRemoteError,
        format_text("all other ranks have left, without their part in SendRecv from any rank with tag %d", tag));
}

static void any_source_hears_ranks_that_have_left_and_fails_when_all_have(void **state) {
    for (int tag = 0; tag < 2; tag++)
        on_both_transports(4, send_and_leave, &tag);
}

/* Rank 3 is no neighbour of rank 0, and rank 5 has left before its messages are read and their credit returns. */
static void hear_strangers(struct rank *self) {
    static int buffer[1024];
    const int count = *(const int *)self->argument;
    for (int i = 0; self->rank == 5 && i < count; i++) {
        *buffer = i;
        assert_ok(tuttiSendTagged(buffer, 1024, ncclInt32, 0, 1 + i, self->comm));
    }
    if (self->rank == 3 || self->rank == 5)
        leave(self);
    if (self->rank == 6) {
        assert_ok(ncclCommAbort(self->comm));
        self->comm = NULL;
    }
    if (self->rank == 0 && count > 8) {
        tuttiRequest_t request = QUEUE(tuttiRecvTagged(buffer, 1, ncclInt32, ANY, 999, NULL, self->comm));
        meet(self);
        assert_ok(tuttiRequestWait(request));
    } else {
        meet(self);
    }
    if (self->rank == 1 && count > 8)
        send_int(self, 0, 0, 999);
    for (int i = count; self->rank == 0 && i--;) {
        assert_ok(tuttiRecvTagged(buffer, 1024, ncclInt32, ANY, 1 + i, NULL, self->comm));
        assert_int_equal(*buffer, i);
    }
    if (self->rank == 0)
        assert_error(tuttiRecvTagged(buffer, 1, ncclInt32, ANY, count > 8, NULL, self->comm), ncclRemoteError,
                     "all other ranks have left");
}

static void buffered_messages_outlive_their_sender(void **state) {
    on_both_transports(8, hear_strangers, &(int){4});
    on_both_transports(8, hear_strangers, &(int){60});
}

/* Rank 1 has one message in its buffer, and one still on the connection. */
static void suspend_with_messages(struct rank *self) {
    static int buffer[LARGEST_BUFFERED / sizeof(int)];
    const size_t count = TUTTI_LENGTH(buffer);
    for (int tag = 1; tag <= 3; tag++) {
        buffer[count - 1] = tag;
        if (self->rank == 0)
            assert_ok(tuttiSendTagged(buffer, count, ncclInt32, 1, tag, self->comm));
        else if (tag == 2)
            assert_ok(tuttiRecvTagged(buffer, count, ncclInt32, 0, tag, NULL, self->comm));
    }
    assert_ok(ncclCommSuspend(self->comm, NCCL_SUSPEND_MEM));
    assert_error(tuttiRecvTagged(buffer, count, ncclInt32, ANY, 1, NULL, self->comm), ncclInvalidUsage, "suspended");
    assert_ok(ncclCommResume(self->comm));
    for (int tag = 1; self->rank == 1 && tag <= 3; tag += 2) {
        assert_ok(tuttiRecvTagged(buffer, count, ncclInt32, ANY, tag, NULL, self->comm));
        assert_int_equal(buffer[count - 1], tag);
    }
    meet(self);
}

static void buffered_messages_survive_a_suspension(void **state) {
    on_both_transports(2, suspend_with_messages, NULL);
}

/* Rank 0 has every kind of pending call. Afterwards, rank 1's calls must not reach their buffers. */
static void end_pending_calls(struct rank *self) {
    enum { CALLS = 5 };
    static const int peers[CALLS] = {1, ANY, ANY, 1, 1}, pending_tags[CALLS] = {1, 2, 0, 0, 3};
    const bool revokes = *(const bool *)self->argument;
    char *buffer = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int *source = (int *)buffer;
    tuttiRequest_t requests[CALLS];
    for (int i = 0; self->rank == 0 && i < CALLS; i++)
        requests[i] = QUEUE(
            i == CALLS - 1 ? tuttiSendTagged(buffer, LARGE, ncclInt8, 1, pending_tags[i], self->comm)
                           : tuttiRecvTagged(buffer, LARGE, ncclInt8, peers[i], pending_tags[i], source, self->comm));
    if (self->rank == 0) {
        await_waits(self, CALLS - 1); /* the held receive behind any source lists none */
        assert_ok(revokes ? ncclCommRevoke(self->comm, 0) : ncclCommAbort(self->comm));
        self->comm = revokes ? self->comm : NULL;
        for (int i = 0; i < CALLS; i++)
            assert_int_not_equal(tuttiRequestWait(requests[i]), ncclSuccess);
        munmap(buffer, LARGE);
    }
    meet(self);
    if (self->rank == 1)
        assert_int_not_equal(tuttiRecvTagged(buffer, LARGE, ncclInt8, 0, 3, NULL, self->comm), ncclSuccess);
    meet(self);
}

static void an_abort_or_a_revoke_ends_every_pending_call(void **state) {
    on_both_transports(2, end_pending_calls, &(bool){false});
    on_both_transports(2, end_pending_calls, &(bool){true});
}

struct stall {
    bool sends;
    int peer, tag;
    const char *text;
};

static ncclResult_t stall(struct rank *self) {
    static char buffer[LARGE];
    const struct stall *call = self->argument;
    return call->sends ? tuttiSendTagged(buffer, LARGE, ncclInt8, call->peer, call->tag, self->comm)
                       : tuttiRecvTagged(buffer, LARGE, ncclInt8, call->peer, call->tag, NULL, self->comm);
}

static void wait_for_a_rank_that_goes(struct rank *self) {
    const struct stall *call = self->argument;
    tuttiRequest_t request = self->rank ? NULL : QUEUE(stall(self));
    if (self->rank == 0)
        await_waits(self, call->peer == ANY ? 2 : 1);
    meet(self);
    if (self->rank == 1 && strstr(call->text, "died"))
        die(self);
    if (self->rank == 0)
        assert_error(tuttiRequestWait(request), ncclRemoteError, call->text);
    if (self->rank == 2)
        assert_int_equal(await_change(self->comm, ncclSuccess), ncclRemoteError);
}

static void a_blocked_call_notices_that_its_peer_is_gone(void **state) {
    static const struct stall calls[] = {
        {true, 1, 5, "exited, without its part in SendRecv with tag 5 (1048576 bytes)"},
        {false, 1, 5, "died, or ended without destroying its communicator, without its part in SendRecv with tag 5"},
        {false, ANY, 0, "died, or ended without destroying its communicator, without its part in SendRecv from any"}};
    on_both_transports(3, wait_for_a_rank_that_goes, &calls[0]);
    run_ranks(3, wait_for_a_rank_that_goes, .argument = &calls[1]);
    run_ranks(3, wait_for_a_rank_that_goes, .argument = &calls[2]);
}

static void list_waits(struct rank *self) {
    for (int tag = 0; tag < 2; tag++) {
        int value;
        char *json;
        tuttiRequest_t request =
            self->rank ? NULL : QUEUE(tuttiRecvTagged(&value, 1, ncclInt32, ANY, tag, NULL, self->comm));
        if (request) {
            const struct tutti_waits waits = await_waits(self, 2);
            assert_true(tutti_signature_is_any_source(&waits.entries->signature));
            assert_int_equal(waits.entries[0].peer * waits.entries[1].peer, 2);
            assert_ok(tuttiCommDump(self->comm, &json));
            assert_contains(json, format_text("\"tag\": %d, \"any_source\": true, \"from\": 2", tag));
            free(json);
        }
        meet(self);
        if (self->rank == 2)
            send_int(self, 0, 0, tag);
        assert_ok(request ? tuttiRequestWait(request) : ncclSuccess);
        assert_int_equal(read_waits(self).count, 0);
    }
    meet(self);
}

static void any_source_lists_its_peers_only_while_it_waits(void **state) {
    run_ranks(3, list_waits);
}

static void time_out(struct rank *self) {
    if (self->rank == 0)
        assert_error(stall(self), ncclTimeout, "SendRecv with tag 5 (1048576 bytes) made no progress for 1 s");
    meet(self);
}

static void a_blocked_call_times_out(void **state) {
    setenv("TUTTI_TIMEOUT", "1", 1);
    run_ranks(2, time_out, .argument = &(struct stall){true, 1, .tag = 5});
}

/* ---- Errors ---- */

static void disagree(struct rank *self) {
    static float buffer[LARGEST_BUFFERED];
    const struct stall *call = self->argument;
    const size_t count = call->sends ? LARGEST_BUFFERED : 3;
    if (self->rank == 1) {
        const ncclResult_t result = tuttiSendTagged(buffer, count, ncclFloat32, 0, call->tag, self->comm);
        assert_int_equal(result ? result : await_change(self->comm, ncclSuccess), ncclInvalidUsage);
    } else {
        assert_int_equal(tuttiRecvTagged(buffer, 2, ncclInt32, call->peer, call->tag, NULL, self->comm),
                         ncclInvalidUsage);
    }
    assert_contains(ncclGetLastError(NULL), format_text("%s (count 2, int32)", call->text));
    assert_contains(ncclGetLastError(NULL), format_text("%s (count %zu, float)", call->tag ? "tag 4" : "#1", count));
    meet(self);
}

static void a_size_mismatch_names_both_calls(void **state) {
    static const struct stall calls[] = {{false, 1, 4, "SendRecv with tag 4"},
                                         {true, ANY, 4, "SendRecv from any rank with tag 4"},
                                         {false, ANY, 0, "SendRecv #1"}};
    for (size_t i = 0; i < TUTTI_LENGTH(calls); i++)
        on_both_transports(2, disagree, &calls[i]);
}

/* Rank 0's receive with tag 1 and its plain message #2 have the same `sequence`, and differ in size. */
static void compare_call_logs(struct rank *self) {
    int values[2] = {0};
    for (int i = 0; i < 3; i++)
        assert_ok(self->rank ? tuttiSendTagged(values, 1 + !i, ncclInt32, 0, !i, self->comm)
                             : tuttiRecvTagged(values, 1 + !i, ncclInt32, ANY, !i, NULL, self->comm));
    meet(self);
    if (self->rank)
        return;
    await_departure(self->comm, 1); /* its last calls come before its goodbye */
    assert_ok(tutti_health_result(&self->comm->health));
}

static void the_watchdog_takes_no_tag_for_a_number(void **state) {
    run_ranks(2, compare_call_logs);
}

static void give_bad_arguments(struct rank *self) {
    int value = 0, source = 9;
    assert_error(tuttiSendTagged(&value, 1, ncclInt32, 0, -2, self->comm), ncclInvalidArgument, "tag -2 is negative");
    assert_error(tuttiSendTagged(&value, 1, ncclInt32, ANY, 1, self->comm), ncclInvalidArgument, "peer -1 is not");
    assert_error(tuttiRecvTagged(&value, 1, ncclInt32, 2, 1, &source, self->comm), ncclInvalidArgument,
                 "peer 2 is not");
    assert_error(tuttiRecvTagged(NULL, 1, ncclInt32, ANY, 1, &source, self->comm), ncclInvalidArgument,
                 "buffer is null");
    assert_error(tuttiRecvTagged(&value, 1, ncclInt32, 0, 1, &source, NULL), ncclInvalidArgument, "tuttiRecvTagged");
    assert_int_equal(source, 9);
    assert_comm_works(self->comm);
}

static void bad_arguments_are_refused(void **state) {
    run_ranks(2, give_bad_arguments);
}

/* Such a communicator numbers an empty plain message, but does not send it. */
static void use_tags_beside_a_gpu(struct rank *self) {
    int values[2] = {self->rank, self->rank}, source = -1;
    assert_error(tuttiSendTagged(gpu_ints(1, 0), 1, ncclInt32, !self->rank, 1, self->comm), ncclInvalidArgument,
                 "tags are only for ordinary host memory");
    assert_error(tuttiRecvTagged(NULL, 0, ncclInt32, ANY, 0, NULL, self->comm), ncclInvalidArgument, "Use another tag");
    assert_ok(ncclGroupStart());
    for (int i = 0; i < 3; i++)
        assert_ok(self->rank ? tuttiSendTagged(&values[i / 2], i != 1, ncclInt32, 0, 0, self->comm)
                             : tuttiRecvTagged(&values[i / 2], i != 1, ncclInt32, i ? 1 : ANY, 0, NULL, self->comm));
    assert_ok(self->rank ? tuttiSendTagged(NULL, 0, ncclInt32, 0, 1, self->comm)
                         : tuttiRecvTagged(NULL, 0, ncclInt32, ANY, 1, &source, self->comm));
    assert_ok(ncclGroupEnd());
    assert_true(values[0] == 1 && values[1] == 1 && (self->rank || source == 1));
}

static void only_host_buffers_have_tags(void **state) {
    use_simulator("hip6");
    run_on_gpus(2, use_tags_beside_a_gpu);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(tags_match_in_any_order_and_each_keeps_its_own),
        TEST(tags_work_over_a_plugin),
        TEST(a_message_goes_to_the_earliest_receive_that_can_take_it),
        TEST(no_sender_starves),
        TEST(a_rank_matches_its_own_messages_by_tag),
        TEST(a_full_buffer_holds_up_no_other_tag),
        TEST(a_small_send_never_waits_for_its_receive_while_there_is_room),
        TEST(a_large_message_waits_at_its_sender),
        TEST(any_source_hears_ranks_that_have_left_and_fails_when_all_have),
        TEST(buffered_messages_outlive_their_sender),
        TEST(buffered_messages_survive_a_suspension),
        TEST(an_abort_or_a_revoke_ends_every_pending_call),
        TEST(a_blocked_call_notices_that_its_peer_is_gone),
        TEST(any_source_lists_its_peers_only_while_it_waits),
        TEST(a_blocked_call_times_out),
        TEST(a_size_mismatch_names_both_calls),
        TEST(the_watchdog_takes_no_tag_for_a_number),
        TEST(bad_arguments_are_refused),
        TEST(only_host_buffers_have_tags),
    };
    return RUN_TESTS(tests, argc, argv);
}
