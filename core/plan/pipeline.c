#include "core/plan/pipeline.h"

#include "core/plan/builder.h"

#include <string.h>

/* A GPU takes a wider round in several turns. That is safe at a root, which only sends or only receives. */
enum { WIDEST_ROOTED_ROUND = 64, SLICE_GRAIN = 64, SMALLEST_SLICE_BYTES = 256 };

bool tutti_plan_has_levels(const struct tutti_call *call, const struct tutti_topology *topology,
                           enum tutti_algorithm algorithm) {
    const struct tutti_hosts *hosts = &topology->hosts;
    if (call->collective == TUTTI_REDUCE_SCATTER && topology->batch_invariant && hosts->smallest != hosts->largest)
        return false;
    return hosts->count > 1 && (algorithm == TUTTI_RING || algorithm == TUTTI_TREE || algorithm >= TUTTI_TWO_LEVEL);
}

/* Up to this size, sharing the data out among a cache's ranks takes longer than it saves. */
bool tutti_plan_has_leaders(const struct tutti_call *call, const struct tutti_topology *topology,
                            enum tutti_algorithm algorithm) {
    enum { MOST_BYTES = 1024 };
    return topology->hosts_are_caches && algorithm == TUTTI_TWO_LEVEL && call->collective == TUTTI_ALL_REDUCE &&
           call->count <= (size_t)MOST_BYTES >> tutti_partial_log2(call->type);
}

/* A host's inputs are always summed in float32, so a flat plan has narrow partial sums only if each rank is a host. */
static unsigned find_widest_log2(const struct tutti_call *call, const struct tutti_topology *topology,
                                 enum tutti_algorithm algorithm) {
    bool is_narrow = topology->narrow_partials && tutti_type_log2(call->type) == 1 &&
                     (tutti_plan_has_levels(call, topology, algorithm) || topology->hosts.largest == 1);
    bool has_partials = tutti_reduces(call->collective) && algorithm > TUTTI_TWO_SHOT;
    return has_partials && !is_narrow ? tutti_partial_log2(call->type) : tutti_type_log2(call->type);
}

static int count_parts(const struct tutti_call *call, const struct tutti_topology *topology,
                       enum tutti_algorithm algorithm) {
    bool all_reduces = call->collective == TUTTI_ALL_REDUCE,
         has_levels = tutti_plan_has_levels(call, topology, algorithm);
    if (algorithm == TUTTI_TWO_SHOT)
        return topology->nranks;
    int members = has_levels ? topology->hosts.count : topology->nranks;
    int per_rail = !all_reduces ? 1 : algorithm == TUTTI_RING ? members : algorithm == TUTTI_TREE ? 2 : 1;
    return has_levels && (all_reduces || tutti_has_root(call->collective)) ? per_rail * topology->hosts.smallest
                                                                           : per_rail;
}

static size_t divide_up(size_t amount, size_t unit) {
    return amount / unit + (amount % unit != 0);
}

/* Sets the fan and the turns. Returns how many sends of a round may go to the same peer. */
static int find_fan(struct tutti_slicing *cut, const struct tutti_call *call, const struct tutti_topology *topology,
                    enum tutti_algorithm algorithm, size_t window_bytes) {
    const struct tutti_hosts *hosts = &topology->hosts;
    const bool is_rooted = tutti_has_root(call->collective);
    int repeats = 1;
    cut->fan = 1;
    if (algorithm <= TUTTI_TWO_SHOT) {
        cut->fan = topology->nranks - hosts->smallest;
        if (is_rooted && algorithm == TUTTI_DIRECT && cut->fan > WIDEST_ROOTED_ROUND)
            cut->fan = WIDEST_ROOTED_ROUND;
    } else if (call->collective >= TUTTI_ALL_TO_ALL) {
        repeats = algorithm == TUTTI_TWO_LEVEL ? hosts->largest : 1;
        size_t turns = window_bytes / (size_t)repeats / tutti_max(cut->span << cut->widest_log2, 1);
        size_t all = (size_t)(hosts->count - 1) * (size_t)(hosts->largest / repeats);
        cut->turns = (int)tutti_max(1, tutti_min(tutti_min(turns, all), TUTTI_MOST_TURNS));
        cut->fan = cut->turns * repeats * (repeats > 1 && hosts->smallest < hosts->largest ? 2 : 1);
    } else if (algorithm == TUTTI_TREE || (algorithm == TUTTI_TWO_LEVEL && is_rooted)) {
        cut->fan = is_rooted ? 2 : 4;
    } else if (algorithm == TUTTI_TWO_LEVEL && call->collective != TUTTI_ALL_REDUCE) {
        cut->fan = repeats = hosts->count / 2;
    }
    return repeats;
}

/* The host pipelines the plans whose rounds line up on all ranks. The others are for calls that latency decides. */
static bool has_stages(const struct tutti_call *call, const struct tutti_topology *topology,
                       enum tutti_algorithm algorithm) {
    bool takes_few_trips = algorithm == TUTTI_TWO_LEVEL && call->collective <= TUTTI_ALL_GATHER &&
                           !(call->collective == TUTTI_REDUCE_SCATTER && topology->batch_invariant);
    return algorithm == TUTTI_TWO_SHOT || (tutti_plan_has_levels(call, topology, algorithm) && !takes_few_trips);
}

/* A round's sends together fill the window, in two slices or more where that leaves them large enough. All passes get
 * the same number of slices, since a last pass of one slice would wait at every hop. */
static void fill_window(struct tutti_slicing *cut, const struct tutti_topology *topology, size_t window_bytes) {
    const size_t piece = topology->sizes.piece, small = tutti_max(piece / 8, 1),
                 share = window_bytes / (size_t)cut->fan;
    const size_t least = topology->on_gpu ? tutti_min(SMALLEST_SLICE_BYTES, small) : 2 * small;
    size_t depth = tutti_max(share / piece, share / 2 >= small ? 2 : 1);
    size_t slice = tutti_max(tutti_min(piece, tutti_max(share / depth, least)) >> cut->widest_log2, 1);
    const size_t grain = slice < SLICE_GRAIN ? 1 : SLICE_GRAIN, span = tutti_max(cut->span, 1);
    slice = slice / grain * grain;
    size_t even = divide_up(span, divide_up(span, depth * slice) * depth);
    even = divide_up(tutti_max(even, small >> cut->widest_log2), grain) * grain;
    cut->slice = tutti_max(tutti_min(tutti_min(slice, even), span), 1);
    cut->depth = (int)tutti_min(depth, divide_up(span, cut->slice));
}

/* Slices matter only where data passes through a rank: they pipeline it, keep it in cache and bound the scratch. A
 * double tree keeps a slice for each of its many lags, so its slices are smaller. */
struct tutti_slicing tutti_plan_slicing(const struct tutti_call *call, const struct tutti_topology *topology,
                                        enum tutti_algorithm algorithm, size_t slice_bytes) {
    const struct tutti_net_sizes *sizes = &topology->sizes;
    const size_t window_bytes = sizes->piece * (size_t)(topology->on_gpu ? TUTTI_FULL_WINDOW : sizes->window);
    const bool has_levels = tutti_plan_has_levels(call, topology, algorithm);
    struct tutti_slicing cut = {
        .slice = TUTTI_UNSLICED,
        .span = tutti_part(&(struct tutti_builder){.call = call}, 0, count_parts(call, topology, algorithm)).count,
        .widest_log2 = find_widest_log2(call, topology, algorithm),
    };
    if (call->collective == TUTTI_ALL_TO_ALL_V && topology->hosts.count > 1) /* no rank knows the others' counts */
        cut.span = tutti_max(window_bytes / 4 >> cut.widest_log2, 1);
    if (algorithm == TUTTI_TREE && call->collective == TUTTI_ALL_REDUCE)
        slice_bytes /= 2;
    if (topology->hosts.count > 1) {
        const size_t repeats = (size_t)find_fan(&cut, call, topology, algorithm, window_bytes);
        struct tutti_slicing pipelined = cut;
        fill_window(&pipelined, topology, window_bytes);
        if (topology->on_gpu || (sizes->window > 1 && has_stages(call, topology, algorithm) &&
                                 cut.span > sizes->eager / repeats >> cut.widest_log2 &&
                                 repeats * (size_t)pipelined.depth <= TUTTI_BUFFERED_SLICES))
            return pipelined;
        if (has_levels && cut.fan > TUTTI_BUFFERED_SLICES) /* each send has a slot of scratch */
            slice_bytes = slice_bytes * TUTTI_BUFFERED_SLICES / (size_t)cut.fan;
    }
    if (algorithm != TUTTI_DIRECT && !tutti_needs_whole_ranges(algorithm) &&
        (call->collective < TUTTI_ALL_TO_ALL || has_levels))
        cut.slice = tutti_max(1, tutti_min(slice_bytes >> cut.widest_log2, tutti_max(call->count, cut.span)));
    return cut;
}

static void reverse_rounds(struct tutti_round *first, struct tutti_round *last) {
    for (struct tutti_round kept; first < last; *first++ = *last, *last-- = kept)
        kept = *first;
}

/* Moves the round's sends over the network to its front, in their order. Returns how many there are. */
static int hoist_sends(struct tutti_plan *plan, const struct tutti_round *round, const struct tutti_hosts *hosts,
                       int rank) {
    struct tutti_step *steps = &plan->steps[round->first_step];
    int hoisted = 0;
    for (int i = 0; i < round->step_count; i++) {
        const struct tutti_step step = steps[i];
        if (step.action != TUTTI_SEND || tutti_hosts_share(hosts, rank, step.peer))
            continue;
        memmove(&steps[hoisted + 1], &steps[hoisted], (size_t)(i - hoisted) * sizeof step);
        steps[hoisted++] = step;
    }
    return hoisted;
}

/* A crossing round becomes two: its sends end one stage, and the rest of it begins the next. The rounds after the last
 * sends then join the first stage of the following pass, so that the network has work while they run. */
void tutti_plan_form_stages(struct tutti_plan *plan, const struct tutti_hosts *hosts, int rank) {
    struct tutti_builder b = {.plan = plan};
    int count = plan->round_count, tail = 0;
    for (int i = 0; i < count; i++)
        if (plan->rounds[i].ends_stage)
            tutti_begin_round(&b, false);
    if (plan->out_of_memory)
        return;
    for (int from = count, to = plan->round_count; from--;) {
        struct tutti_round rest = plan->rounds[from], sends = rest;
        plan->rounds[--to] = rest;
        if (!rest.ends_stage)
            continue;
        tail = tail ? tail : to;
        sends.step_count = hoist_sends(plan, &rest, hosts, rank);
        rest.first_step += sends.step_count;
        rest.step_count -= sends.step_count;
        rest.ends_stage = false;
        plan->rounds[to] = rest;
        plan->rounds[--to] = sends;
    }
    struct tutti_round *first = plan->rounds, *last = first + plan->round_count - 1;
    for (int i = tail ? first[tail].first_step : plan->step_count; i < plan->step_count; i++)
        plan->steps[i].lag++;
    if (tail) {
        reverse_rounds(first, first + tail - 1);
        reverse_rounds(first + tail, last);
        reverse_rounds(first, last);
    }
    last->ends_stage = true;
}
