#include "tools/tutti/stress_round.h"

#include "tools/tutti/perf_samples.h"

#include <math.h>

enum { ALIGNMENT = 256, WIDEST_ACCESS = 16, WIDEST_ELEMENT = 8, MOST_CALLS_IN_ALL_PASSES = 256 };
enum { LARGEST_CALLS_IN_ARENA = 2, SMALLEST_ARENA = 1 << 20 };

uint64_t draw_below(uint64_t *state, uint64_t limit) {
    return scramble((*state)++, 0) % limit;
}

static bool one_in(uint64_t *state, uint64_t chances) {
    return draw_below(state, chances) == 0;
}

size_t draw_magnitude(uint64_t *state, size_t least, size_t most) {
    double fraction = ldexp((double)draw_below(state, 1 << 30), -30);
    return tutti_min((size_t)((double)least * pow(((double)most + 1) / (double)least, fraction)), most);
}

enum size_class size_class_of(size_t bytes) {
    return bytes <= LARGEST_SMALL_CALL ? SMALL_CALL : bytes <= LARGEST_MEDIUM_CALL ? MEDIUM_CALL : LARGE_CALL;
}

static size_t room_for(size_t bytes) {
    return (bytes + WIDEST_ACCESS + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

size_t arena_bytes(const struct round_request *request) {
    size_t largest = tutti_max(request->max_bytes, (size_t)request->nranks * WIDEST_ELEMENT);
    return tutti_max(room_for(largest) * 2 * LARGEST_CALLS_IN_ARENA, SMALLEST_ARENA);
}

/* Thresholds lie at powers of two, so some sizes are one, or just beside one. */
static size_t draw_bytes(uint64_t *state, size_t ceiling) {
    const size_t ends[] = {0, LARGEST_SMALL_CALL, LARGEST_MEDIUM_CALL, ceiling};
    size_t class = draw_below(state, size_class_of(ceiling) + 1);
    size_t bytes = draw_magnitude(state, ends[class] + 1, tutti_min(ends[class + 1], ceiling));
    if (bytes > WIDEST_ACCESS && one_in(state, 4))
        bytes = ((size_t)2 << ilogb((double)bytes - 1)) + draw_below(state, 3) * WIDEST_ACCESS - WIDEST_ACCESS;
    return tutti_min(bytes, ceiling);
}

/* Most calls are those that have kernels of their own. Most reductions are sums, in which every input shows. */
static struct drawn_call draw_call(uint64_t *state, int nranks, size_t ceiling) {
    static const enum tutti_collective favourites[] = {TUTTI_ALL_REDUCE, TUTTI_ALL_GATHER, TUTTI_REDUCE_SCATTER};
    struct drawn_call call = {0};
    call.collective = one_in(state, 3) ? (enum tutti_collective)draw_below(state, TUTTI_COLLECTIVE_COUNT)
                                       : favourites[draw_below(state, TUTTI_LENGTH(favourites))];
    call.type = (ncclDataType_t)draw_below(state, ncclNumTypes);
    call.op = one_in(state, 4) ? (ncclRedOp_t)draw_below(state, ncclNumOps) : ncclSum;
    call.root = (int)draw_below(state, (uint64_t)nranks);
    call.in_place = one_in(state, 2) && can_run_in_place(call.collective);
    size_t unit = count_blocks(call.collective, nranks) << tutti_type_log2(call.type);
    call.bytes = tutti_max(draw_bytes(state, ceiling) / unit, 1) * unit;
    return call;
}

static void draw_calls(const struct round_request *request, uint64_t *shared, uint64_t *own, struct round *round) {
    /* A large call takes as long to check as thousands of small ones, so most rounds have none. */
    static const size_t ceilings[] = {LARGEST_SMALL_CALL, LARGEST_SMALL_CALL, LARGEST_MEDIUM_CALL, LARGEST_MEDIUM_CALL,
                                      SIZE_MAX};
    size_t ceiling = tutti_min(ceilings[draw_below(shared, TUTTI_LENGTH(ceilings))], request->max_bytes);
    for (size_t wanted = draw_magnitude(shared, 1, MOST_CALLS); wanted; wanted--) {
        struct drawn_call call = draw_call(shared, request->nranks, ceiling);
        size_t room = room_for(call.bytes), end = round->bytes + (call.in_place ? room : 2 * room);
        if (end > arena_bytes(request))
            return;
        bool aligned = !one_in(shared, 4);
        for (size_t i = 0; i < TUTTI_LENGTH(call.offsets); i++) {
            size_t shift = aligned ? 0 : (draw_below(own, WIDEST_ACCESS) << tutti_type_log2(call.type)) % WIDEST_ACCESS;
            call.offsets[i] = (i ? end - room : round->bytes) + shift;
        }
        round->calls[round->call_count++] = call;
        round->bytes = end;
    }
}

void draw_round(const struct round_request *request, uint64_t number, struct round *round) {
    /* A rank that is never delayed beside one that always is gets as far ahead as the protocol lets it. */
    static const unsigned skew_rates[] = {0, 0, 0, 1, SKEW_CHANCES / 4, SKEW_CHANCES};
    uint64_t shared = scramble(request->seed, number), own = scramble(shared, (uint64_t)request->rank + 1);
    *round = (struct round){.data_seed = scramble(~shared, 0), .skew_seed = scramble(~own, 0)};
    draw_calls(request, &shared, &own, round);
    /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the first call always fits */
    size_t passes = tutti_min(MOST_CALLS_IN_ALL_PASSES / (size_t)round->call_count, MOST_PASSES);
    round->pass_count = (int)tutti_min(draw_magnitude(&shared, 2, passes), 2 * arena_bytes(request) / round->bytes);
    const uint32_t replays[] = {0, UINT32_MAX, (uint32_t)draw_below(&shared, UINT32_MAX)};
    round->replays = replays[draw_below(&shared, TUTTI_LENGTH(replays))] & UINT32_MAX >> (32 - round->pass_count);
    round->registered = one_in(&shared, 3);
    /* A rank that sleeps before every call would never have two calls in its stream. */
    round->host_skew_rate = skew_rates[draw_below(&own, TUTTI_LENGTH(skew_rates) - 1)];
    round->gpu_skew_rate = skew_rates[draw_below(&own, TUTTI_LENGTH(skew_rates))];
}
