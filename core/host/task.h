/* A task runs a plan's step that writes to this rank's memory: it copies or reduces its sources as their pieces arrive.
 * The executor owns the tasks of the current round. */
#ifndef TUTTI_HOST_TASK_H
#define TUTTI_HOST_TASK_H

#include "core/host/executor.h"

struct tutti_task {
    const struct tutti_step *step;
    struct tutti_transfer *sources;
    char *target;
    size_t done; /* elements */
    bool finished;
};

/* Does a bounded amount of the task, and writes no element at or beyond the index `limit`. */
enum tutti_progress tutti_task_advance(struct tutti_executor *executor, struct tutti_task *task, size_t limit);

#endif
