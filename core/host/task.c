/* Runs the executor's tasks, piece by piece. */
#include "core/host/executor.h"

#include "core/transport/connection.h"
#include "core/util/clock.h"

/* A task writes at most this much before the round's other steps have their turn. */
enum { TURN_BYTES = 1024 * 1024 };

static unsigned source_log2(const struct tutti_executor *executor, const struct tutti_task *task, int index) {
    return tutti_range_log2(executor->plan, &executor->plan->sources[task->step->first_source + index].range);
}

/* Releases the sources' consumed pieces, and polls for the next ones. */
static enum tutti_progress refill(struct tutti_task *task) {
    enum tutti_progress progress = TUTTI_IDLE;
    bool finished = true;
    for (struct tutti_transfer *source = task->sources; source < task->sources + task->step->source_count; source++) {
        if (!source->finished && !source->viewed && !tutti_transfer_must_wait(source)) {
            enum tutti_progress moved = tutti_transfer_advance(source);
            if (moved == TUTTI_FAILED)
                return TUTTI_FAILED;
            progress |= moved;
        }
        finished &= source->finished && !source->viewed;
    }
    task->finished = finished;
    return progress;
}

enum tutti_progress tutti_task_advance(struct tutti_executor *executor, struct tutti_task *task, size_t limit) {
    const struct tutti_step *step = task->step;
    enum tutti_progress progress = refill(task);
    unsigned size_log2 = tutti_range_log2(executor->plan, &step->range);
    size_t count = limit > task->done ? tutti_min(limit - task->done, (size_t)TURN_BYTES >> size_log2) : 0;
    for (int i = 0; i < step->source_count && count; i++)
        count = tutti_min(count, task->sources[i].viewed >> source_log2(executor, task, i));
    if (!count || progress == TUTTI_FAILED)
        return progress;

    char *target = task->target + (task->done << size_log2);
    int remote_count = 0;
    bool is_timed = false;
    for (int i = 0; i < step->source_count; i++) {
        executor->inputs[i] = task->sources[i].view;
        executor->scalars[i] = task->sources[i].envelope.scalar;
        remote_count += executor->plan->sources[step->first_source + i].peer != TUTTI_LOCAL;
        is_timed |= task->sources[i].is_timed;
    }
    const int64_t start = is_timed ? tutti_real_time() : 0;
    if (step->action == TUTTI_COPY) {
        tutti_copy_with_workers(executor->workers, target, task->sources->view, count << size_log2,
                                task->sources->uncached);
    } else {
        struct tutti_step_reduction reduction = tutti_describe_reduction(executor->operation, executor->plan, step);
        reduction.job.count = count;
        tutti_run_reduction(executor, &reduction, target);
    }
    const int64_t share_of_time = is_timed && remote_count ? (tutti_real_time() - start) / remote_count : 0;
    task->done += count;
    for (int i = 0; i < step->source_count; i++) {
        task->sources[i].time_taken += share_of_time;
        tutti_transfer_consume(&task->sources[i], count << source_log2(executor, task, i));
    }
    return refill(task) == TUTTI_FAILED ? TUTTI_FAILED : TUTTI_MOVED;
}
