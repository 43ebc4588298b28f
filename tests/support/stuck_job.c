#include "tests/support/stuck_job.h"

#include "tests/support/forked.h"

#include <fnmatch.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RANKS = 256, PATIENCE_SECONDS = 60, POLL_MICROSECONDS = 50000 };

static struct job given;
static pid_t parent;
static _Atomic pid_t *pids;

static void enter(struct rank *self) {
    if (given.before)
        given.before(self);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pids[self->rank] = getpid();
}

static void play(struct rank *self) {
    given.body(self);
    for (;;)
        pause();
}

static void launch(void *unused) {
    struct job job = given;
    job.before = enter;
    job.body = play;
    run_job(job);
}

pid_t start_stuck_job(struct job job) {
    pids = mmap(NULL, MOST_RANKS * sizeof *pids, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(pids != MAP_FAILED);
    given = job;
    return parent = start_child(launch, NULL);
}

static void pause_unless_job_failed(void) {
    siginfo_t ended = {0};
    if (parent && waitid(P_PID, (id_t)parent, &ended, WEXITED | WNOWAIT | WNOHANG) == 0 && ended.si_pid)
        finish_child(parent);
    usleep(POLL_MICROSECONDS);
}

pid_t pid_of(int rank) {
    while (!pids[rank])
        pause_unless_job_failed();
    return pids[rank];
}

const char *place_of(int rank) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    return format_text("%d (%.*s, pid %d)", rank, (int)strcspn(host, "."), host, pid_of(rank));
}

const char *status_command_line(const char *options) {
    return format_text("tutti status %d %s", parent, options);
}

const char *await_output(const char *command, const char *pattern) {
    for (const double deadline = seconds_now() + PATIENCE_SECONDS;; pause_unless_job_failed()) {
        struct outcome outcome = run_with_tutti("%s", command);
        assert_lacks(outcome.err, "Sanitizer");
        if (outcome.status == 0 && fnmatch(pattern, outcome.out, FNM_NOESCAPE) == 0)
            return outcome.out;
        if (seconds_now() > deadline)
            fail_msg("`%s` gave\n%s%s\nand not\n%s", command, outcome.out, outcome.err, pattern);
    }
}
