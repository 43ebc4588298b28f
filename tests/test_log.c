/* What is printed and where, and the last error. */
#include "core/base/log.h"
#include "core/base/system.h"
#include "tests/support/forked.h"
#include "tests/support/harness.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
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
        TEST(a_long_message_is_cut_and_still_ends_its_line),
        TEST(a_thread_has_its_own_last_error_or_the_newest),
    };
    return RUN_TESTS(tests, argc, argv);
}
