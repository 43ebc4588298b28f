/* A step that writes to this rank's memory: it copies or reduces its sources as their pieces arrive. */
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

/* Writes no element from `limit` on. */
enum tutti_progress tutti_task_advance(struct tutti_executor *executor, struct tutti_task *task, size_t limit);

#endif
