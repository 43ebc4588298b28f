#include "tests/support/forked.h"

#include "tests/support/harness.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

static bool may_leak;

void overlook_leaks(void) {
    may_leak = true;
}

static char *stderr_path(pid_t child) {
    return scratch_path(format_text(".stderr-%d", child));
}

char *read_own_stderr(void) {
    return read_file(stderr_path(getpid()));
}

pid_t start_child(void (*body)(void *), void *argument) {
    fflush(NULL);
    pid_t child = fork();
    assert_int_not_equal(child, -1);
    if (child) {
        setpgid(child, child);
        kill_group_later(child);
        return child;
    }
    /* Otherwise cmocka would catch a failure, and go on to run the remaining tests in the child. */
    static const int caught[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS};
    for (size_t i = 0; i < sizeof caught / sizeof *caught; i++)
        signal(caught[i], SIG_DFL);
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    int messages = open(stderr_path(getpid()), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dup2(messages, STDERR_FILENO);
    close(messages);
    body(argument);
#ifdef __SANITIZE_ADDRESS__
    if (!may_leak)
        __lsan_do_leak_check();
#endif
    _exit(0);
}

char *finish_child(pid_t child) {
    int status = 0;
    assert_int_equal(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
    struct outcome outcome = {WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status), "",
                              read_file(stderr_path(child))};
    assert_succeeded(outcome);
    return outcome.err;
}

char *run_child(void (*body)(void *), void *argument) {
    return finish_child(start_child(body, argument));
}

void forbid_system_call(unsigned system_call) {
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, system_call, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    assert_int_equal(
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof filter / sizeof *filter, filter}), 0);
}

int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        abort();
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count - 1;
}
