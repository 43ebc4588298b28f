#include "tools/tutti/stress_run.h"

#include "core/util/clock.h"
#include "tools/tutti/output.h"
#include "tools/tutti/perf_control.h"

#include <inttypes.h>
#include <stdlib.h>

/* A delay on the GPU is a few copies. A long one lets the host get ahead, so that the kernels after it run with no gap.
 */
enum { SHORTEST_COPY = 256, MOST_COPIES = 8, LONGEST_SLEEP_US = 1000 };

ncclResult_t equip_stress(struct stress *stress) {
    struct bench *bench = &stress->bench;
    size_t count = count_samples(bench->call.nranks), arena = arena_bytes(&stress->request);
    for (int type = 0; type < ncclNumTypes; type++) {
        for (int op = 0; op < ncclNumOps; op++) {
            struct sample_request request = {type, op, bench->gpu.device.fnuz, bench->call.rank, bench->call.nranks};
            struct sample *samples = stress->samples[type][op] = calloc(count, sizeof *samples);
            if (!samples)
                return TUTTI_OUT_OF_MEMORY("the samples");
            for (size_t i = 0; i < count; i++)
                samples[i] = work_out_sample(&request, i);
        }
    }
    ncclResult_t result = equip_bench(bench);
    return result ? result
                  : ncclCommRegister(bench->call.comm, (char *)bench->gpu.buffers[1] + arena, arena,
                                     &bench->registrations[1]);
}

void unequip_stress(struct stress *stress) {
    for (int type = 0; type < ncclNumTypes; type++)
        for (int op = 0; op < ncclNumOps; op++)
            free(stress->samples[type][op]);
}

static char *find_arena(const struct stress *stress, bool registered) {
    return (char *)stress->bench.gpu.buffers[1] + (registered ? arena_bytes(&stress->request) : 0);
}

static char *find_pass(const struct stress *stress, void *store, int pass) {
    return (char *)store + (size_t)pass * stress->round.bytes;
}

/* The result lasts until the next call, since all calls share the bench's arrays. */
static struct call place_call(const struct stress *stress, int index, char *arena) {
    const struct drawn_call *drawn = &stress->round.calls[index];
    struct call call = stress->bench.call;
    call.stream = stress->bench.gpu.stream;
    call.collective = drawn->collective;
    call.type = drawn->type;
    call.op = drawn->op;
    call.root = drawn->root;
    lay_out_call(&call, drawn->bytes, arena + drawn->offsets[0], arena + drawn->offsets[1], drawn->in_place);
    return call;
}

/* ---- The data. A call's position counts through all passes of its round. ---- */

static struct call place_on_host(const struct stress *stress, int position, struct pattern *pattern) {
    int count = stress->round.call_count;
    struct call call =
        place_call(stress, position % count, find_pass(stress, stress->bench.buffers[0], position / count));
    *pattern =
        (struct pattern){stress->samples[call.type][call.op], scramble(stress->round.data_seed, (uint64_t)position)};
    return call;
}

struct description {
    char text[192];
};

static struct description describe_call(const struct stress *stress, int position) {
    const struct round *round = &stress->round;
    const struct drawn_call *call = &round->calls[position % round->call_count];
    struct description description = {""};
    char *text = description.text;
    size_t size = sizeof description.text;
    tutti_append(text, size, "%s of %zu bytes of %s", tutti_collective_names[call->collective], call->bytes,
                 tutti_type_names[call->type]);
    if (tutti_reduces(call->collective))
        tutti_append(text, size, ", %s", tutti_op_names[call->op]);
    if (tutti_has_root(call->collective))
        tutti_append(text, size, ", root %d", call->root);
    tutti_append(text, size, ", %s, %s, %s", call->in_place ? "in place" : "out of place",
                 round->registered ? "registered" : "not registered",
                 round->replays >> position / round->call_count & 1 ? "in a graph" : "eager");
    return description;
}

static void report_wrong_call(const struct stress *stress, int position, struct mismatch first, uint64_t wrong) {
    int rank = stress->request.rank;
    complain("rank %d: call %" PRIu64 " of seed %" PRIu64 " is wrong: %s", rank, stress->calls + (uint64_t)position,
             stress->request.seed, describe_call(stress, position).text);
    complain("rank %d: element %zu is 0x%" PRIx64 ", not 0x%" PRIx64 "; the output has %" PRIu64 " wrong", rank,
             first.element, first.found, first.expected, wrong);
    if (position)
        complain("rank %d: the call before it: %s", rank, describe_call(stress, position - 1).text);
}

static uint64_t check_outputs(const struct stress *stress) {
    uint64_t total = 0;
    for (int position = 0; position < stress->round.pass_count * stress->round.call_count; position++) {
        struct pattern pattern;
        struct call call = place_on_host(stress, position, &pattern);
        uint64_t wrong = count_wrong(&call, &pattern);
        if (wrong && !total)
            report_wrong_call(stress, position, find_first_wrong(&call, &pattern), wrong);
        total += wrong;
    }
    return total;
}

static void fill_inputs(const struct stress *stress) {
    for (int position = 0; position < stress->round.pass_count * stress->round.call_count; position++) {
        struct pattern pattern;
        struct call call = place_on_host(stress, position, &pattern);
        fill_buffers(&call, &pattern);
    }
}

/* ---- The stream ---- */

/* The copies stay within the arena that this round does not use. */
static ncclResult_t skew(struct stress *stress) {
    struct round *round = &stress->round;
    uint64_t *state = &round->skew_seed;
    if (draw_below(state, SKEW_CHANCES) < round->host_skew_rate)
        tutti_sleep((int64_t)draw_magnitude(state, 1, LONGEST_SLEEP_US) * TUTTI_MICROSECOND);
    if (draw_below(state, SKEW_CHANCES) >= round->gpu_skew_rate)
        return ncclSuccess;
    char *idle = find_arena(stress, !round->registered);
    size_t half = arena_bytes(&stress->request) / 2, bytes = draw_magnitude(state, SHORTEST_COPY, half);
    return copy_within_gpu(&stress->bench.gpu, idle + half, idle, bytes, (int)draw_magnitude(state, 1, MOST_COPIES));
}

static ncclResult_t make_calls(struct stress *stress) {
    ncclResult_t result = ncclSuccess;
    for (int index = 0; index < stress->round.call_count && !result; index++) {
        struct call call = place_call(stress, index, find_arena(stress, stress->round.registered));
        result = skew(stress);
        if (!result)
            result = make_call(&call);
    }
    return result;
}

static ncclResult_t enqueue_pass(struct stress *stress, int pass) {
    const struct round *round = &stress->round;
    const struct perf_gpu *gpu = &stress->bench.gpu;
    char *arena = find_arena(stress, round->registered), *stored = find_pass(stress, gpu->buffers[0], pass);
    ncclResult_t result = skew(stress);
    if (!result)
        result = copy_within_gpu(gpu, arena, stored, round->bytes, 1);
    if (!result)
        result = round->replays >> pass & 1 ? launch_graph(gpu) : make_calls(stress);
    return result ? result : copy_within_gpu(gpu, stored, arena, round->bytes, 1);
}

ncclResult_t run_round(struct stress *stress, uint64_t *wrong) {
    struct bench *bench = &stress->bench;
    const struct round *round = &stress->round;
    size_t bytes = (size_t)round->pass_count * round->bytes;
    fill_inputs(stress);
    ncclResult_t result = upload(&bench->gpu, 0, bench->buffers[0], bytes);
    if (!result && round->replays && !(result = begin_graph(&bench->gpu)))
        result = end_graph(&bench->gpu, make_calls(stress));
    /* Otherwise the rank that prepares longest would always be the late one. */
    if (!result)
        result = wait_for_all(bench->call.comm);
    for (int pass = 0; pass < round->pass_count && !result; pass++)
        result = enqueue_pass(stress, pass);
    if (!result)
        result = await_gpu(&bench->gpu, bench->call.comm);
    if (!result)
        result = download(&bench->gpu, 0, bench->buffers[0], bytes);
    if (!result)
        *wrong = check_outputs(stress);
    return result;
}
