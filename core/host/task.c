/* Runs the executor's tasks, piece by piece. */
#include "core/host/executor.h"

#include "core/transport/connection.h"

/* A task writes at most this much before the round's other steps have their turn. */
enum { TURN_BYTES = 1024 * 1024 };
enum { PIECE_ELEMENTS = 1024 };

_Static_assert((int)TUTTI_FOLD_AVERAGE == ncclAvg && (int)TUTTI_FOLD_SCALED_SUM == TUTTI_PRE_MUL_SUM,
               "an operator is its own fold");

static enum tutti_fold choose_fold(int op, enum tutti_action action) {
    return op > ncclMin && action == TUTTI_APPLY_BIAS ? TUTTI_FOLD_SUM : (enum tutti_fold)op;
}

static bool scales_inputs(enum tutti_fold fold) {
    return fold == TUTTI_FOLD_AVERAGE || fold == TUTTI_FOLD_SCALED_SUM;
}

/* The kernels take one partial result. More are folded into one first, in pieces that stay in the cache. */
static void reduce_several_partials(const struct tutti_executor *executor, struct tutti_reduction job, int partials) {
    uint64_t folded[PIECE_ELEMENTS];
    const void **inputs = executor->inputs;
    unsigned size_log2 = tutti_type_log2(job.type), partial_log2 = tutti_partial_log2(job.type);
    struct tutti_reduction first = {.type = partial_log2 > size_log2 ? ncclFloat32 : job.type,
                                    .fold = scales_inputs(job.fold) ? TUTTI_FOLD_SUM : job.fold,
                                    .output = folded,
                                    .inputs = inputs,
                                    .input_count = partials};
    int total = job.input_count;
    job.inputs += partials - 1;
    job.scalars += partials - 1;
    job.input_count -= partials - 1;
    for (size_t left = job.count; left; left -= job.count) {
        const void *last_partial = inputs[partials - 1];
        first.count = job.count = tutti_min(left, PIECE_ELEMENTS);
        tutti_cpu_reduce(executor->kernels, &first);
        inputs[partials - 1] = folded;
        tutti_cpu_reduce(executor->kernels, &job);
        inputs[partials - 1] = last_partial;
        for (int i = 0; i < total; i++)
            inputs[i] = (const char *)inputs[i] + (job.count << (i < partials ? partial_log2 : size_log2));
        job.output = (char *)job.output + (job.count << (job.output_is_partial ? partial_log2 : size_log2));
    }
}

static uint64_t as_scalar(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Partial results that are as narrow as the elements differ from inputs only in being scaled already. So this is a
 * scaled sum in which their factor is 1. An average's factor keeps a narrow sum finite, and the end divides by it. */
static void reduce_with_narrow_partials(const struct tutti_executor *executor, struct tutti_reduction job,
                                        int partials) {
    const bool is_average = job.fold == TUTTI_FOLD_AVERAGE, divides = is_average && !job.output_is_partial;
    const float scale = tutti_average_scale(job.ranks);
    float sums[PIECE_ELEMENTS];
    struct tutti_reduction division = {.type = job.type,
                                       .fold = TUTTI_FOLD_AVERAGE,
                                       .output = job.output,
                                       .inputs = (const void *[]){sums},
                                       .input_count = 1,
                                       .ranks = job.ranks,
                                       .first_is_partial = true};
    for (int i = 0; i < job.input_count; i++)
        if (i < partials ||
            is_average) /* the kernels' average scales bfloat16 in the same way, and float16 not at all */
            executor->scalars[i] =
                as_scalar((i < partials ? 1 : scale) / (divides && job.type == ncclFloat16 ? scale : 1));
    job.fold = scales_inputs(job.fold) ? TUTTI_FOLD_SCALED_SUM : job.fold;
    job.first_is_partial = false;
    job.output_is_partial = divides;
    if (!divides) {
        tutti_cpu_reduce(executor->kernels, &job);
        return;
    }
    job.output = sums;
    for (size_t left = job.count; left; left -= job.count) {
        division.count = job.count = tutti_min(left, PIECE_ELEMENTS);
        tutti_cpu_reduce(executor->kernels, &job);
        tutti_cpu_reduce(executor->kernels, &division);
        for (int i = 0; i < job.input_count; i++)
            executor->inputs[i] = (const uint16_t *)executor->inputs[i] + job.count;
        division.output = (uint16_t *)division.output + job.count;
    }
}

static void reduce(const struct tutti_executor *executor, const struct tutti_task *task, char *target, size_t count) {
    const struct tutti_step *step = task->step;
    const struct tutti_call *call = &executor->operation->call;
    int partials = 0;
    for (int i = 0; i < step->source_count; i++) {
        executor->inputs[i] = task->sources[i].view;
        executor->scalars[i] = task->sources[i].envelope.scalar;
        partials += executor->plan->sources[step->first_source + i].range.partial;
    }
    const struct tutti_reduction job = {
        .type = call->type,
        .fold = choose_fold(call->op, step->action),
        .fp8 = (enum tutti_fp8_encoding)executor->peers->settings->fp8,
        .count = count,
        .output = target,
        .inputs = executor->inputs,
        .input_count = step->source_count,
        .scalars = executor->scalars,
        .ranks = executor->backend.plans.topology.nranks,
        .first_is_partial = partials > 0,
        .output_is_partial = step->range.partial,
    };
    bool partials_are_like_inputs =
        tutti_partial_log2(call->type) == tutti_type_log2(call->type) && !scales_inputs(job.fold);
    if (executor->plan->widest_log2 < tutti_partial_log2(call->type) && (partials || job.output_is_partial))
        reduce_with_narrow_partials(executor, job, partials);
    else if (partials > 1 && !partials_are_like_inputs)
        reduce_several_partials(executor, job, partials);
    else
        tutti_cpu_reduce(executor->kernels, &job);
}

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
    if (step->action == TUTTI_COPY)
        tutti_copy(target, task->sources->view, count << size_log2, task->sources->uncached);
    else
        reduce(executor, task, target, count);
    task->done += count;
    for (int i = 0; i < step->source_count; i++)
        tutti_transfer_consume(&task->sources[i], count << source_log2(executor, task, i));
    return refill(task) == TUTTI_FAILED ? TUTTI_FAILED : TUTTI_MOVED;
}
