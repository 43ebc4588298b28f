#include "tools/tutti/supervisor.h"

#include "core/bootstrap/unique_id.h"
#include "core/util/system.h"
#include "tools/tutti/descendants.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

/* How long ranks get to report their own error after one has failed, and then to obey SIGTERM. */
#define REPORT_GRACE (2 * TUTTI_SECOND)
#define TERM_GRACE (3 * TUTTI_SECOND)

static const int forwarded_signals[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2};

struct supervisor {
    struct ranks ranks;
    struct tutti_root *root;
    int lifeline, signals;
    bool abandoned; /* `tutti run` has died */
    bool childless;
    bool ending; /* deaths are now the supervisor's own doing */
    int status;
};

void block_watched_signals(sigset_t *watched, sigset_t *previous) {
    sigemptyset(watched);
    sigaddset(watched, SIGCHLD);
    sigaddset(watched, SIGPIPE);
    for (size_t i = 0; i < TUTTI_LENGTH(forwarded_signals); i++)
        sigaddset(watched, forwarded_signals[i]);
    sigprocmask(SIG_BLOCK, watched, previous);
}

bool is_forwarded(int signal_number) {
    for (size_t i = 0; i < TUTTI_LENGTH(forwarded_signals); i++)
        if (forwarded_signals[i] == signal_number)
            return true;
    return false;
}

int shell_status(int wait_status) {
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

static void signal_ranks(const struct ranks *ranks, struct signal_order order) {
    for (int rank = 0; rank < ranks->job->nranks; rank++)
        if (ranks->pids[rank] && getpgid(ranks->pids[rank]) != order.reached_group)
            kill(ranks->pids[rank], order.number);
}

/* Later failures mostly follow from the first, and explain themselves. A crash cannot, so it is named too. */
static void note_failure(struct supervisor *supervisor, int rank, int wait_status) {
    int start_error = ranks_start_error(&supervisor->ranks, rank);
    if (WIFSIGNALED(wait_status) && shell_status(wait_status) != supervisor->status)
        complain("rank %d was killed by signal %d (%s)", rank, WTERMSIG(wait_status), strsignal(WTERMSIG(wait_status)));
    else if (!supervisor->status && start_error)
        complain("cannot start %s: %s", supervisor->ranks.job->command[0], strerror(start_error));
    else if (!supervisor->status)
        complain("rank %d exited with status %d", rank, WEXITSTATUS(wait_status));
    if (!supervisor->status)
        supervisor->status = shell_status(wait_status);
}

static pid_t reap(struct supervisor *supervisor, pid_t which) {
    int wait_status;
    pid_t pid = waitpid(which, &wait_status, WNOHANG);
    int rank = pid > 0 ? ranks_forget(&supervisor->ranks, pid) : -1;
    if (rank < 0)
        return pid;
    /* Init ends in a barrier, so a rank that has joined leaves no rendezvous open for this to fail. */
    tutti_root_rank_exited(supervisor->root, rank);
    if (shell_status(wait_status) && !supervisor->ending)
        note_failure(supervisor, rank, wait_status);
    return pid;
}

/* waitpid goes by order of birth. Only the signal knows which of several children ended first. */
static void reap_all(struct supervisor *supervisor, pid_t first) {
    reap(supervisor, first);
    pid_t pid;
    do
        pid = reap(supervisor, -1);
    while (pid > 0);
    supervisor->childless = pid < 0;
}

static void take_signals(struct supervisor *supervisor) {
    for (struct signalfd_siginfo info; read(supervisor->signals, &info, sizeof info) == sizeof info;) {
        if (info.ssi_signo == SIGCHLD)
            reap_all(supervisor, (pid_t)info.ssi_pid);
        else if (is_forwarded((int)info.ssi_signo))
            signal_ranks(&supervisor->ranks, (struct signal_order){(int)info.ssi_signo, -1});
    }
}

static void take_order(struct supervisor *supervisor) {
    struct signal_order order;
    if (read(supervisor->lifeline, &order, sizeof order) == sizeof order)
        signal_ranks(&supervisor->ranks, order);
    else
        supervisor->abandoned = true;
}

static void serve_until(struct supervisor *supervisor, bool (*is_over)(const struct supervisor *), int64_t deadline) {
    for (int64_t left; !is_over(supervisor) && !supervisor->abandoned && (left = deadline - tutti_now()) > 0;) {
        struct pollfd watched[] = {{supervisor->lifeline, POLLIN, 0}, {supervisor->signals, POLLIN, 0}};
        poll(watched, TUTTI_LENGTH(watched), deadline == TUTTI_NEVER ? -1 : (int)(left / TUTTI_MILLISECOND) + 1);
        if (watched[0].revents)
            take_order(supervisor);
        take_signals(supervisor);
    }
}

static bool has_outcome(const struct supervisor *supervisor) {
    return supervisor->status || !supervisor->ranks.running;
}

static bool has_no_ranks(const struct supervisor *supervisor) {
    return !supervisor->ranks.running;
}

static bool has_no_children(const struct supervisor *supervisor) {
    return supervisor->childless;
}

static void signal_everyone(const struct supervisor *supervisor, int signal_number) {
    if (signal_descendants(signal_number) < 0)
        signal_ranks(&supervisor->ranks, (struct signal_order){signal_number, -1});
}

static void see_job_through(struct supervisor *supervisor) {
    serve_until(supervisor, has_outcome, TUTTI_NEVER);
    serve_until(supervisor, has_no_ranks, tutti_now() + REPORT_GRACE);
    if (supervisor->childless || supervisor->abandoned)
        return;
    if (supervisor->ranks.running)
        complain("ending the ranks that still run: %d of %d", supervisor->ranks.running, supervisor->ranks.job->nranks);
    supervisor->ending = true;
    signal_everyone(supervisor, SIGTERM);
    signal_everyone(supervisor, SIGCONT);
    serve_until(supervisor, has_no_children, tutti_now() + TERM_GRACE);
}

static bool host_rendezvous(struct supervisor *supervisor, ncclUniqueId *id) {
    struct tutti_settings settings;
    struct tutti_rendezvous meeting;
    ncclResult_t result = tutti_settings_load(&settings);
    if (!result) {
        result = tutti_rendezvous_host_locally(&settings, true, &meeting, &supervisor->root);
        tutti_settings_free(&settings);
    }
    if (result)
        library_error();
    else
        *id = tutti_id_pack(&meeting);
    return !result;
}

static bool start_job(struct supervisor *supervisor, const struct job *job) {
    ncclUniqueId id;
    if (!ranks_fork(&supervisor->ranks, job) || !host_rendezvous(supervisor, &id))
        return false;
    setsid();
    /* A Ctrl-C until now has missed the ranks forked after it. The others still block it, so none gets it twice. */
    take_signals(supervisor);
    ranks_open_gate(&supervisor->ranks, &id);
    return true;
}

int supervise_job(struct job *job, int lifeline) {
    struct signal_order first;
    if (TEMP_FAILURE_RETRY(read(lifeline, &first, sizeof first)) != sizeof first)
        return EXIT_FAILURE;
    sigset_t watched;
    block_watched_signals(&watched, &job->signal_mask);
    struct supervisor supervisor = {.lifeline = lifeline,
                                    .signals = signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK)};
    if (supervisor.signals < 0) {
        complain("cannot watch for signals: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    /* Under a name of its own it outlives `killall -KILL tutti`. */
    prctl(PR_SET_NAME, "rank-supervisor");
    if (start_job(&supervisor, job))
        see_job_through(&supervisor);
    else
        supervisor.status = EXIT_FAILURE;
    if (!supervisor.childless)
        kill_descendants();
    tutti_root_stop(supervisor.root);
    ranks_free(&supervisor.ranks);
    close(supervisor.signals);
    return supervisor.status;
}
