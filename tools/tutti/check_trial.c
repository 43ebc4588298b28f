#include "tools/tutti/check_trial.h"

#include "core/util/system.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define AFTERMATH (200 * TUTTI_MILLISECOND)

static const char *const side_names[] = {"the receiver", "the sender"};

struct trial {
    struct record *records; /* these two by side */
    pid_t pids[2];          /* 0 once it has ended */
    int output;
};

static _Noreturn void play(const struct check_options *options, const struct rule *rule, struct side *side,
                           int output) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    if (rule->prepare)
        rule->prepare(side);
    start_plugin(side, options->plugin);
    rule->run(side);
    MUST(side, "finalize", tutti_plugin_finalize(&side->network.plugin));
    fflush(NULL);
    side->record->finished = true;
    _exit(0);
}

static bool start_sides(const struct check_options *options, const struct rule *rule, struct trial *trial) {
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) != 0)
        return false;
    fflush(NULL);
    bool started = true;
    for (int sends = 0; sends < 2 && started; sends++) {
        pid_t pid = fork();
        if (!pid) {
            /* Half the time, so that a side can say what it waited for before it is taken for hung. */
            struct side side = {sends,
                                sockets[sends],
                                options->devices[sends],
                                options->timeout * TUTTI_SECOND / 2,
                                .record = &trial->records[sends],
                                .settings = options->settings};
            close(sockets[!sends]);
            play(options, rule, &side, trial->output);
        }
        started = pid > 0;
        trial->pids[sends] = started ? pid : 0;
    }
    close(sockets[0]);
    close(sockets[1]);
    return started;
}

static bool ended_on_purpose(const struct record *record, int status) {
    return record->finished || (record->means_to_die && WIFSIGNALED(status));
}

static void judge_failure(const struct record *record, int sends, int status, struct finding *finding) {
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
    const char *running = record->call, *in = running ? " in " : "", *call = running ? running : "";
    const size_t size = sizeof finding->remark;
    finding->verdict = code == EXIT_NOT_APPLICABLE && record->failed_at ? SKIPPED : FAILED;
    if (code < 0)
        snprintf(finding->remark, size, "%s crashed%s%s: %s", side_names[sends], in, call, strsignal(WTERMSIG(status)));
    else if (!record->failed_at)
        snprintf(finding->remark, size, "%s exited with status %d%s%s", side_names[sends], code, in, call);
    else
        tutti_append(finding->remark, size, "%s%s%s", finding->verdict == FAILED ? side_names[sends] : "",
                     finding->verdict == FAILED ? ": " : "", record->remark);
}

static void judge_hang(const struct trial *trial, int timeout, struct finding *finding) {
    finding->verdict = FAILED;
    snprintf(finding->remark, sizeof finding->remark, "not done after %d s", timeout);
    for (int sends = 0; sends < 2; sends++) {
        const char *call = trial->records[sends].call;
        if (trial->pids[sends] && call)
            tutti_append(finding->remark, sizeof finding->remark, "; %s hangs in %s", side_names[sends], call);
    }
}

/* One side's failure soon causes the other's, so the earlier one is reported. A crash has no time, and comes first. */
static void supervise(struct trial *trial, int timeout, struct finding *finding) {
    const struct record *records = trial->records;
    int statuses[2], culprit = -1;
    for (int64_t deadline = tutti_deadline(timeout); (trial->pids[0] || trial->pids[1]) && tutti_now() < deadline;) {
        tutti_sleep(2 * TUTTI_MILLISECOND);
        for (int sends = 0; sends < 2; sends++) {
            if (!trial->pids[sends] || waitpid(trial->pids[sends], &statuses[sends], WNOHANG) <= 0)
                continue;
            trial->pids[sends] = 0;
            if (ended_on_purpose(&records[sends], statuses[sends]))
                continue;
            if (culprit < 0 || records[sends].failed_at < records[culprit].failed_at)
                culprit = sends;
            deadline = tutti_now() + AFTERMATH;
        }
    }
    if (culprit >= 0)
        judge_failure(&records[culprit], culprit, statuses[culprit], finding);
    else if (trial->pids[0] || trial->pids[1])
        judge_hang(trial, timeout, finding);
    else
        snprintf(finding->remark, sizeof finding->remark, "%s", records[!*records->remark].remark);
}

static void read_output(int output, struct finding *finding) {
    const off_t room = sizeof finding->output - 1, end = lseek(output, 0, SEEK_END);
    ssize_t size = pread(output, finding->output, (size_t)room, end > room ? end - room : 0);
    for (ssize_t at = 0; at < size; at++)
        if (!finding->output[at])
            finding->output[at] = ' ';
}

void try_rule(const struct check_options *options, struct finding *finding) {
    const size_t size = 2 * sizeof(struct record);
    struct trial trial = {mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0),
                          .output = memfd_create("output", MFD_CLOEXEC)};
    int64_t start = tutti_real_time();
    signal(SIGCHLD, SIG_DFL);
    if (trial.records != MAP_FAILED && fcntl(trial.output, F_SETFL, O_APPEND) == 0 &&
        start_sides(options, finding->rule, &trial)) {
        supervise(&trial, options->timeout, finding);
    } else {
        finding->verdict = FAILED;
        snprintf(finding->remark, sizeof finding->remark, "cannot start the two sides: %s", strerror(errno));
    }
    for (int sends = 0; sends < 2; sends++)
        if (trial.pids[sends] && kill(trial.pids[sends], SIGKILL) == 0)
            waitpid(trial.pids[sends], NULL, 0);
    finding->seconds = (double)(tutti_real_time() - start) / TUTTI_SECOND;
    read_output(trial.output, finding);
    close(trial.output);
    munmap(trial.records, size);
}
