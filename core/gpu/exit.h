/* Noticing that the process exits, before the GPU runtime's exit handlers wait for the device. */
#ifndef TUTTI_GPU_EXIT_H
#define TUTTI_GPU_EXIT_H

#include <stdint.h>

/* For once the runtime has started. */
void tutti_exit_watch(void);
/* When the exit was last noticed, or 0. */
int64_t tutti_exit_time(void);

#endif
