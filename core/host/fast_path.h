/* The way round the executor for the calls whose time is all overhead: one round of short messages, over shared memory
 * that is already open. It makes the same frames, so ranks need not agree on taking it. */
#ifndef TUTTI_HOST_FAST_PATH_H
#define TUTTI_HOST_FAST_PATH_H

#include "core/backend/operation.h"

/* True if that finished the operation. At any obstacle or long wait it notes how far it came, for the executor. */
bool tutti_try_fast_path(struct tutti_operation *operation);

#endif
