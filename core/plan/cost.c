#include "core/plan/cost.h"

#include "core/plan/pipeline.h"
#include "kernels/arithmetic.h"

/* Typical of xGMI, and not measured. A GPU has a link to each of GPU_LINKS others. */
static const struct tutti_link_figures between_gpus = {.round = 3, .message = 0.05, .byte = 2.2e-5};
enum { GPU_LINKS = 7 };
/* How much longer a round and a byte take between caches than within one, on AMD's servers. */
enum { FAR_ROUND = 3, FAR_BYTE = 2 };
/* Talking to this many peers at once over a network halves the bandwidth. */
enum { CONGESTING_PEERS = 32 };
/* How much faster a rank reduces a source that it has than it moves one between ranks, if that fits a core's cache. */
enum { REDUCING_SPEEDUP = 5, CACHED_BYTES = 512 << 10 };
/* How much slower rounds and messages over shared memory are when oversubscribed ranks find the CPU's caches cold. */
enum { SLOWDOWN_BY_SWITCHES = 6 };
/* Up to this many ranks, reductions are in rank order and round once, unless NCCL_ALGO allows none that does. */
enum { FEW_RANKS = 8 };
enum { FANNED_FRAME_BYTES = 64 << 10 };
enum { RINGS = 1 << TUTTI_RING | 1 << TUTTI_TWO_LEVEL, TREES = 1 << TUTTI_TREE };
enum { FLAT_WITH_PARTIALS = 1 << TUTTI_RECURSIVE_DOUBLING | 1 << TUTTI_HALVING_DOUBLING | 1 << TUTTI_BRUCK };

/* The work on a call's critical path, over one kind of link. */
struct work {
    double rounds, messages, bytes;
    double peers;   /* at once; 0 stands for 1 */
    double sharers; /* this work divided by the average rank's; 0 stands for 1 */
};

struct model {
    const struct tutti_call *call;
    const struct tutti_topology *topology;
    double bytes, partial_bytes; /* of the count */
    double passes;               /* slices */
    double waits;                /* how often a round waits for the network. Slices that overlap wait only once. */
    double local_waits;          /* the same within a host, where only a GPU overlaps them */
    int turns;
    enum { ALL_BYTES, WIRE_BYTES, OTHER_BYTES } counts; /* those that are priced */
};

static double larger(double a, double b) {
    return a > b ? a : b;
}

/* When ranks are oversubscribed, the work of all of them counts, and not only the busiest rank's. A round over shared
 * memory also lasts until each rank has been scheduled. Over a network, the work per message hides that wait. */
static double price(const struct model *model, bool over_network, struct work work) {
    const struct tutti_topology *topology = model->topology;
    const struct tutti_link_figures near = topology->shared_memory,
                                    between_caches = {near.round * FAR_ROUND, near.message, near.byte * FAR_BYTE};
    const struct tutti_link_figures *link = over_network && topology->hosts_are_caches ? &between_caches
                                            : over_network                             ? &topology->network
                                            : topology->on_gpu                         ? &between_gpus
                                                                                       : &topology->shared_memory;
    double peers = larger(work.peers, 1);
    double congestion = over_network       ? 1 + (peers - 1) / CONGESTING_PEERS
                        : topology->on_gpu ? larger(1 / peers, 1.0 / GPU_LINKS)
                                           : 1;
    double contention = topology->on_gpu ? 1 : larger(topology->ranks_per_cpu / larger(work.sharers, 1), 1);
    bool takes_turns = (link == &topology->shared_memory || link == &between_caches) && topology->ranks_per_cpu > 1;
    double slowdown = takes_turns ? SLOWDOWN_BY_SWITCHES : 1, turns = takes_turns ? topology->ranks_per_cpu : 1;
    double copying = over_network && topology->prices_the_wire && !topology->on_gpu ? topology->shared_memory.byte : 0;
    double moving = link->byte * congestion;
    double byte = model->counts == ALL_BYTES    ? moving + copying
                  : model->counts == WIRE_BYTES ? moving * over_network
                  : over_network                ? copying
                                                : moving;
    double waiting =
        over_network && topology->prices_the_wire ? congestion : slowdown * turns; /* for the slowest peer */
    return work.rounds * link->round * waiting +
           (work.messages * link->message * slowdown + work.bytes * byte) * contention;
}

/* Prices an algorithm that ignores which host a rank is on. */
static double price_flat(const struct model *model, struct work work) {
    return price(model, model->topology->networked, work);
}

static double price_copying(const struct model *model, double bytes) {
    return price(model, false, (struct work){.bytes = bytes});
}

/* In a direct all-reduce every rank reduces everything, and not just its share. Narrow floats are also converted. */
static double price_repeated_reducing(const struct model *model) {
    ncclDataType_t type = model->call->type;
    double size = model->topology->nranks, bytes = model->bytes * (size - 1) * (size - 1) / size;
    if (model->call->collective != TUTTI_ALL_REDUCE || model->topology->on_gpu)
        return 0;
    const double widened = bytes * (1 << (tutti_partial_log2(type) - tutti_type_log2(type)));
    return price_copying(model, larger(widened / REDUCING_SPEEDUP, model->bytes > CACHED_BYTES ? bytes : 0));
}

/* Prices rounds in which a rank sends `bytes` to each of `size` - 1 others, of which `near` are on its host. */
static double price_fan(const struct model *model, double rounds, double size, double near, double bytes,
                        double sharers) {
    double far = size - 1 - near, messages = rounds * model->passes;
    return price(model, true,
                 (struct work){far ? rounds * model->waits : 0, far * messages, far * rounds * bytes, far, sharers}) +
           price(model, false,
                 (struct work){far || !near ? 0 : rounds * model->local_waits, near * messages, near * rounds * bytes,
                               near, sharers});
}

static double price_fan_to_all(const struct model *model, double rounds, double bytes, double sharers) {
    const struct tutti_topology *topology = model->topology;
    double near = topology->networked ? larger(topology->hosts.smallest, 1) - 1 : topology->nranks - 1;
    return price_fan(model, rounds, topology->nranks, near, bytes, sharers);
}

/* The root copies its data once, while all others read it, from memory if they are far. It publishes each frame to each
 * of them. */
static double price_fanning_out(const struct model *model) {
    const double readers = model->topology->nranks - 1, frames = larger(model->bytes / FANNED_FRAME_BYTES, 1);
    return price_flat(model, (struct work){readers > 0, readers * frames, .peers = 1, .sharers = (readers + 1) / 2}) +
           price_copying(model, readers ? model->bytes : 0);
}

static struct work count_ring(const struct model *model, double size) {
    double hops = size - 1, steps = hops * model->passes;
    if (model->call->collective == TUTTI_ALL_REDUCE)
        return (struct work){2 * steps, 2 * steps, (model->partial_bytes + model->bytes) * hops / size, .peers = 1};
    if (model->call->collective == TUTTI_REDUCE_SCATTER && model->topology->batch_invariant) {
        steps = (size + 1) * model->passes + size - 2; /* a chain, through which every block goes */
        return (struct work){steps, steps, steps * model->partial_bytes / model->passes, .peers = 1};
    }
    if (!tutti_has_root(model->call->collective))
        return (struct work){steps, steps, hops * model->partial_bytes, .peers = 1};
    steps = model->passes + hops - 1; /* a chain takes a slice per hop to fill */
    return (struct work){steps, steps, steps * model->partial_bytes / model->passes,
                         .sharers = steps / model->passes * size / hops};
}

/* `bytes` is the total of a call's slices on one edge. An inner rank has two children. */
static struct work count_tree(const struct model *model, int size, double bytes, double directions) {
    double steps = directions * (model->passes + tutti_log2_up(size) - 1), children = size > 3 ? 2 : 1;
    double average = directions * directions * model->passes * (size - 1) / size;
    return (struct work){steps, children * steps, children * steps * bytes / model->passes,
                         .sharers = children * steps / average};
}

static struct work count_double_tree(const struct model *model, int size, double share) {
    struct work work = count_tree(model, size, share * (model->partial_bytes + model->bytes) / 4, 2);
    /* The halves that the busiest rank sends in a pass. Up to 3 ranks, complementary trees are two chains. */
    size_t halves = model->topology->batch_invariant ? tutti_min((size_t)(size + 3) / 2, 5) : size > 2 ? 4 : 2;
    double load = (double)halves / (size > 3 ? 4 : 2);
    work.messages *= load;
    work.bytes *= load;
    return work;
}

/* Ranks past a power of two add a round at each end. */
static struct work count_doubling(const struct model *model, int size, double share, bool halves) {
    int cube = tutti_power_of_two_up_to(size);
    double levels = tutti_log2_up(cube), uneven = cube < size, both_ways = model->partial_bytes + model->bytes;
    double rounds = ((halves ? 2 : 1) * levels + 2 * uneven) * model->passes;
    double bytes = halves ? both_ways * (cube - 1) / cube : levels * model->partial_bytes;
    return (struct work){rounds, rounds, share * (bytes + uneven * both_ways), .sharers = (double)size / cube};
}

static double price_bruck(const struct model *model) {
    double size = model->topology->nranks, levels = tutti_log2_up(model->topology->nranks),
           bytes = model->partial_bytes;
    if (model->call->collective == TUTTI_ALL_GATHER) /* some ranks' blocks wrap round the buffer's end */
        return price_flat(model, (struct work){levels, 2 * levels - 1, (size - 1) * bytes, .peers = 1});
    if (model->call->collective == TUTTI_REDUCE_SCATTER)
        return price_flat(model, (struct work){levels, levels, (size - 1) * bytes, .peers = 1}) +
               price_copying(model, size * bytes);
    return price_flat(model, (struct work){levels, levels, levels * size / 2 * bytes, .peers = 1}) +
           price_copying(model, (levels + 2) * size * bytes);
}

/* Prices `trips` one after the other over the network, with `bytes` sent in all, in `messages` for each slice. */
static double price_trips(const struct model *model, double trips, double messages, double bytes) {
    return price(model, true, (struct work){trips * model->waits, messages * model->passes, bytes, .peers = 1});
}

/* Prices a pipeline of `hops`, which takes a slice for each hop to fill. Its busiest rank sends `bytes`. */
static double price_pipeline(const struct model *model, double hops, double messages, double bytes) {
    double steps = model->passes + hops - 1;
    return price(model, true,
                 (struct work){hops + model->waits - 1, messages * steps, bytes * steps / model->passes, .peers = 1});
}

/* The largest host is the slowest. */
static double price_in_host(const struct model *model, double rounds, double bytes) {
    double size = model->topology->hosts.largest;
    return price_fan(model, rounds, size, size - 1, bytes, tutti_has_root(model->call->collective) ? 2 : 1);
}

static double price_all_reduce_on_rails(const struct model *model, enum tutti_algorithm algorithm) {
    const int hosts = model->topology->hosts.count;
    const double rails = model->topology->hosts.smallest, share = model->bytes / rails;
    const double partial = model->partial_bytes / rails, hops = hosts - 1;
    if (tutti_plan_has_leaders(model->call, model->topology, algorithm))
        return price_in_host(model, 2, model->bytes) + price_trips(model, 1, hops, hops * model->partial_bytes);
    if (algorithm == TUTTI_RING)
        return price_in_host(model, 2 * hosts, share / hosts) +
               price_trips(model, 2 * hops, 2 * hops, (partial + share) * hops / hosts);
    if (algorithm == TUTTI_CHAIN)
        return price_in_host(model, 2, share) +
               price_pipeline(model, 2 * hops, hosts > 2 ? 2 : 1, hosts > 2 ? partial + share : partial) +
               price_trips(model, model->waits > 1 ? 2 * hops - 1 : 0, 0, 0);
    struct work work = algorithm == TUTTI_TREE ? count_double_tree(model, hosts, 1 / rails)
                                               : count_doubling(model, hosts, 1 / rails, false);
    if (algorithm == TUTTI_TREE)
        work.rounds -= 2 * (model->passes - model->waits);
    else
        work.rounds *= model->waits / model->passes;
    return price_in_host(model, algorithm == TUTTI_TREE ? 4 : 2, algorithm == TUTTI_TREE ? share / 2 : share) +
           price(model, true, work);
}

static double price_all_to_all_on_rails(const struct model *model, bool forwards) {
    const struct tutti_hosts *hosts = &model->topology->hosts;
    const double blocks = (double)(hosts->count - 1) * hosts->largest, turns = forwards ? hosts->count - 1 : blocks;
    const double load =
        forwards ? (hosts->largest - 1) / hosts->smallest + 1 : 1; /* NOLINT(bugprone-integer-division) */
    const double rounds = larger(turns / model->turns, 1);
    return price_in_host(model, forwards ? hosts->count * load : 1, model->bytes) +
           price(model, true,
                 (struct work){rounds * model->waits, blocks * model->passes, blocks * model->bytes,
                               .peers = model->turns});
}

static double price_on_rails(const struct model *model, enum tutti_algorithm algorithm) {
    const struct tutti_hosts *hosts = &model->topology->hosts;
    const enum tutti_collective collective = model->call->collective;
    const double hops = hosts->count - 1, levels = tutti_log2_up(hosts->count), rails = hosts->smallest;
    if (collective == TUTTI_ALL_REDUCE)
        return price_all_reduce_on_rails(model, algorithm);
    if (collective >= TUTTI_ALL_TO_ALL)
        return price_all_to_all_on_rails(model, algorithm == TUTTI_TWO_LEVEL);
    if (tutti_has_root(collective)) {
        const bool is_tree = algorithm == TUTTI_TREE || algorithm == TUTTI_TWO_LEVEL;
        const double children = is_tree && hosts->count > 3 ? 2 : 1;
        return price_in_host(model, 2, model->bytes / rails) +
               price_pipeline(model, is_tree ? levels : hops + (algorithm == TUTTI_CHAIN), children,
                              children * model->partial_bytes / rails);
    }
    const double local = price_in_host(model, hosts->count, model->bytes), layers = hosts->largest / rails;
    if (algorithm == TUTTI_CHAIN || (collective == TUTTI_REDUCE_SCATTER && model->topology->batch_invariant))
        return local + price_trips(model, 2 * hops + 1, hops + 1, (hops + 1) * model->partial_bytes);
    return layers *
           (local + price_trips(model, algorithm == TUTTI_RING ? hops : levels, hops, hops * model->partial_bytes));
}

static double price_call(const struct model *model, enum tutti_algorithm algorithm) {
    const struct tutti_call *call = model->call;
    const struct tutti_topology *topology = model->topology;
    int size = topology->nranks;
    bool rooted = tutti_has_root(call->collective);
    if (call->collective == TUTTI_SEND_RECV)
        return price_flat(model, (struct work){1, 1, model->bytes, .peers = 1});
    if (tutti_plan_has_levels(call, topology, algorithm))
        return price_on_rails(model, algorithm);
    switch (size == 1 ? TUTTI_DIRECT : algorithm) {
    case TUTTI_DIRECT:
        if (call->collective == TUTTI_BROADCAST && !topology->on_gpu &&
            (!topology->networked || topology->hosts_are_caches))
            return price_fanning_out(model);
        return price_fan_to_all(model, 1, model->bytes, rooted ? size : 1) + price_repeated_reducing(model);
    case TUTTI_TWO_SHOT:
        return price_fan_to_all(model, 2, model->bytes / size, rooted ? 2 : 1);
    case TUTTI_RING:
        return price_flat(model, count_ring(model, size));
    case TUTTI_TREE:
        return price_flat(model, rooted ? count_tree(model, size, model->partial_bytes, 1)
                                        : count_double_tree(model, size, 1));
    case TUTTI_RECURSIVE_DOUBLING:
    case TUTTI_HALVING_DOUBLING:
        return price_flat(model, count_doubling(model, size, 1, algorithm == TUTTI_HALVING_DOUBLING));
    case TUTTI_BRUCK:
    case TUTTI_TWO_LEVEL:
    case TUTTI_CHAIN:
    case TUTTI_ALGORITHM_COUNT: /* with no default, the compiler warns of an algorithm that has no price */
        break;
    }
    return price_bruck(model);
}

double tutti_plan_cost(const struct tutti_call *call, const struct tutti_topology *topology,
                       enum tutti_algorithm algorithm) {
    /* Ranks differ in the size of an all-to-all-v, and must not differ in their choice. */
    struct tutti_call common = *call;
    common.count = call->collective == TUTTI_ALL_TO_ALL_V ? 0 : call->count;
    struct tutti_slicing cut = tutti_plan_slicing(&common, topology, algorithm, TUTTI_SLICE_BYTES);
    size_t passes = cut.span ? (cut.span - 1) / cut.slice + 1 : 1, depth = tutti_max((size_t)cut.depth, 1);
    if (call->collective == TUTTI_ALL_TO_ALL_V && topology->hosts.count > 1)
        common.count = cut.span;
    struct model whole = {call,
                          topology,
                          .bytes = (double)(common.count << tutti_type_log2(call->type)),
                          .partial_bytes = (double)(common.count << cut.widest_log2),
                          .passes = (double)passes,
                          .waits = depth > 1 ? 1 : (double)passes,
                          .local_waits = (double)(topology->on_gpu ? (passes - 1) / depth + 1 : passes),
                          .turns = cut.turns};
    const double in_turn = price_call(&whole, algorithm);
    if (depth == 1 || !(topology->prices_the_wire || topology->on_gpu))
        return in_turn;
    /* The network moves some slices while the rank works on others. A third of the lesser time still shows, since the
     * two compete for memory. */
    struct model wire = whole, other = whole;
    wire.counts = WIRE_BYTES;
    other.counts = OTHER_BYTES;
    const double at_once = larger(price_call(&wire, algorithm), price_call(&other, algorithm));
    return at_once + (in_turn - at_once) * (2 / whole.passes + 1) / 3;
}

bool tutti_policy_pins_trees(const struct tutti_policy *policy) {
    unsigned allowed = 0;
    for (int algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++)
        allowed |= (unsigned)tutti_plan_exists(TUTTI_ALL_REDUCE, algorithm) << algorithm;
    allowed &= policy->allowed[TUTTI_ALL_REDUCE];
    return allowed && !(allowed & ~TREES);
}

void tutti_policy_apply(const struct tutti_policy *policy, struct tutti_topology *topology) {
    topology->batch_invariant = tutti_policy_pins_trees(policy);
    /* Only flat plans are batch-invariant on any placement, and so keep their bits when ranks are bound otherwise. */
    if (topology->caches.count > 1 && topology->nranks > FEW_RANKS && !topology->batch_invariant)
        tutti_topology_group_by_cache(topology);
    topology->narrow_partials = topology->hosts.count > 1 && !topology->hosts_are_caches &&
                                topology->nranks > FEW_RANKS && !policy->deterministic;
}

/* A flat algorithm would send a host's data over the network once for each of its ranks. */
static bool must_spare_the_wire(const struct tutti_call *call, const struct tutti_topology *topology) {
    const bool has_blocks = call->collective == TUTTI_REDUCE_SCATTER || call->collective == TUTTI_ALL_GATHER;
    const size_t window = topology->sizes.piece * TUTTI_FULL_WINDOW >> tutti_type_log2(call->type);
    return topology->knows_speed && topology->hosts.count > 1 && call->collective < TUTTI_ALL_TO_ALL &&
           call->count >= window / (has_blocks ? (size_t)topology->nranks : 1);
}

static unsigned prefer(unsigned candidates, unsigned wanted) {
    return candidates & wanted ? candidates & wanted : candidates;
}

/* LL words take twice the bytes, which beyond these sizes costs more than the fences and copies that they save. */
size_t tutti_shot_bytes(const struct tutti_topology *topology) {
    enum { LARGEST_CALL = 1 << 20, LARGEST_SHOT = 256 << 10, GRAIN = 256 };
    const size_t ranks = (size_t)topology->nranks;
    if (!topology->on_gpu || topology->networked || ranks < 2 || ranks > FEW_RANKS)
        return 0;
    return tutti_min((LARGEST_CALL / GRAIN + ranks - 1) / ranks * GRAIN, LARGEST_SHOT);
}

/* One shot puts (ranks - 2) / ranks of the data more on each link than two shots do, and saves a trip. */
static unsigned suit_small_all_reduce(const struct tutti_call *call, const struct tutti_topology *topology) {
    enum { BYTES_OF_A_TRIP = 24 << 10 };
    const size_t bytes = call->count << tutti_type_log2(call->type), ranks = (size_t)topology->nranks;
    if (call->collective != TUTTI_ALL_REDUCE || bytes > ranks * tutti_shot_bytes(topology) || !bytes)
        return 0;
    return 1u << (bytes <= tutti_shot_bytes(topology) && bytes * (ranks - 2) <= BYTES_OF_A_TRIP * ranks
                      ? TUTTI_DIRECT
                      : TUTTI_TWO_SHOT);
}

/* Keeps the algorithms that the topology calls for, if the policy has left any of them. */
static unsigned suit_topology(unsigned candidates, const struct tutti_call *call,
                              const struct tutti_topology *topology) {
    const bool reduces = tutti_reduces(call->collective), has_neighbours = topology->hosts.largest > 1;
    const bool spares_wire =
        has_neighbours && must_spare_the_wire(call, topology) && !(reduces && topology->batch_invariant);
    const int widening = 1 << (tutti_partial_log2(call->type) - tutti_type_log2(call->type));
    candidates = prefer(candidates, suit_small_all_reduce(call, topology));
    if (reduces && topology->nranks <= FEW_RANKS) /* a chain's partial sums are wide, but there is one for a host */
        return prefer(prefer(candidates, TUTTI_IN_RANK_ORDER),
                      spares_wire && topology->hosts.smallest > widening ? 1 << TUTTI_CHAIN : 0);
    if (spares_wire)
        return prefer(candidates, RINGS | TREES | 1 << TUTTI_CHAIN);
    if (reduces && topology->narrow_partials && tutti_type_log2(call->type) == 1 && has_neighbours)
        return prefer(candidates, ~(unsigned)FLAT_WITH_PARTIALS); /* their partial sums would cross in float32 */
    if (call->collective == TUTTI_ALL_TO_ALL && topology->keeps_to_rails && has_neighbours)
        return prefer(candidates, 1 << TUTTI_TWO_LEVEL);
    return candidates;
}

/* The count must not choose between algorithms that give different bits. The last one scales best. */
static unsigned keep_one_order(unsigned candidates) {
    return candidates & ~TUTTI_IN_RANK_ORDER ? (unsigned)tutti_power_of_two_up_to((int)candidates) : candidates;
}

unsigned tutti_plan_candidates(const struct tutti_call *call, const struct tutti_topology *topology,
                               const struct tutti_policy *policy) {
    bool reduces = tutti_reduces(call->collective);
    bool invariant = reduces && topology->batch_invariant;
    unsigned candidates = 0;
    for (int algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++)
        candidates |= (unsigned)tutti_plan_fits(call, topology, algorithm) << algorithm;
    if (reduces && policy->deterministic)
        candidates &= TUTTI_IN_RANK_ORDER;
    /* A chain scales an average's inputs even where the other two would not, and may round its partial sums. */
    if (invariant || (policy->deterministic && call->op == ncclAvg && topology->nranks <= TUTTI_MOST_UNSCALED_RANKS))
        candidates &= ~(1u << TUTTI_CHAIN);
    if (invariant)
        candidates &= TUTTI_IN_RANK_ORDER | RINGS | TREES;
    candidates = suit_topology(prefer(candidates, policy->allowed[call->collective]), call, topology);
    return invariant ? keep_one_order(candidates) : candidates;
}

enum tutti_algorithm tutti_plan_choose(const struct tutti_call *call, const struct tutti_topology *topology,
                                       const struct tutti_policy *policy) {
    /* A later algorithm must win by more than rounding, in which ranks may differ. */
    const double margin = 1 - 1e-9;
    if (call->selection)
        return (enum tutti_algorithm)(call->selection - 1);
    unsigned candidates = tutti_plan_candidates(call, topology, policy);
    enum tutti_algorithm best = TUTTI_DIRECT;
    double least = -1;
    for (int algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++) {
        if (!(candidates >> algorithm & 1))
            continue;
        double cost = tutti_plan_cost(call, topology, algorithm);
        if (least < 0 || cost < least * margin) {
            least = cost;
            best = algorithm;
        }
    }
    return best;
}
