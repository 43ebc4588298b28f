/* Passing descriptors through ncclIpcSocket*. */
#include "core/util/log.h"
#include "core/util/system.h"
#include "core/util/unix_socket.h"
#include "plugins/common/descriptor.h"
#include "tests/support/forked.h"
#include "tests/support/harness.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <tutti/ipc_socket.h>
#include <unistd.h>

enum { PARENT, CHILD };
enum { OTHER_USER = 65534, UNTOUCHED = -7 };
#define A_WHILE (30 * TUTTI_MILLISECOND)

/* Random, so that the names belong to this run alone. */
static uint64_t hash;
static volatile uint32_t abort_flag;

static struct ncclIpcSocket open_rank(int rank) {
    struct ncclIpcSocket handle;
    abort_flag = 0;
    assert_int_equal(ncclIpcSocketInit(&handle, rank, hash, &abort_flag), ncclSuccess);
    return handle;
}

static void close_handle(struct ncclIpcSocket *handle) {
    assert_int_equal(ncclIpcSocketClose(handle), ncclSuccess);
    assert_int_equal(handle->fd, -1);
}

static void connect_handles(struct ncclIpcSocket ends[2]) {
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, fds), 0);
    abort_flag = 0;
    for (int i = 0; i < 2; i++)
        ends[i] = (struct ncclIpcSocket){.fd = fds[i], .abortFlag = &abort_flag};
}

/* Sends a new file that holds the text. */
static ncclResult_t send_text(struct ncclIpcSocket *handle, int rank, const char *text) {
    int fd = memfd_create("text", 0);
    assert_int_equal(write(fd, text, strlen(text)), strlen(text));
    ncclResult_t result = ncclIpcSocketSendFd(handle, fd, rank, hash);
    assert_int_equal(close(fd), 0);
    return result;
}

static void receive_text(struct ncclIpcSocket *handle, const char *wanted) {
    int fd = -1;
    char text[64] = "";
    assert_int_equal(ncclIpcSocketRecvFd(handle, &fd), ncclSuccess);
    assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
    assert_int_equal(pread(fd, text, sizeof text - 1, 0), strlen(wanted));
    assert_string_equal(text, wanted);
    close(fd);
}

static void fail_to_receive(struct ncclIpcSocket *handle, ncclResult_t result, const char *cause) {
    int fd = UNTOUCHED;
    assert_int_equal(ncclIpcSocketRecvFd(handle, &fd), result);
    assert_int_equal(fd, UNTOUCHED);
    assert_contains(tutti_last_error(), cause);
}

static void null_handles_give_rccls_codes(void **state) {
    int fd = UNTOUCHED;
    assert_int_equal(ncclIpcSocketInit(NULL, 0, hash, NULL), ncclInternalError);
    assert_int_equal(ncclIpcSocketClose(NULL), ncclInternalError);
    assert_int_equal(ncclIpcSocketSendFd(NULL, STDIN_FILENO, 0, hash), ncclInternalError);
    fail_to_receive(NULL, ncclInternalError, "ncclIpcSocketRecvFd: the handle is null");
    assert_int_equal(ncclIpcSocketGetFd(NULL, &fd), ncclInvalidArgument);
    assert_int_equal(fd, UNTOUCHED);
}

static void a_closed_handle_closes_again_and_carries_nothing(void **state) {
    struct ncclIpcSocket handle = {.fd = -1};
    close_handle(&handle);
    assert_int_equal(send_text(&handle, CHILD, "lost"), ncclSystemError);
    fail_to_receive(&handle, ncclSystemError, "Bad file descriptor");
}

static void close_descriptor_zero(void *unused) {
    assert_int_equal(dup2(STDERR_FILENO, STDIN_FILENO), STDIN_FILENO);
    struct ncclIpcSocket handle = {0};
    close_handle(&handle);
    assert_int_equal(close(STDIN_FILENO), 0);
}

static void closing_a_zeroed_handle_spares_stdin(void **state) {
    run_child(close_descriptor_zero, NULL);
}

static void init_fills_the_handle_and_holds_its_name_until_close(void **state) {
    int descriptors = count_descriptors(), fd = -1;
    struct ncclIpcSocket handle = open_rank(5), second;
    assert_int_equal(ncclIpcSocketGetFd(&handle, &fd), ncclSuccess);
    assert_int_equal(ncclIpcSocketGetFd(&handle, NULL), ncclSuccess);
    assert_int_equal(ncclIpcSocketRecvFd(&handle, NULL), ncclInvalidArgument);
    assert_int_equal(fd, handle.fd);
    assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
    assert_true(handle.abortFlag == &abort_flag);
    assert_contains(handle.socketName, "tutti-5-");

    assert_int_equal(ncclIpcSocketInit(&second, 5, hash, NULL), ncclSystemError);
    assert_contains(tutti_last_error(), format_text("@%s: Address already in use", handle.socketName));
    close_handle(&second);
    close_handle(&handle);
    handle = open_rank(5);
    close_handle(&handle);
    assert_int_equal(count_descriptors(), descriptors);
}

static void ask_and_hear(void *handle) {
    assert_int_equal(send_text(handle, PARENT, "from the child"), ncclSuccess);
    receive_text(handle, "from the parent");
}

static void hear_and_answer(struct ncclIpcSocket *handle, pid_t child) {
    receive_text(handle, "from the child");
    assert_int_equal(send_text(handle, CHILD, "from the parent"), ncclSuccess);
    finish_child(child);
    close_handle(handle);
}

static void open_ask_and_hear(void *unused) {
    struct ncclIpcSocket handle = open_rank(CHILD);
    ask_and_hear(&handle);
}

static void descriptors_cross_both_ways_between_processes(void **state) {
    int descriptors = count_descriptors();
    struct ncclIpcSocket handle = open_rank(PARENT);
    hear_and_answer(&handle, start_child(open_ask_and_hear, NULL));
    assert_int_equal(count_descriptors(), descriptors);
}

static void a_handle_opened_before_the_fork_works_in_the_child(void **state) {
    struct ncclIpcSocket parent = open_rank(PARENT), child = open_rank(CHILD);
    hear_and_answer(&parent, start_child(ask_and_hear, &child));
    close_handle(&child);
}

static void descriptors_cross_both_ways_on_a_connected_socket(void **state) {
    struct ncclIpcSocket ends[2];
    connect_handles(ends);
    pid_t child = start_child(ask_and_hear, &ends[CHILD]);
    close_handle(&ends[CHILD]);
    hear_and_answer(&ends[PARENT], child);
}

static void descriptors_wait_in_order_and_outlive_their_sender(void **state) {
    struct ncclIpcSocket receiver = open_rank(PARENT), sender = open_rank(CHILD);
    for (int i = 0; i < 50; i++)
        assert_int_equal(send_text(&sender, PARENT, format_text("%d", i)), ncclSuccess);
    close_handle(&sender);
    for (int i = 0; i < 50; i++)
        receive_text(&receiver, format_text("%d", i));
    close_handle(&receiver);
}

static void a_failed_send_does_not_disturb_the_next(void **state) {
    struct ncclIpcSocket handle = open_rank(PARENT), gone = open_rank(CHILD);
    close_handle(&gone);
    assert_int_equal(send_text(&handle, CHILD, "lost"), ncclSystemError);
    assert_contains(tutti_last_error(), format_text("to @%s: Connection refused", gone.socketName));
    assert_int_equal(ncclIpcSocketSendFd(&handle, -1, PARENT, hash), ncclSystemError);
    assert_int_equal(send_text(&handle, PARENT, "good"), ncclSuccess);
    receive_text(&handle, "good");
    close_handle(&handle);
}

static void a_closed_peer_is_an_error_and_no_signal(void **state) {
    struct ncclIpcSocket ends[2];
    connect_handles(ends);
    signal(SIGPIPE, SIG_DFL);
    assert_int_equal(write(ends[1].fd, "x", 1), 1);
    close_handle(&ends[1]);
    fail_to_receive(&ends[0], ncclSystemError, "Bad message");
    fail_to_receive(&ends[0], ncclSystemError, "Connection reset");
    assert_int_equal(send_text(&ends[0], 0, "lost"), ncclSystemError);
    close_handle(&ends[0]);
}

static void *abort_later(void *unused) {
    tutti_sleep(A_WHILE);
    __atomic_store_n(&abort_flag, 1, __ATOMIC_RELEASE);
    return NULL;
}

static void wait_until_aborted(struct ncclIpcSocket *handle, bool sending) {
    pthread_t thread;
    abort_flag = 0;
    int64_t start = tutti_real_time();
    assert_int_equal(pthread_create(&thread, NULL, abort_later, NULL), 0);
    int fd;
    ncclResult_t result;
    do {
        result = sending ? send_text(handle, 0, "one more") : ncclIpcSocketRecvFd(handle, &fd);
    } while (sending && !result);
    int64_t waited = tutti_real_time() - start;
    pthread_join(thread, NULL);
    assert_int_equal(result, ncclInternalError);
    assert_in_range(waited, A_WHILE, 5 * TUTTI_SECOND);
}

static void the_abort_flag_ends_every_wait(void **state) {
    struct ncclIpcSocket listener = open_rank(PARENT), ends[2];
    connect_handles(ends);
    wait_until_aborted(&listener, false);
    wait_until_aborted(&ends[0], false);
    wait_until_aborted(&ends[0], true);
    close_handle(&listener);
    close_handle(&ends[0]);
    close_handle(&ends[1]);
}

static void ignore_signal(int number) {
}

static void listen_under_signals(void *handle) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    receive_text(handle, "late");
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
}

static void signals_do_not_end_a_wait(void **state) {
    struct ncclIpcSocket handle = open_rank(CHILD);
    pid_t child = start_child(listen_under_signals, &handle);
    tutti_sleep(A_WHILE);
    assert_int_equal(send_text(&handle, CHILD, "late"), ncclSuccess);
    finish_child(child);
    close_handle(&handle);
}

static void receive_with_no_room(void *handle) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}), 0);
    fail_to_receive(handle, ncclSystemError, "ulimit -n");
    setrlimit(RLIMIT_NOFILE, &limit);
}

static void running_out_of_descriptors_names_the_limit(void **state) {
    struct ncclIpcSocket ends[2];
    connect_handles(ends);
    assert_int_equal(send_text(&ends[0], 0, "no room"), ncclSuccess);
    run_child(receive_with_no_room, &ends[1]);
    close_handle(&ends[0]);
    close_handle(&ends[1]);
}

static void a_note_of_another_size_is_refused_and_leaks_nothing(void **state) {
    struct ncclIpcSocket handle = open_rank(PARENT);
    int descriptors = count_descriptors();
    for (size_t size = 0; size <= 4; size++) {
        int connection = -1, fd = -1;
        pid_t sender = 0;
        char note[4] = "";
        assert_int_equal(tutti_ipc_try_accept(handle.fd, &connection, &sender), EAGAIN);
        assert_int_equal(tutti_ipc_try_send(PARENT, hash, "abc", size, STDERR_FILENO), 0);
        assert_int_equal(tutti_ipc_try_accept(handle.fd, &connection, &sender), 0);
        assert_int_equal(sender, getpid());
        assert_int_equal(tutti_ipc_try_receive(connection, note, sizeof note, &fd), size == sizeof note ? 0 : EBADMSG);
        if (size == sizeof note) {
            assert_string_equal(note, "abc");
            close(fd);
        }
        tutti_fd_close(connection);
    }
    assert_int_equal(count_descriptors(), descriptors);
    close_handle(&handle);
}

/* A socket's peer is whoever connected, listened or made the pair, so one process can play both users. */
static void as_other_user(void (*body)(struct ncclIpcSocket *), struct ncclIpcSocket *handle) {
    assert_int_equal(seteuid(OTHER_USER), 0);
    body(handle);
    assert_int_equal(seteuid(0), 0);
}

static void skip_without_another_user(void) {
    if (geteuid() != 0 || seteuid(OTHER_USER) != 0)
        skip();
    assert_int_equal(seteuid(0), 0);
}

static void fail_to_send(struct ncclIpcSocket *handle) {
    assert_int_equal(send_text(handle, PARENT, "private"), ncclSystemError);
    assert_contains(tutti_last_error(), "belongs to another user");
}

static void fail_both_ways(struct ncclIpcSocket *handle) {
    fail_to_send(handle);
    fail_to_receive(handle, ncclSystemError, "belongs to another user");
}

/* Stays connected, as the library itself would not. */
static void connect_and_stay(struct ncclIpcSocket *handle) {
    struct sockaddr_un address;
    socklen_t length = sizeof address;
    assert_int_equal(getsockname(handle->fd, (struct sockaddr *)&address, &length), 0);
    assert_int_equal(connect(socket(AF_UNIX, SOCK_SEQPACKET, 0), (struct sockaddr *)&address, length), 0);
}

static void meet_another_user(void *unused) {
    struct ncclIpcSocket handle = open_rank(PARENT), ends[2];
    as_other_user(connect_and_stay, &handle);
    as_other_user(fail_to_send, &handle);
    assert_int_equal(send_text(&handle, PARENT, "ours"), ncclSuccess);
    receive_text(&handle, "ours");

    connect_handles(ends);
    assert_int_equal(send_text(&ends[0], 0, "private"), ncclSuccess);
    as_other_user(fail_both_ways, &ends[1]);
}

static void another_user_is_refused_at_either_end(void **state) {
    skip_without_another_user();
    assert_contains(run_child(meet_another_user, NULL), "refused another user's process at the Unix socket @tutti-0-");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(null_handles_give_rccls_codes),
        TEST(a_closed_handle_closes_again_and_carries_nothing),
        TEST(closing_a_zeroed_handle_spares_stdin),
        TEST(init_fills_the_handle_and_holds_its_name_until_close),
        TEST(descriptors_cross_both_ways_between_processes),
        TEST(a_handle_opened_before_the_fork_works_in_the_child),
        TEST(descriptors_cross_both_ways_on_a_connected_socket),
        TEST(descriptors_wait_in_order_and_outlive_their_sender),
        TEST(a_failed_send_does_not_disturb_the_next),
        TEST(a_closed_peer_is_an_error_and_no_signal),
        TEST(the_abort_flag_ends_every_wait),
        TEST(signals_do_not_end_a_wait),
        TEST(running_out_of_descriptors_names_the_limit),
        TEST(a_note_of_another_size_is_refused_and_leaks_nothing),
        TEST(another_user_is_refused_at_either_end),
    };
    if (tutti_random(&hash, sizeof hash))
        return 1;
    return RUN_TESTS(tests, argc, argv);
}
