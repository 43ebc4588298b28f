/* The supervisor: the child of `tutti run` that hosts the rendezvous, is the ranks' parent, and ends what is left of
 * them.
 *
 * It is a process apart, in a session of its own, so that it can still clean up when `tutti run` or its whole process
 * group is killed. The ranks stay in that group, where the terminal's input, Ctrl-C and Ctrl-Z reach them. */
#ifndef TUTTI_TOOLS_SUPERVISOR_H
#define TUTTI_TOOLS_SUPERVISOR_H

#include "tools/tutti/ranks.h"

/* What `tutti run` sends down the lifeline, a packet socket whose closing tells of its death. The first order
 * is empty, and says that it now passes signals on. */
struct signal_order {
    int number;
    pid_t reached_group; /* a process group that has had the signal already, or -1 */
};

/* Blocks SIGCHLD, SIGPIPE and the signals that ranks are passed, and gives that set and the mask before. */
void block_watched_signals(sigset_t *watched, sigset_t *previous);
bool is_forwarded(int signal_number);

/* The exit status that a shell would give for a status from wait. */
int shell_status(int wait_status);

/* Runs the job to its end, and returns the exit status. */
int keep_job(struct job *job, int lifeline);

#endif
