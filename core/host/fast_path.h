/* The fast path bypasses the executor for small collectives: one round of short messages, over shm connections that are
 * already open. It writes the same frames as the executor, so ranks need not agree on taking it. */
#ifndef TUTTI_HOST_FAST_PATH_H
#define TUTTI_HOST_FAST_PATH_H

#include "core/backend/operation.h"

/* Returns true if it finished the operation. At an obstacle or a long wait it records its progress for the executor. */
bool tutti_try_fast_path(struct tutti_operation *operation);

#endif
