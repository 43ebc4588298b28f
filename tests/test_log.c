/* What is printed and where, and the last error. */
#include "core/util/log.h"
#include "core/util/system.h"
#include "tests/support/forked.h"
#include "tests/support/job.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <tutti/ipc_socket.h>
#include <unistd.h>

struct destination {
    ncclDebugLogLevel level;
    const char *file;
};

static void say_everything(void *argument) {
    const struct destination *destination = argument;
    tutti_log_configure(destination->level, destination->file);
    errno = EDOM;
    tutti_log(NCCL_LOG_INFO, "news %d", 1);
    tutti_warn_once("again");
    tutti_warn_once("%s", "again");
    assert_int_equal(TUTTI_FAIL(ncclInvalidUsage, "broken"), ncclInvalidUsage);
    assert_int_equal(errno, EDOM);
    assert_string_equal(tutti_last_error(), "broken");
}

static char *warnings_of(pid_t child) {
    return format_text("tutti[%d] WARN: again\ntutti[%d] WARN: broken\n", child, child);
}

static void the_level_decides_what_is_printed(void **state) {
    assert_string_equal(run_child(say_everything, &(struct destination){NCCL_LOG_NONE, NULL}), "");
    pid_t child = start_child(say_everything, &(struct destination){NCCL_LOG_WARN, NULL});
    assert_string_equal(finish_child(child), warnings_of(child));
    child = start_child(say_everything, &(struct destination){NCCL_LOG_INFO, NULL});
    assert_string_equal(finish_child(child), format_text("tutti[%d] INFO: news 1\n%s", child, warnings_of(child)));
}

static void the_files_name_may_hold_the_host_and_the_pid(void **state) {
    char host[HOST_NAME_MAX + 1];
    tutti_host_name(host, sizeof host);
    pid_t child = start_child(say_everything, &(struct destination){NCCL_LOG_WARN, scratch_path("%h.%p.%%p.%x.%")});
    assert_string_equal(finish_child(child), "");
    assert_string_equal(read_file(scratch_path(format_text("%s.%d.%%p.%%x.%%", host, child))), warnings_of(child));
}

static void processes_share_a_file_without_losing_lines(void **state) {
    struct destination shared = {NCCL_LOG_WARN, scratch_path("log")};
    pid_t first = start_child(say_everything, &shared);
    finish_child(first);
    pid_t second = start_child(say_everything, &shared);
    finish_child(second);
    assert_string_equal(read_file(shared.file), format_text("%s%s", warnings_of(first), warnings_of(second)));
}

static void a_file_that_cannot_be_opened_gives_way_to_stderr(void **state) {
    const char *printed = run_child(say_everything, &(struct destination){NCCL_LOG_WARN, scratch_path("none/log")});
    assert_contains(printed, format_text("cannot open NCCL_DEBUG_FILE=%s: No such file", scratch_path("none/log")));
    assert_contains(printed, "WARN: broken");
}

static void say_everything_to_a_closed_pipe(void *unused) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    close(ends[0]);
    dup2(ends[1], STDERR_FILENO);
    signal(SIGPIPE, SIG_DFL);
    say_everything(&(struct destination){NCCL_LOG_INFO, NULL});
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    assert_false(sigismember(&blocked, SIGPIPE));
}

static void a_closed_stderr_raises_no_signal(void **state) {
    assert_string_equal(run_child(say_everything_to_a_closed_pipe, NULL), "");
}

static void close_standard_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        close(fd);
}

static void assert_standard_streams_lead_nowhere(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        assert_true(read(fd, &(char){0}, 0) < 0 && errno == EBADF);
        assert_true(write(fd, "", 0) < 0 && errno == EBADF);
    }
}

/* The streams are closed anew before each step, so that no step is covered by the one before. */
static void open_descriptors_of_each_kind(struct rank *self) {
    enum { BYTES = 65536 };
    char *block;
    int received, bell;
    struct ncclIpcSocket ipc;
    close_standard_streams();
    assert_ok(tuttiMemAllocHost((void **)&block, BYTES));
    tutti_report("a warning");
    assert_int_equal(*block, 0);
    assert_standard_streams_lead_nowhere();
    close_standard_streams();
    assert_ok(tutti_doorbell_open(&bell));
    assert_standard_streams_lead_nowhere();
    close_standard_streams();
    assert_ok(ncclIpcSocketInit(&ipc, self->rank, (uint64_t)getpid(), NULL));
    assert_standard_streams_lead_nowhere();
    assert_ok(ncclIpcSocketSendFd(&ipc, bell, self->rank, (uint64_t)getpid()));
    close_standard_streams();
    assert_ok(ncclIpcSocketRecvFd(&ipc, &received));
    assert_standard_streams_lead_nowhere();
    close_standard_streams();
    meet(self); /* the root's thread opens nothing before a rank comes */
    assert_ok(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
    assert_ok(ncclAllReduce(block, block, BYTES, ncclInt8, ncclSum, self->comm, NULL));
    assert_standard_streams_lead_nowhere();
}

static void no_descriptor_takes_a_closed_streams_number(void **state) {
    setenv("TUTTI_TRACE", scratch_path("trace"), 1);
    run_ranks(2, open_descriptors_of_each_kind, .joins_by_itself = true);
}

static void open_a_socket_as_a_plugin_would(void *unused) {
    int ends[2];
    close(STDERR_FILENO);
    tutti_log_configure(NCCL_LOG_WARN, NULL);
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends), 0);
    tutti_report("a warning");
    assert_true(read(ends[1], &(char){0}, 1) < 0 && errno == EAGAIN);
    assert_true(fcntl(STDERR_FILENO, F_GETFD) & FD_CLOEXEC);
}

static void no_message_goes_to_another_librarys_descriptor(void **state) {
    run_child(open_a_socket_as_a_plugin_would, NULL);
}

static void report_too_much(void *unused) {
    tutti_report("%0*d", 4 * TUTTI_MESSAGE_BYTES, 0);
    assert_int_equal(strlen(tutti_last_error()), TUTTI_MESSAGE_BYTES - 1);
}

static void a_long_message_is_cut_and_still_ends_its_line(void **state) {
    assert_contains(run_child(report_too_much, NULL), "000\n");
}

static void *borrow_then_fail(void *borrowed) {
    tutti_append(borrowed, TUTTI_MESSAGE_BYTES, "%s", tutti_last_error());
    tutti_set_last_error("the other thread's");
    return NULL;
}

static void a_thread_has_its_own_last_error_or_the_newest(void **state) {
    char borrowed[TUTTI_MESSAGE_BYTES] = "";
    pthread_t thread;
    tutti_set_last_error("the main thread's");
    assert_int_equal(pthread_create(&thread, NULL, borrow_then_fail, borrowed), 0);
    pthread_join(thread, NULL);
    assert_string_equal(borrowed, "the main thread's");
    assert_string_equal(tutti_last_error(), "the main thread's");
    tutti_set_last_error(tutti_last_error());
    assert_string_equal(tutti_last_error(), "the main thread's");
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        TEST(the_level_decides_what_is_printed),
        TEST(the_files_name_may_hold_the_host_and_the_pid),
        TEST(processes_share_a_file_without_losing_lines),
        TEST(a_file_that_cannot_be_opened_gives_way_to_stderr),
        TEST(a_closed_stderr_raises_no_signal),
        TEST(no_descriptor_takes_a_closed_streams_number),
        TEST(no_message_goes_to_another_librarys_descriptor),
        TEST(a_long_message_is_cut_and_still_ends_its_line),
        TEST(a_thread_has_its_own_last_error_or_the_newest),
    };
    return RUN_TESTS(tests, argc, argv);
}
