#include "tools/tutti/perf_options.h"

#include "core/util/terms.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/output.h"

#include <string.h>
#include <strings.h>

enum { DEFAULT_MIN_BYTES = 8, DEFAULT_MAX_BYTES = 32 << 20, DEFAULT_STEP_BYTES = 1 << 20 };
enum { OPTION_JSON = OPTION_LONG_ONLY, OPTION_MAPPED, OPTION_DEVICE, OPTION_GRAPH, OPTION_REGISTER, OPTION_LIBRARY };
#define NO_SIZE SIZE_MAX

#define AT(member) offsetof(struct perf_options, member)

static const struct number_option {
    const char *name;
    int letter;
    size_t offset;
    int minimum, maximum;
} number_options[] = {
    {"nthreads", 't', AT(threads), 1, PERF_MAX_THREADS},
    {"ngpus", 'g', AT(ranks_per_thread), 1, PERF_MAX_GPUS},
    {"stepfactor", 'f', AT(step_factor), 0, INT_MAX},
    {"iters", 'n', AT(iterations), 1, INT_MAX},
    {"agg_iters", 'm', AT(calls_per_iteration), 1, INT_MAX},
    {"warmup_iters", 'w', AT(warmups), 0, INT_MAX},
    {"check", 'c', AT(checks), 0, INT_MAX},
    {"run_cycles", 'N', AT(cycles), 0, INT_MAX},
    {"stress_cycles", 's', AT(cycles), 0, INT_MAX},
    {"average", 'a', AT(average), 0, LONGEST_TIME},
    {"blocking", 'z', AT(waiting), 0, WAIT_AND_UNTIMED_BARRIER},
    {"stream_null", 'y', AT(null_stream), 0, 1},
    {"timeout", 'T', AT(timeout), 0, INT_MAX},
    {"cudagraph", 'G', AT(graph_launches), 0, INT_MAX},
    {"local_register", 'R', AT(registration), 0, SYMMETRIC},
    {"cta_policy", 'x', AT(cta_policy), 0, NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO},
    {"unalign", 'u', AT(first_element), 0, INT_MAX},
    {"out_of_place", 'O', AT(placement), 0, ONLY_OUT_OF_PLACE},
    {"delay_inout_place", 'q', AT(delay), 0, INT_MAX},
    {"rotating_tensor", 'E', AT(rotates), 0, 1},
    {"report_cputime", 'C', AT(reports_cpu_time), 0, 1},
    {"report_timestamps", 'S', AT(reports_timestamps), 0, 1},
    {"memory", 'M', AT(reports_memory), 0, 1},
    {"memory_report", 'M', AT(reports_memory), 0, 1},
    {"output_algo_proto_channels", 'A', AT(reports_algorithm), 0, 1},
    {"per_iter_timing", 'I', AT(times_iterations), 0, 1},
    {"per_iter_skip", 'K', AT(skipped_iterations), 0, INT_MAX},
    {"device_implementation", 'D', AT(device_implementation), 0, INT_MAX},
    {"cache_flush", 'F', AT(flushes_cache), 0, INT_MAX},
    {"parallel_init", 'p', AT(without_effect), 0, 1},
    {"device_cta_count", 'V', AT(without_effect), 0, INT_MAX},
};

static const struct option other_options[] = {
    {"minbytes", required_argument, NULL, 'b'},
    {"maxbytes", required_argument, NULL, 'e'},
    {"stepbytes", required_argument, NULL, 'i'},
    {"datatype", required_argument, NULL, 'd'},
    {"op", required_argument, NULL, 'o'},
    {"root", required_argument, NULL, 'r'},
    {"memory_type", required_argument, NULL, 'Y'},
    {"cumask", required_argument, NULL, 'U'},
    {"output_file", required_argument, NULL, 'J'},
    {"rccl_output_file", required_argument, NULL, 'X'},
    {"rccl_output_format", required_argument, NULL, 'Z'},
    {"output_format", required_argument, NULL, 'Z'},
    {"device", required_argument, NULL, OPTION_DEVICE},
    {"graph", no_argument, NULL, OPTION_GRAPH},
    {"register", no_argument, NULL, OPTION_REGISTER},
    {"library", required_argument, NULL, OPTION_LIBRARY},
    {"json", no_argument, NULL, OPTION_JSON},
    {"mapped", no_argument, NULL, OPTION_MAPPED},
    {"help", no_argument, NULL, 'h'},
};

/* Underscores do not count, so that all_reduce is AllReduce. */
static bool parse_name(const char *what, const char *text, const char *const *names, int count, const char *or_else,
                       int *choice) {
    char word[32] = "", list[TUTTI_MESSAGE_BYTES] = "";
    for (const char *at = text; *at; at++)
        if (*at != '_')
            tutti_append(word, sizeof word, "%c", *at);
    *choice = tutti_find_name(names, count, word, strlen(word));
    if (*choice >= 0)
        return true;
    for (int i = 0; i < count; i++)
        tutti_append(list, sizeof list, "%s%s", i ? ", " : "", names[i]);
    usage_error("unknown %s \"%s\": it is one of %s%s", what, text, list, or_else);
    return false;
}

#define PARSE_ONE_OF(what, text, choice, ...)                                                                          \
    parse_name(what, text, (const char *[]){__VA_ARGS__}, TUTTI_LENGTH(((const char *[]){__VA_ARGS__})), "", choice)

static bool parse_choice(const char *what, const char *text, const char *const *names, int count, int *choice) {
    *choice = PERF_ALL;
    return strcasecmp(text, "all") == 0 || parse_name(what, text, names, count, " or all", choice);
}

static bool parse_collectives(const char *text, unsigned *collectives) {
    if (*collectives) {
        usage_error("unexpected \"%s\" after the collective", text);
        return false;
    }
    /* nccl-tests' programs have names such as build/all_reduce_perf and all_reduce_perf_mpi. */
    text = basename(text);
    do {
        char name[TUTTI_MESSAGE_BYTES];
        int choice, length = (int)strcspn(text, ",");
        snprintf(name, sizeof name, "%.*s", length, text);
        char *suffix = strstr(name, "_perf");
        if (suffix)
            *suffix = '\0';
        if (!parse_choice("collective", name, tutti_collective_names, TUTTI_COLLECTIVE_COUNT, &choice))
            return false;
        *collectives |= choice == PERF_ALL ? ~0u : 1u << choice;
        text += length;
    } while (*text++);
    return true;
}

static bool parse_type(const char *text, int *type) {
    /* These are rccl-tests' spellings. */
    text = strcasecmp(text, "fp8_e4m3") == 0 ? "f8e4m3" : strcasecmp(text, "fp8_e5m2") == 0 ? "f8e5m2" : text;
    return parse_choice("type", text, tutti_type_names, ncclNumTypes, type);
}

static bool parse_root(const char *text, int *root) {
    *root = PERF_ALL;
    return strcasecmp(text, "all") == 0 || parse_number("-r", text, PERF_ALL, TUTTI_MAX_RANKS - 1, root);
}

static bool parse_file(const char *option, const char *text, const char **file) {
    *file = text;
    if (!*text)
        usage_error("%s takes a file's name or path, not \"\"", option);
    return *text;
}

/* Older versions of rccl-tests have other meanings for three letters, which their values tell apart. */
static int todays_letter(int option, const char *text) {
    if (option == 'u' && strchr(text, ','))
        return 'U';
    if ((option == 'y' || option == 'x') && text[strspn(text, "0123456789")])
        return option == 'y' ? 'Y' : 'X';
    return option;
}

static bool take_number(int letter, const char *text, struct perf_options *options) {
    for (const struct number_option *option = number_options; option < number_options + TUTTI_LENGTH(number_options);
         option++)
        if (option->letter == letter)
            return parse_number((char[]){'-', (char)letter, '\0'}, text, option->minimum, option->maximum,
                                (int *)((char *)options + option->offset));
    return false;
}

static bool take_option(int option, const char *text, struct perf_options *options) {
    options->prefers_gpu |= option == 'g';
    switch (option) {
    case OPTION_WORD:
        return parse_collectives(text, &options->collectives);
    case 'b':
        return parse_size("-b", text, 0, &options->min_bytes);
    case 'e':
        return parse_size("-e", text, 0, &options->max_bytes);
    case 'i':
        return parse_size("-i", text, 1, &options->step_bytes);
    case 'd':
        return parse_type(text, &options->type);
    case 'o':
        return parse_choice("operator", text, tutti_op_names, TUTTI_LENGTH(tutti_op_names), &options->op);
    case 'r':
        return parse_root(text, &options->root);
    case 'Y':
        return PARSE_ONE_OF("memory type", text, &options->memory, "coarse", "fine", "host", "managed");
    case 'Z':
        return PARSE_ONE_OF("format", text, &options->output_format, "csv", "json");
    case OPTION_DEVICE:
        return PARSE_ONE_OF("device", text, &options->device, "host", "gpu");
    case 'J':
        return parse_file("-J", text, &options->json_file);
    case 'X':
        return parse_file("-X", text, &options->output_file);
    case OPTION_LIBRARY:
        return parse_file("--library", text, &options->library);
    case OPTION_GRAPH:
        return take_number('G', "1", options);
    case OPTION_REGISTER:
        return take_number('R', "1", options);
    case OPTION_JSON:
    case OPTION_MAPPED:
    case 'h':
    case 'U': /* rccl-tests reads the mask, and does not use it either */
        options->json |= option == OPTION_JSON;
        options->mapped |= option == OPTION_MAPPED;
        options->help |= option == 'h';
        return true;
    default:
        return take_number(option, text, options);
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
    if (options->step_factor == PERF_UNSET)
        options->step_factor = options->step_bytes ? 1 : 2;
    if (!options->step_factor)
        options->step_factor = 1;
    if (!options->step_bytes)
        options->step_bytes = DEFAULT_STEP_BYTES;
    return true;
}

static bool needs_gpu(const struct perf_options *options) {
    return options->graph_launches || options->null_stream || options->memory != PERF_UNSET;
}

static void settle_device(struct perf_options *options) {
    options->on_gpu = options->device == PERF_UNSET ? needs_gpu(options) : options->device == ON_GPU;
    options->prefers_gpu &= options->device == PERF_UNSET && !options->mapped;
}

static const char *find_clash(const struct perf_options *options) {
    if (options->device_implementation)
        return "-D takes only 0: Tutti has no device-side API";
    if (options->on_gpu && options->mapped)
        return "--mapped is for --device host";
    if (!options->on_gpu && needs_gpu(options))
        return "-G, --graph, -y and -Y are for --device gpu";
    if (!options->on_gpu && options->library)
        return "--library is for --device gpu";
    if (options->graph_launches && (options->waiting || options->times_iterations || options->null_stream))
        return "a graph cannot capture what -z, -I or -y asks for: leave out either that or -G";
    if (options->registration == SYMMETRIC && options->memory > COARSE_MEMORY)
        return "-R 2 takes its buffers from ncclMemAlloc, so -Y cannot choose their type";
    if (options->times_iterations && options->skipped_iterations >= options->iterations)
        return "-K leaves no iteration: it must be less than -n";
    if (options->output_file && options->output_format == PERF_UNSET)
        return "-X needs a format: add -Z csv or -Z json";
    return NULL;
}

static bool take_options(int argc, char **argv, struct perf_options *options) {
    struct option table[TUTTI_LENGTH(other_options) + TUTTI_LENGTH(number_options) + 1] = {0};
    struct option *more = mempcpy(table, other_options, sizeof other_options);
    for (size_t i = 0; i < TUTTI_LENGTH(number_options); i++)
        more[i] = (struct option){number_options[i].name, required_argument, NULL, number_options[i].letter};
    for (int option; (option = next_option(argc, argv, table)) != OPTION_END;)
        if (!take_option(todays_letter(option, optarg), optarg, options))
            return false;
    /* What follows `--`. */
    for (int i = optind; i < argc; i++)
        if (!parse_collectives(argv[i], &options->collectives))
            return false;
    return true;
}

bool parse_perf_options(int argc, char **argv, struct perf_options *options) {
    *options = (struct perf_options){.type = ncclFloat32,
                                     .op = ncclSum,
                                     .min_bytes = NO_SIZE,
                                     .max_bytes = NO_SIZE,
                                     .step_factor = PERF_UNSET,
                                     .threads = 1,
                                     .ranks_per_thread = 1,
                                     .iterations = 20,
                                     .calls_per_iteration = 1,
                                     .warmups = 5,
                                     .checks = 1,
                                     .cycles = 1,
                                     .average = MEAN_TIME,
                                     .memory = PERF_UNSET,
                                     .placement = PERF_UNSET,
                                     .cta_policy = PERF_UNSET,
                                     .device = PERF_UNSET,
                                     .output_format = PERF_UNSET};
    if (!take_options(argc, argv, options))
        return false;
    settle_device(options);
    const char *mistake = options->collectives || options->help
                              ? find_clash(options)
                              : "the collective is missing: give one such as all_reduce, or all";
    if (mistake)
        usage_error("%s", mistake);
    return !mistake && settle_sizes(options);
}

size_t next_size(const struct perf_options *options, size_t bytes) {
    size_t next;
    if (options->step_factor == 1)
        return bytes + options->step_bytes;
    return __builtin_mul_overflow(bytes, options->step_factor, &next) ? SIZE_MAX : tutti_max(next, 1);
}
