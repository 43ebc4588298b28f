/* `tutti run`: reads the options, starts the supervisor, and passes signals on to it. */
#include "core/util/terms.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/descendants.h"
#include "tools/tutti/output.h"
#include "tools/tutti/supervisor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static const char help[] = "Usage: tutti run -n N [--bind] [--] COMMAND [ARGUMENT...]\n"
                           "\n"
                           "Starts N ranks of COMMAND on this host. They join with tuttiCommInitFromEnv.\n"
                           "\n"
                           "  -n, --nranks N  the number of ranks\n"
                           "      --bind      pin each rank to its own share of the allowed CPUs\n"
                           "  -h, --help      show this text\n"
                           "\n"
                           "Signals go to all ranks, and stdin to rank 0. The exit status is that of the first rank\n"
                           "to fail, and the other ranks are then ended. No process is left behind.";

/* The terminal signals its whole foreground group, except that a hang-up goes to the session's leader alone. */
static bool has_reached_group(const siginfo_t *info) {
    return info->si_code == SI_KERNEL && (info->si_signo != SIGHUP || getsid(0) != getpid());
}

/* Returns the supervisor's status from wait. */
static int relay_signals(pid_t supervisor, int lifeline) {
    sigset_t watched;
    block_watched_signals(&watched, NULL);
    send(lifeline, &(struct signal_order){0}, sizeof(struct signal_order), MSG_NOSIGNAL);
    int wait_status = 0;
    while (waitpid(supervisor, &wait_status, WNOHANG) == 0) {
        siginfo_t info;
        if (!is_forwarded(sigwaitinfo(&watched, &info)))
            continue;
        struct signal_order order = {info.si_signo, has_reached_group(&info) ? getpgrp() : -1};
        send(lifeline, &order, sizeof order, MSG_NOSIGNAL);
    }
    return wait_status;
}

static bool has_children(void) {
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

static int launch(struct job *job) {
    /* If it was inherited as ignored, children's statuses would be thrown away. */
    signal(SIGCHLD, SIG_DFL);
    /* This process cleans up if the supervisor is killed; but not where the shell has left it children that are no part
     * of the job, as with `tutti run ... > >(tee log)`. */
    bool backs_up_supervisor = !has_children() && prctl(PR_SET_CHILD_SUBREAPER, 1) == 0;
    int lifeline[2];
    pid_t supervisor = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, lifeline) == 0 ? fork() : -1;
    if (supervisor < 0) {
        complain("cannot start the job: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    if (supervisor == 0) {
        close(lifeline[0]);
        exit(supervise_job(job, lifeline[1]));
    }
    close(lifeline[1]);
    int wait_status = relay_signals(supervisor, lifeline[0]);
    close(lifeline[0]);
    if (WIFSIGNALED(wait_status)) {
        complain("the ranks' parent was killed by signal %d (%s)", WTERMSIG(wait_status),
                 strsignal(WTERMSIG(wait_status)));
        if (backs_up_supervisor)
            kill_descendants();
    }
    return shell_status(wait_status);
}

int run_command(int argc, char **argv) {
    enum { OPTION_BIND = OPTION_LONG_ONLY };
    static const struct option options[] = {{"nranks", required_argument, NULL, 'n'},
                                            {"bind", no_argument, NULL, OPTION_BIND},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct job job = {0};
    while (!job.command) {
        int option = next_option(argc, argv, options);
        if (option == 'h') {
            puts(help);
            return EXIT_SUCCESS;
        }
        if (option == OPTION_BAD || (option == 'n' && !parse_number("-n", optarg, 1, TUTTI_MAX_RANKS, &job.nranks)))
            return EXIT_USAGE;
        job.bind |= option == OPTION_BIND;
        if (option == OPTION_WORD || option == OPTION_END)
            job.command = argv + optind - (option == OPTION_WORD);
    }
    if (!job.nranks)
        return usage_error("the number of ranks is missing: give -n N before the command");
    if (!*job.command)
        return usage_error("the command to run is missing");
    if (job.bind && count_allowed_cpus() < job.nranks)
        return usage_error("--bind needs a CPU for each of %d ranks, and may use %d", job.nranks, count_allowed_cpus());
    return launch(&job);
}
