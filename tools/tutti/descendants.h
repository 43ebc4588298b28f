/* These signal all descendants of this process. It must be a child subreaper, so that orphans stay its descendants. */
#ifndef TUTTI_COMMAND_DESCENDANTS_H
#define TUTTI_COMMAND_DESCENDANTS_H

/* Returns how many direct children took the signal, or -1 if /proc cannot tell who they are. */
int signal_descendants(int signal_number);
/* Kills the descendants, and returns once all that can be killed have been reaped. */
void kill_descendants(void);

#endif
