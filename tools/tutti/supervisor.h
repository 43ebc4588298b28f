/* The supervisor is the child of `tutti run` that hosts the rendezvous, is the ranks' parent, and kills whatever they
 * leave running.
 *
 * It is a separate process, in a session of its own, so that it can still clean up when `tutti run` or its whole
 * process group is killed. The ranks stay in that group, where the terminal's input, Ctrl-C and Ctrl-Z reach them. */
#ifndef TUTTI_TOOLS_SUPERVISOR_H
#define TUTTI_TOOLS_SUPERVISOR_H

#include "tools/tutti/ranks.h"

/* `tutti run` sends these orders down the lifeline, a packet socket whose closing tells the supervisor of its death.
 * The first order is empty, and says that `tutti run` now forwards signals. */
struct signal_order {
    int number;
    pid_t reached_group; /* a process group that has had the signal already, or -1 */
};

/* Blocks SIGCHLD, SIGPIPE and the signals that are forwarded to ranks. Gives that set, and the previous mask. */
void block_watched_signals(sigset_t *watched, sigset_t *previous);
bool is_forwarded(int signal_number);

/* Returns the exit status that a shell would give for a status from wait. */
int shell_status(int wait_status);

/* Runs the job to its end, and returns the exit status. */
int supervise_job(struct job *job, int lifeline);

#endif
