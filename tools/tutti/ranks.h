/* `tutti run` starts the ranks' processes in two steps. It forks them before the rendezvous has its thread, so that
 * they may call any function. They then wait at a gate until there is a unique id to give them. */
#ifndef TUTTI_COMMAND_RANKS_H
#define TUTTI_COMMAND_RANKS_H

#include <rccl/rccl.h>
#include <signal.h>
#include <stdbool.h>

struct job {
    int nranks;
    char **command;
    bool bind;
    sigset_t signal_mask; /* the one that `tutti run` was given, for the ranks */
};

struct ranks {
    const struct job *job;
    pid_t *pids; /* 0 for a rank that is not running */
    int running;
    int gate;
    struct notice_board *board; /* shared with the ranks until they exec */
};

int count_allowed_cpus(void);

/* Prints the reason if it fails. Call ranks_free even then, which makes the ranks that are still at the gate exit. */
bool ranks_fork(struct ranks *ranks, const struct job *job);
void ranks_open_gate(struct ranks *ranks, const ncclUniqueId *id);
void ranks_free(struct ranks *ranks);

/* Notes that a child has been reaped. Returns its rank, or -1 if it had none. */
int ranks_forget(struct ranks *ranks, pid_t pid);
/* Returns the errno value with which the rank failed to start the command, or 0. */
int ranks_start_error(const struct ranks *ranks, int rank);

#endif
