#include "core/run/task.h"

#include "core/link/channel.h"

/* The most that one step does before the round's other steps have their turn. */
enum { TURN_BYTES = 1024 * 1024 };

static enum tutti_fold choose_fold(int op, enum tutti_action action) {
    if (op <= ncclMin)
        return (enum tutti_fold)op;
    return op == TUTTI_PRE_MUL_SUM && action == TUTTI_REDUCE_SOURCES ? TUTTI_FOLD_SCALED_SUM : TUTTI_FOLD_SUM;
}

static void reduce(const struct tutti_executor *executor, const struct tutti_task *task, char *target, size_t count) {
    const struct tutti_step *step = task->step;
    const struct tutti_call *call = &executor->operation->call;
    for (int i = 0; i < step->source_count; i++) {
        executor->inputs[i] = task->sources[i].view;
        executor->scalars[i] = task->sources[i].label.scalar;
    }
    bool divides = call->op == ncclAvg && step->action == TUTTI_REDUCE_SOURCES && !step->range.partial;
    tutti_cpu_reduce(executor->kernels,
                     &(struct tutti_reduction){
                         .type = call->type,
                         .fold = choose_fold(call->op, step->action),
                         .fp8 = (enum tutti_fp8_encoding)executor->links->settings->fp8,
                         .count = count,
                         .output = target,
                         .inputs = executor->inputs,
                         .input_count = step->source_count,
                         .scalars = executor->scalars,
                         .divisor = divides ? executor->plans.topology.nranks : 0,
                         .first_is_partial = executor->plan->sources[step->first_source].range.partial,
                         .output_is_partial = step->range.partial,
                     });
}

static unsigned source_shift(const struct tutti_executor *executor, const struct tutti_task *task, int index) {
    return tutti_range_shift(&executor->plan->sources[task->step->first_source + index].range,
                             executor->operation->call.type);
}

/* Gives used pieces back, and asks for the next. */
static enum tutti_progress refill(struct tutti_task *task) {
    enum tutti_progress progress = TUTTI_IDLE;
    bool finished = true;
    for (struct tutti_transfer *source = task->sources; source < task->sources + task->step->source_count; source++) {
        if (!source->finished && !source->viewed) {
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
    unsigned shift = tutti_range_shift(&step->range, executor->operation->call.type);
    size_t count = limit > task->done ? tutti_min(limit - task->done, (size_t)TURN_BYTES >> shift) : 0;
    for (int i = 0; i < step->source_count && count; i++)
        count = tutti_min(count, task->sources[i].viewed >> source_shift(executor, task, i));
    if (!count || progress == TUTTI_FAILED)
        return progress;

    char *target = task->target + (task->done << shift);
    if (step->action == TUTTI_COPY)
        memcpy(target, task->sources->view, count << shift);
    else
        reduce(executor, task, target, count);
    task->done += count;
    for (int i = 0; i < step->source_count; i++)
        tutti_transfer_consume(&task->sources[i], count << source_shift(executor, task, i));
    return refill(task) == TUTTI_FAILED ? TUTTI_FAILED : TUTTI_MOVED;
}
