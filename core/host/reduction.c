/* Hands a plan's reducing step to the CPU kernels. */
#include "core/host/executor.h"

enum { PIECE_ELEMENTS = 1024, MOST_SHARED_INPUTS = 256 };

_Static_assert((int)TUTTI_FOLD_AVERAGE == ncclAvg && (int)TUTTI_FOLD_SCALED_SUM == TUTTI_PRE_MUL_SUM,
               "an operator is its own fold");

static enum tutti_fold choose_fold(int op, enum tutti_action action) {
    return op > ncclMin && action == TUTTI_APPLY_BIAS ? TUTTI_FOLD_SUM : (enum tutti_fold)op;
}

static bool scales_inputs(enum tutti_fold fold) {
    return fold == TUTTI_FOLD_AVERAGE || fold == TUTTI_FOLD_SCALED_SUM;
}

/* The kernels take one partial result. More are folded into one first, in pieces that stay in the cache. */
__attribute__((noinline)) static void reduce_several_partials(const struct tutti_executor *executor,
                                                              struct tutti_reduction job, int partials) {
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
__attribute__((noinline)) static void reduce_with_narrow_partials(const struct tutti_executor *executor,
                                                                  struct tutti_reduction job, int partials) {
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

struct shared_reduction {
    const struct tutti_cpu_kernels *kernels;
    const struct tutti_reduction *whole;
};

static void reduce_part(void *argument, size_t first, size_t count) {
    const struct shared_reduction *shared = argument;
    struct tutti_reduction part = *shared->whole;
    const void *inputs[MOST_SHARED_INPUTS];
    const unsigned size_log2 = tutti_type_log2(part.type), partial_log2 = tutti_partial_log2(part.type);
    for (int i = 0; i < part.input_count; i++)
        inputs[i] = (const char *)part.inputs[i] + (first << (!i && part.first_is_partial ? partial_log2 : size_log2));
    part.inputs = inputs;
    part.output = (char *)part.output + (first << (part.output_is_partial ? partial_log2 : size_log2));
    part.count = count;
    tutti_cpu_reduce(shared->kernels, &part);
}

struct tutti_step_reduction tutti_describe_reduction(const struct tutti_operation *operation,
                                                     const struct tutti_plan *plan, const struct tutti_step *step) {
    const struct tutti_call *call = &operation->call;
    int partials = 0;
    for (int i = 0; i < step->source_count; i++)
        partials += plan->sources[step->first_source + i].range.partial;
    const struct tutti_reduction job = {
        .type = call->type,
        .fold = choose_fold(call->op, step->action),
        .fp8 = (enum tutti_fp8_encoding)operation->backend->context->settings->fp8,
        .count = step->count,
        .input_count = step->source_count,
        .ranks = operation->backend->plans.topology.nranks,
        .first_is_partial = partials > 0,
        .output_is_partial = step->range.partial,
    };
    const bool are_like_inputs =
        tutti_partial_log2(call->type) == tutti_type_log2(call->type) && !scales_inputs(job.fold);
    if (plan->widest_log2 < tutti_partial_log2(call->type) && (partials || job.output_is_partial))
        return (struct tutti_step_reduction){job, partials, TUTTI_NARROW_PARTIALS};
    return (struct tutti_step_reduction){job, partials,
                                         partials > 1 && !are_like_inputs ? TUTTI_SEVERAL_PARTIALS : TUTTI_IN_ONE_PASS};
}

void tutti_run_reduction(const struct tutti_executor *executor, struct tutti_step_reduction *reduction, char *target) {
    struct tutti_reduction *job = &reduction->job;
    job->output = target;
    job->inputs = executor->inputs;
    job->scalars = executor->scalars;
    if (reduction->way == TUTTI_NARROW_PARTIALS)
        reduce_with_narrow_partials(executor, *job, reduction->partials);
    else if (reduction->way == TUTTI_SEVERAL_PARTIALS)
        reduce_several_partials(executor, *job, reduction->partials);
    else if (executor->workers && job->count > PIECE_ELEMENTS && job->input_count <= MOST_SHARED_INPUTS)
        tutti_workers_run(executor->workers, reduce_part, &(struct shared_reduction){executor->kernels, job},
                          job->count, (size_t)1 << tutti_type_log2(job->type));
    else
        tutti_cpu_reduce(executor->kernels, job);
}
