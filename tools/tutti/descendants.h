/* These find and signal descendants. To signal all of its own, a process must be a child subreaper, so that orphans
 * stay its descendants. */
#ifndef TUTTI_COMMAND_DESCENDANTS_H
#define TUTTI_COMMAND_DESCENDANTS_H

#include <sys/types.h>

/* Returns 1 for a child of `ancestor`, 2 for a grandchild and so on, and 0 for any other process. */
int count_generations(pid_t ancestor, pid_t pid);
/* Returns how many direct children took the signal, or -1 if /proc cannot tell who they are. */
int signal_descendants(int signal_number);
/* Kills the descendants, and returns once all that can be killed have been reaped. */
void kill_descendants(void);

#endif
