/* Messages on the built-in sockets that bypass requests. Here the kernel can be made to move few bytes at a time. */
#include "plugins/net-socket/socket.h"
#include "tests/support/job.h"
#include "tests/support/random.h"
#include "tests/support/socket_link.h"
#include "tests/support/trial.h"

#include <errno.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { HEAD = 64, LONGEST = 40000, MOST_PARTS = 4 };

static _Thread_local uint64_t stutter; /* the random state of a thread whose calls are cut short; or 0 */
static _Thread_local int cuts;

static bool is_tcp(int fd) {
    int protocol = 0;
    return !getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) &&
           protocol == IPPROTO_TCP;
}

/* Returns how many bytes the call may move. With 0, it is to fail as if the socket were not ready. */
static size_t cut(int fd, size_t size) {
    if (!stutter || !size || random_below(&stutter, 2) || !is_tcp(fd))
        return size;
    cuts++;
    errno = EAGAIN;
    return random_below(&stutter, random_below(&stutter, 2) ? size : tutti_min(size, HEAD));
}

ssize_t real_recv(int fd, void *data, size_t size, int flags) __asm__("__real_recv");
ssize_t real_send(int fd, const void *data, size_t size, int flags) __asm__("__real_send");
ssize_t real_sendmsg(int fd, const struct msghdr *message, int flags) __asm__("__real_sendmsg");
ssize_t cut_recv(int fd, void *data, size_t size, int flags) __asm__("__wrap_recv");
ssize_t cut_send(int fd, const void *data, size_t size, int flags) __asm__("__wrap_send");
ssize_t cut_sendmsg(int fd, const struct msghdr *message, int flags) __asm__("__wrap_sendmsg");

ssize_t cut_recv(int fd, void *data, size_t size, int flags) {
    const size_t allowed = cut(fd, size);
    return allowed || !size ? real_recv(fd, data, allowed, flags) : -1;
}

ssize_t cut_send(int fd, const void *data, size_t size, int flags) {
    const size_t allowed = cut(fd, size);
    return allowed || !size ? real_send(fd, data, allowed, flags) : -1;
}

ssize_t cut_sendmsg(int fd, const struct msghdr *message, int flags) {
    if (message->msg_iovlen > MOST_PARTS || message->msg_controllen)
        return real_sendmsg(fd, message, flags);
    struct iovec parts[MOST_PARTS];
    size_t size = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++)
        size += message->msg_iov[i].iov_len;
    size_t left = cut(fd, size);
    if (size && !left)
        return -1;
    for (size_t i = 0; i < message->msg_iovlen; left -= parts[i++].iov_len)
        parts[i] = (struct iovec){message->msg_iov[i].iov_base, tutti_min(message->msg_iov[i].iov_len, left)};
    return real_sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = message->msg_iovlen}, flags);
}

static struct socket_link open_built_in(void) {
    socket_plugin = &tutti_net_socket;
    return socket_link_open();
}

static void fill(char *data, size_t size, int number) {
    for (size_t i = 0; i < size; i++)
        data[i] = (char)((i + (size_t)number) % 251 + 1);
}

static void assert_filled(const char *data, size_t size, int number) {
    static char wanted[LONGEST];
    fill(wanted, size, number);
    assert_true(memcmp(data, wanted, size) == 0);
}

/* The body is overwritten as soon as the call has returned. */
static void send_in_parts(struct socket_link *link, size_t size, int number) {
    static char message[LONGEST], body[LONGEST];
    fill(message, size, number);
    memcpy(body + number % HEAD, message + HEAD, size - HEAD);
    memset(message + HEAD, 0, size - HEAD);
    void *request = tutti_socket_send_parts(link->sender, message, HEAD, body + number % HEAD, size - HEAD);
    memset(body, 0, sizeof body);
    assert_true(!request || wait_for_request(request, NULL) == ncclSuccess);
}

static enum tutti_socket_sight await_sight(struct socket_link *link, size_t size, const char **data) {
    enum tutti_socket_sight sight = TUTTI_SOCKET_SEES_NOTHING;
    while (sight == TUTTI_SOCKET_SEES_NOTHING)
        sight = tutti_socket_peek(link->receiver, size, data);
    return sight;
}

/* Messages come in bursts. The receiver looks for each in place, takes it with its receive, or starts with a look and
 * gives up. */
static void messages_are_whole_however_their_bytes_are_cut(void **state) {
    enum { BURSTS = 1500, BURST = 3 };
    static char received[LONGEST];
    struct socket_link link = open_built_in();
    uint64_t random = test_seed();
    void *receive = socket_link_receive(&link, received, LONGEST);
    int seen_in_place[2] = {0};
    stutter = random | 1;
    for (int burst = 0; burst < BURSTS; burst++) {
        size_t sizes[BURST];
        const int count = 1 + (int)random_below(&random, BURST);
        for (int i = 0; i < count; i++) {
            sizes[i] = HEAD + random_below(&random, random_below(&random, 2) ? 200 : LONGEST / BURST);
            send_in_parts(&link, sizes[i], burst + i);
        }
        for (int i = 0; i < count; i++) {
            const char *data = NULL;
            int size = -1;
            const uint64_t way = random_below(&random, 4);
            if (way && (way == 1 ? tutti_socket_peek(link.receiver, sizes[i], &data)
                                 : await_sight(&link, sizes[i], &data)) == TUTTI_SOCKET_SEES_IT) {
                assert_int_equal((uintptr_t)data % 8, 0);
                assert_filled(data, sizes[i], burst + i);
                tutti_socket_skip(link.receiver, data + sizes[i]);
                seen_in_place[sizes[i] > 4096]++;
                continue;
            }
            assert_int_equal(wait_for_request(receive, &size), ncclSuccess);
            assert_int_equal(size, sizes[i]);
            assert_filled(received, sizes[i], burst + i);
            receive = socket_link_receive(&link, received, LONGEST);
        }
    }
    stutter = 0;
    assert_true(cuts > BURSTS && seen_in_place[0] > BURSTS / 10 && seen_in_place[1] > BURSTS / 10);
    socket_link_close(&link);
}

static void another_size_and_a_closed_peer_are_left_to_the_receive(void **state) {
    static char received[LONGEST];
    struct socket_link link = open_built_in();
    const char *data;
    int size;
    for (size_t sent = 100; sent < LONGEST; sent *= 100) {
        void *receive = socket_link_receive(&link, received, LONGEST);
        send_in_parts(&link, sent, 0);
        assert_int_equal(await_sight(&link, sent + 1, &data), TUTTI_SOCKET_SEES_OTHER);
        assert_int_equal(wait_for_request(receive, &size), ncclSuccess);
        assert_int_equal(size, sent);
        assert_filled(received, sent, 0);
    }
    void *receive = socket_link_receive(&link, received, LONGEST);
    socket_plugin->closeSend(link.sender);
    link.sender = NULL;
    assert_int_equal(await_sight(&link, 100, &data), TUTTI_SOCKET_SEES_OTHER);
    assert_int_equal(wait_for_request(receive, NULL), ncclRemoteError);
    socket_link_close(&link);
}

/* A rank that only sends may run ahead, so several calls' messages come together. */
static void repeat_while_stuttering(struct rank *self) {
    uint64_t state = test_seed();
    stutter = (state + (uint64_t)self->rank * 2) | 1;
    for (int i = 0; i < (SANITIZED ? 15 : 60); i++) {
        struct trial_form form = draw_trial(&state, self->nranks, i % 2 ? 1024 : 140 << 10);
        form.exact = true;
        for (int turn = 0; turn < 5; turn++, form.seed++)
            run_trial(&form, self->comm);
    }
    stutter = 0;
    assert_true(cuts > 0);
}

static void repeated_calls_are_right_however_their_bytes_are_cut(void **state) {
    run_ranks(5, repeat_while_stuttering, .before = enter_node_of_two);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    run_ranks(2, repeat_while_stuttering);
    run_ranks(3, repeat_while_stuttering);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(messages_are_whole_however_their_bytes_are_cut),
        TEST(another_size_and_a_closed_peer_are_left_to_the_receive),
        TEST(repeated_calls_are_right_however_their_bytes_are_cut),
    };
    return RUN_TESTS(tests, argc, argv);
}
