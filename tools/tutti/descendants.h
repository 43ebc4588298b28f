/* Signalling everything below this process. The caller must be a child subreaper, so that orphans stay below it. */
#ifndef TUTTI_COMMAND_DESCENDANTS_H
#define TUTTI_COMMAND_DESCENDANTS_H

/* Returns how many direct children took the signal, or -1 if /proc cannot tell who they are. */
int signal_descendants(int signal_number);
/* Returns once all that can be killed have been reaped. */
void kill_descendants(void);

#endif
