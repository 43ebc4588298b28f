/* Runs operations to their end on the calling thread. All advance together, except that a communicator's collectives
 * keep their order, and so do the transfers on one channel. */
#ifndef TUTTI_RUN_RUNNER_H
#define TUTTI_RUN_RUNNER_H

#include "core/run/executor.h"

/* The caller must have sole use of the communicators, and none may have failed. A send to oneself without its receive
 * is refused before anything runs. Any other failure ends every communicator that still had work. */
ncclResult_t tutti_run(struct tutti_operation *operations);

#endif
