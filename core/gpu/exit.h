/* Noticing that the process exits, before the GPU runtime's exit handlers wait for the device. */
#ifndef TUTTI_GPU_EXIT_H
#define TUTTI_GPU_EXIT_H

#include <stdbool.h>
#include <stdint.h>

/* For each thread that uses the runtime, once that has started. */
void tutti_exit_watch(void);
/* For when a kernel may be about to hold the device. It gets ahead of handlers that have been added since. */
void tutti_exit_watch_anew(void);
/* When the exit was last noticed, or 0. */
int64_t tutti_exit_time(void);
bool tutti_exit_is_on_this_thread(void);

#endif
