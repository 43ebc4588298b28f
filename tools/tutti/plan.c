/* `tutti plan`: what the library would do on a cluster that is only described. */
#include "core/backend/plan_cache.h"
#include "core/transport/signature.h"

#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"

#include <stdlib.h>
#include <strings.h>

enum { ROUNDS_SHOWN = 48, PEERS_SHOWN = 3 };

static const char help[] =
    "Usage: tutti plan COLLECTIVE --ranks N [OPTION...]\n"
    "\n"
    "Shows which algorithm a call would get, one rank's rounds, and the modelled time of each\n"
    "algorithm. Nothing is run. COLLECTIVE is all_reduce, reduce, reduce_scatter, all_gather,\n"
    "broadcast, gather, scatter or all_to_all. The links' figures and NCCL_ALGO come from the settings.\n"
    "\n"
    "  -n, --ranks N       in all\n"
    "  -p, --per-node N    ranks on each node (8, or all if there are fewer)\n"
    "  -s, --size BYTES    of the larger buffer, with K, M or G (1M)\n"
    "  -d, --type NAME     as in `tutti perf` (float)\n"
    "  -r, --rank N        whose rounds to show (0)\n"
    "  -g, --gpu           for GPU buffers\n"
    "  -b, --gbits N       each rank's speed on an RDMA network, in Gbit/s (without it, sockets)\n"
    "  -h, --help          show this text";

struct request {
    int collective, type, nranks, per_node, rank, gigabits;
    size_t size;
    bool on_gpu;
};

/* Underscores do not count, so that the names of `tutti perf` and of NCCL_ALGO both work. */
static bool find_name(const char *what, const char *const *names, int count, const char *word, int *index) {
    char plain[32];
    size_t length = 0;
    for (const char *at = word; *at && length < sizeof plain; at++)
        if (*at != '_')
            plain[length++] = *at;
    *index = tutti_find_name(names, count, plain, length);
    return *index >= 0 || !usage_error("there is no %s \"%s\"", what, word);
}

static bool take_option(int option, struct request *request) {
    switch (option) {
    case 'n':
        return parse_number("--ranks", optarg, 1, TUTTI_MAX_RANKS, &request->nranks);
    case 'p':
        return parse_number("--per-node", optarg, 1, TUTTI_MAX_RANKS, &request->per_node);
    case 'r':
        return parse_number("--rank", optarg, 0, TUTTI_MAX_RANKS - 1, &request->rank);
    case 's':
        return parse_size("--size", optarg, 1, &request->size);
    case 'd':
        return find_name("type", tutti_type_names, ncclNumTypes, optarg, &request->type);
    case 'b':
        return parse_number("--gbits", optarg, 1, 100000, &request->gigabits);
    case 'g':
        return request->on_gpu = true;
    case OPTION_WORD:
        if (request->collective >= 0)
            return !usage_error("unexpected \"%s\"", optarg);
        return find_name("collective", tutti_collective_names, TUTTI_ALL_TO_ALL_V, optarg, &request->collective);
    default:
        return false;
    }
}

struct traffic {
    int peers[PEERS_SHOWN], count;
    size_t bytes;
};

static void add_traffic(struct traffic *traffic, int peer, size_t bytes) {
    if (traffic->count < PEERS_SHOWN)
        traffic->peers[traffic->count] = peer;
    traffic->count++;
    traffic->bytes += bytes;
}

static void print_traffic(const char *verb, const char *preposition, const struct traffic *traffic) {
    if (traffic->count)
        printf("  %s %zu B %s", verb, traffic->bytes, preposition);
    for (int i = 0; i < traffic->count && i < PEERS_SHOWN; i++)
        printf("%s %d", i ? "," : "", traffic->peers[i]);
    if (traffic->count > PEERS_SHOWN)
        printf(" and %d more", traffic->count - PEERS_SHOWN);
}

static void print_round(const struct tutti_plan *plan, int number) {
    const struct tutti_round *round = &plan->rounds[number];
    struct traffic sent = {0}, received = {0};
    bool reduces = false;
    for (int i = 0; i < round->step_count; i++) {
        const struct tutti_step *step = &plan->steps[round->first_step + i];
        const struct tutti_source *sources = &plan->sources[step->first_source];
        reduces |= step->action == TUTTI_REDUCE_SOURCES;
        if (step->action == TUTTI_SEND)
            add_traffic(&sent, step->peer, step->count << tutti_range_log2(plan, &step->range));
        for (int source = 0; source < step->source_count; source++)
            if (sources[source].peer != TUTTI_LOCAL)
                add_traffic(&received, sources[source].peer,
                            step->count << tutti_range_log2(plan, &sources[source].range));
    }
    printf("%6d", number + 1);
    print_traffic("sends", "to", &sent);
    print_traffic("receives", "from", &received);
    puts(reduces ? "  reduces" : sent.count || received.count ? "" : round->step_count ? "  copies" : "  nothing");
}

static int print_rounds(const struct tutti_call *call, const struct tutti_topology *topology, int rank,
                        enum tutti_algorithm algorithm) {
    struct tutti_plan plan = {0};
    bool built = tutti_plan_build(&plan, call, rank, topology, algorithm, TUTTI_SLICE_BYTES);
    if (built)
        printf("\nRank %d has %d rounds, run in %zu passes, and %zu B of scratch. Bytes are for all passes.\n", rank,
               plan.round_count, plan.passes, plan.scratch_elements << plan.widest_log2);
    else
        complain("out of memory for the plan");
    for (int round = 0; built && round < plan.round_count && round < ROUNDS_SHOWN; round++)
        print_round(&plan, round);
    if (built && plan.round_count > ROUNDS_SHOWN)
        printf("and %d more\n", plan.round_count - ROUNDS_SHOWN);
    tutti_plan_free(&plan);
    return built ? EXIT_SUCCESS : EXIT_FAILURE;
}

static uint64_t node_of(const void *request, int rank) {
    return (uint64_t)(rank / ((const struct request *)request)->per_node);
}

static int describe(const struct request *request, const struct tutti_settings *settings) {
    struct tutti_call call = {.collective = request->collective, .type = request->type};
    bool has_blocks = call.collective > TUTTI_REDUCE && call.collective != TUTTI_BROADCAST;
    size_t blocks = has_blocks ? (size_t)request->nranks : 1;
    call.count = tutti_max(1, (request->size >> tutti_type_log2(call.type)) / blocks);
    struct tutti_policy policy = {.deterministic = settings->deterministic};
    memcpy(policy.allowed, settings->algorithms, sizeof policy.allowed);
    struct tutti_topology topology = {.nranks = request->nranks,
                                      .networked = request->per_node < request->nranks,
                                      .keeps_to_rails = !settings->cross_nic,
                                      .on_gpu = request->on_gpu};
    if (!tutti_hosts_build(&topology.hosts, request->nranks, node_of, request)) {
        complain("out of memory for the table of hosts");
        return EXIT_FAILURE;
    }
    topology.rails.hosts = topology.hosts;
    tutti_topology_price(&topology, settings, request->gigabits * 1e3, 0);
    tutti_policy_apply(&policy, &topology);
    unsigned candidates = tutti_plan_candidates(&call, &topology, &policy);
    enum tutti_algorithm chosen = tutti_plan_choose(&call, &topology, &policy);
    printf("%s of %zu B of %s on %d ranks, %d on each node.\n\n%-18s %16s\n", tutti_collective_names[call.collective],
           blocks * call.count << tutti_type_log2(call.type), tutti_type_names[call.type], request->nranks,
           request->per_node, "Algorithm", "Modelled us");
    for (enum tutti_algorithm algorithm = 0; algorithm < TUTTI_ALGORITHM_COUNT; algorithm++)
        if (tutti_plan_fits(&call, &topology, algorithm))
            printf("%-18s %16.1f%s\n", tutti_algorithm_names[algorithm], tutti_plan_cost(&call, &topology, algorithm),
                   algorithm == chosen           ? "  chosen"
                   : candidates >> algorithm & 1 ? ""
                                                 : "  not allowed");
    int status = print_rounds(&call, &topology, request->rank, chosen);
    tutti_hosts_free(&topology.hosts);
    return status;
}

int plan_command(int argc, char **argv) {
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"per-node", required_argument, NULL, 'p'},
                                            {"size", required_argument, NULL, 's'},
                                            {"type", required_argument, NULL, 'd'},
                                            {"rank", required_argument, NULL, 'r'},
                                            {"gpu", no_argument, NULL, 'g'},
                                            {"gbits", required_argument, NULL, 'b'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct request request = {.collective = -1, .type = ncclFloat32, .per_node = 8, .size = 1 << 20};
    struct tutti_settings settings;
    for (int option; (option = next_option(argc, argv, options)) != OPTION_END;) {
        if (option == 'h')
            return puts(help) < 0;
        if (!take_option(option, &request))
            return EXIT_USAGE;
    }
    if (request.collective < 0 || !request.nranks)
        return usage_error("%s is missing", request.collective < 0 ? "the collective" : "--ranks");
    if (request.rank >= request.nranks)
        return usage_error("--rank %d is not below --ranks %d", request.rank, request.nranks);
    if (request.size > TUTTI_MAX_COUNT)
        return usage_error("--size is more than a call can have");
    if (request.per_node > request.nranks)
        request.per_node = request.nranks;
    if (tutti_settings_load(&settings))
        return library_error();
    int status = describe(&request, &settings);
    tutti_settings_free(&settings);
    return status;
}
