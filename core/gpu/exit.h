/* Detects that the process is exiting, before the GPU runtime's exit handlers wait for the device. The proxy can then
 * stop a kernel that would otherwise hang the exit. The state belongs to the process. */
#ifndef TUTTI_GPU_EXIT_H
#define TUTTI_GPU_EXIT_H

#include <stdbool.h>
#include <stdint.h>

/* Installs the exit hooks. Each thread of the program that uses the runtime calls it, once the runtime has started. */
void tutti_exit_watch(void);
/* Installs the atexit handler again, so that it runs before those added since. Call it when a kernel may block. */
void tutti_exit_watch_anew(void);
/* Returns the time at which the exit was last detected, or 0. */
int64_t tutti_exit_time(void);
bool tutti_exit_is_on_this_thread(void);

#endif
