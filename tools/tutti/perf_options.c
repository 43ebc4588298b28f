#include "tools/tutti/perf_options.h"

#include "core/util/terms.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/output.h"

#include <string.h>
#include <strings.h>

enum { DEFAULT_MIN_BYTES = 8, DEFAULT_MAX_BYTES = 32 << 20, DEFAULT_STEP_BYTES = 1 << 20 };
enum { OPTION_JSON = OPTION_LONG_ONLY, OPTION_MAPPED, OPTION_DEVICE, OPTION_GRAPH, OPTION_REGISTER, OPTION_LIBRARY };
#define NO_SIZE SIZE_MAX

const char perf_help[] =
    "Usage: tutti perf COLLECTIVE [OPTION...]\n"
    "\n"
    "Times and checks a collective over a range of sizes. Start one copy per rank, as in\n"
    "`tutti run -n 4 -- tutti perf all_reduce`. COLLECTIVE is all_reduce, reduce, reduce_scatter,\n"
    "all_gather, broadcast, gather, scatter, alltoall, alltoallv, sendrecv, a comma list of\n"
    "these, or all.\n"
    "\n"
    "  -b, --minbytes SIZE    the first size (8); K, M and G are powers of 1024\n"
    "  -e, --maxbytes SIZE    the largest size (32M)\n"
    "  -f, --stepfactor N     multiply the size by N (2)\n"
    "  -i, --stepbytes SIZE   add SIZE instead\n"
    "  -d, --datatype TYPE    int8, uint8, int32, uint32, int64, uint64, half, float, double,\n"
    "                         bfloat16, f8e4m3, f8e5m2 or all (float)\n"
    "  -o, --op OPERATOR      sum, prod, max, min, avg, mulsum or all (sum)\n"
    "  -r, --root RANK        a rank, or all (0)\n"
    "  -n, --iters N          timed calls (20)\n"
    "  -w, --warmup_iters N   untimed calls before them (5)\n"
    "  -c, --check N          checked calls after them, each on new data (1)\n"
    "  -t, --nthreads N       run a job of N ranks in this one process\n"
    "  -g, --ngpus 1          ranks per thread\n"
    "      --device DEVICE    where the buffers are: host or gpu (host). Ranks take the GPUs in turn\n"
    "      --graph            on a GPU, capture the calls in a graph and launch that\n"
    "      --mapped           on the host, take the buffers from tuttiMemAllocHost\n"
    "      --register         pass the buffers to ncclCommRegister\n"
    "      --library FILE     on a GPU, drive this RCCL or NCCL in place of Tutti\n"
    "      --json             print JSON in place of the table\n"
    "  -h, --help             show this text\n"
    "\n"
    "The exit status is 1 if an element is wrong or a call fails.";

static bool parse_choice(const char *what, const char *text, const char *const *names, int count, int *choice) {
    /* Underscores do not count, so that all_reduce is AllReduce. */
    char word[32] = "", list[TUTTI_MESSAGE_BYTES] = "";
    for (const char *at = text; *at; at++)
        if (*at != '_')
            tutti_append(word, sizeof word, "%c", *at);
    bool all = strcasecmp(text, "all") == 0;
    *choice = all ? PERF_ALL : tutti_find_name(names, count, word, strlen(word));
    if (all || *choice >= 0)
        return true;
    for (int i = 0; i < count; i++)
        tutti_append(list, sizeof list, "%s%s", i ? ", " : "", names[i]);
    usage_error("unknown %s \"%s\": it is one of %s or all", what, text, list);
    return false;
}

static bool parse_collectives(const char *text, unsigned *collectives) {
    if (*collectives) {
        usage_error("unexpected \"%s\" after the collective", text);
        return false;
    }
    do {
        char name[TUTTI_MESSAGE_BYTES];
        int choice, length = (int)strcspn(text, ",");
        snprintf(name, sizeof name, "%.*s", length, text);
        if (!parse_choice("collective", name, tutti_collective_names, TUTTI_COLLECTIVE_COUNT, &choice))
            return false;
        *collectives |= choice == PERF_ALL ? ~0u : 1u << choice;
        text += length;
    } while (*text++);
    return true;
}

static bool parse_root(const char *text, int *root) {
    *root = PERF_ALL;
    return strcasecmp(text, "all") == 0 || parse_number("-r", text, 0, TUTTI_MAX_RANKS - 1, root);
}

/* Scripts written for nccl-tests nearly all say `-g 1`. */
static bool parse_ranks_per_process(const char *text) {
    if (strcmp(text, "1") == 0)
        return true;
    usage_error("-g takes only 1, not \"%s\": each thread is one rank, and -t N or `tutti run -n N` starts more", text);
    return false;
}

static bool parse_device(const char *text, bool *on_gpu) {
    *on_gpu = strcasecmp(text, "gpu") == 0;
    if (*on_gpu || strcasecmp(text, "host") == 0)
        return true;
    usage_error("unknown device \"%s\": it is host or gpu", text);
    return false;
}

static bool go_together(const struct perf_options *options) {
    const char *clash = options->on_gpu && options->mapped     ? "--mapped is for --device host"
                        : !options->on_gpu && options->graph   ? "--graph is for --device gpu"
                        : !options->on_gpu && options->library ? "--library is for --device gpu"
                        : options->threads > 1 && options->library
                            ? "--library needs a process for each rank: use `tutti run`, not -t"
                            : NULL;
    if (clash)
        usage_error("%s", clash);
    return !clash;
}

static bool take_option(int option, const char *text, struct perf_options *options) {
    switch (option) {
    case OPTION_WORD:
        return parse_collectives(text, &options->collectives);
    case 'b':
        return parse_size("-b", text, 0, &options->min_bytes);
    case 'e':
        return parse_size("-e", text, 0, &options->max_bytes);
    case 'i':
        return parse_size("-i", text, 1, &options->step_bytes);
    case 'f':
        return parse_number("-f", text, 1, INT_MAX, &options->step_factor);
    case 'd':
        return parse_choice("type", text, tutti_type_names, ncclNumTypes, &options->type);
    case 'o':
        return parse_choice("operator", text, tutti_op_names, TUTTI_LENGTH(tutti_op_names), &options->op);
    case 'r':
        return parse_root(text, &options->root);
    case 'n':
        return parse_number("-n", text, 1, INT_MAX, &options->iterations);
    case 'w':
        return parse_number("-w", text, 0, INT_MAX, &options->warmups);
    case 'c':
        return parse_number("-c", text, 0, INT_MAX, &options->checks);
    case 'g':
        return parse_ranks_per_process(text);
    case 't':
        return parse_number("-t", text, 1, PERF_MAX_THREADS, &options->threads);
    case OPTION_DEVICE:
        return parse_device(text, &options->on_gpu);
    case OPTION_LIBRARY:
        options->library = text;
        if (!*text)
            usage_error("--library takes a file's name or path, not \"\"");
        return *text;
    default:
        options->graph |= option == OPTION_GRAPH;
        options->registers |= option == OPTION_REGISTER;
        options->json |= option == OPTION_JSON;
        options->mapped |= option == OPTION_MAPPED;
        options->help |= option == 'h';
        return option != OPTION_BAD;
    }
}

/* A default gives way to the end that was given. */
static bool settle_sizes(struct perf_options *options) {
    if (options->min_bytes == NO_SIZE)
        options->min_bytes = tutti_min(DEFAULT_MIN_BYTES, options->max_bytes);
    if (options->max_bytes == NO_SIZE)
        options->max_bytes = tutti_max(DEFAULT_MAX_BYTES, options->min_bytes);
    if (options->min_bytes > options->max_bytes) {
        usage_error("-b (%zu bytes) is larger than -e (%zu bytes)", options->min_bytes, options->max_bytes);
        return false;
    }
    if (options->step_bytes && options->step_factor > 1) {
        usage_error("-f and -i both set the step between sizes: give one");
        return false;
    }
    if (!options->step_factor)
        options->step_factor = options->step_bytes ? 1 : 2;
    if (!options->step_bytes)
        options->step_bytes = DEFAULT_STEP_BYTES;
    return true;
}

bool parse_perf_options(int argc, char **argv, struct perf_options *options) {
    static const struct option table[] = {{"minbytes", required_argument, NULL, 'b'},
                                          {"maxbytes", required_argument, NULL, 'e'},
                                          {"stepfactor", required_argument, NULL, 'f'},
                                          {"stepbytes", required_argument, NULL, 'i'},
                                          {"datatype", required_argument, NULL, 'd'},
                                          {"op", required_argument, NULL, 'o'},
                                          {"root", required_argument, NULL, 'r'},
                                          {"iters", required_argument, NULL, 'n'},
                                          {"warmup_iters", required_argument, NULL, 'w'},
                                          {"check", required_argument, NULL, 'c'},
                                          {"ngpus", required_argument, NULL, 'g'},
                                          {"nthreads", required_argument, NULL, 't'},
                                          {"device", required_argument, NULL, OPTION_DEVICE},
                                          {"graph", no_argument, NULL, OPTION_GRAPH},
                                          {"register", no_argument, NULL, OPTION_REGISTER},
                                          {"library", required_argument, NULL, OPTION_LIBRARY},
                                          {"json", no_argument, NULL, OPTION_JSON},
                                          {"mapped", no_argument, NULL, OPTION_MAPPED},
                                          {"help", no_argument, NULL, 'h'},
                                          {0}};
    *options = (struct perf_options){.type = ncclFloat32,
                                     .op = ncclSum,
                                     .min_bytes = NO_SIZE,
                                     .max_bytes = NO_SIZE,
                                     .threads = 1,
                                     .iterations = 20,
                                     .warmups = 5,
                                     .checks = 1};
    for (int option; (option = next_option(argc, argv, table)) != OPTION_END;)
        if (!take_option(option, optarg, options))
            return false;
    /* What follows `--`. */
    for (int i = optind; i < argc; i++)
        if (!parse_collectives(argv[i], &options->collectives))
            return false;
    if (options->collectives || options->help)
        return settle_sizes(options) && go_together(options);
    usage_error("the collective is missing: give one such as all_reduce, or all");
    return false;
}

size_t next_size(const struct perf_options *options, size_t bytes) {
    size_t next;
    if (options->step_factor == 1)
        return bytes + options->step_bytes;
    return __builtin_mul_overflow(bytes, options->step_factor, &next) ? SIZE_MAX : tutti_max(next, 1);
}
