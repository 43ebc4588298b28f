/* `tutti tune`: its options, its table and its file. */
#include "tools/tutti/tune.h"

#include "plugins/common/descriptor.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <tutti.h>
#include <unistd.h>

static const char help[] =
    "Usage: tutti tune [OPTION...]\n"
    "\n"
    "Times every algorithm on host buffers, and fits the cost model's figures to this machine. Start\n"
    "it on at least two ranks, placed as the real job's are: tutti run -n 8 -- tutti tune -o FILE.\n"
    "Then set TUTTI_TUNING_FILE=FILE for all ranks.\n"
    "\n"
    "  -o, --output FILE     where rank 0 writes the settings; without it they are only shown\n"
    "  -e, --largest BYTES   the largest call, from 1K to 1G (4M)\n"
    "  -h, --help            show this text";

static struct tutti_link_settings to_settings(struct tutti_link_figures link) {
    return (struct tutti_link_settings){(int)lround(link.round * 1e3), (int)lround(link.message * 1e3),
                                        (int)lround(1 / link.byte)};
}

static void print_table(const struct tuning *tuning, const struct tutti_topology *topology) {
    int near = 0;
    printf("%-14s %10s  %-18s %12s %12s  %-18s %s\n", "Collective", "Bytes", "Pick", "Modelled us", "Measured us",
           "Fastest", "Pick/fastest");
    for (const struct tuning_case *measured = tuning->cases; measured < tuning->cases + tuning->case_count;
         measured++) {
        enum tutti_algorithm pick = tutti_plan_choose(&measured->call, topology, &tuning->comm->host->plans.policy),
                             best = fastest_algorithm(measured);
        double ratio = measured->times[pick] / measured->times[best];
        printf("%-14s %10zu  %-18s %12.2f %12.2f  %-18s %.2f\n", tutti_collective_names[measured->call.collective],
               measured->bytes, tutti_algorithm_names[pick], tutti_plan_cost(&measured->call, topology, pick),
               measured->times[pick], tutti_algorithm_names[best], ratio);
        near += ratio <= 1.1;
    }
    printf("\nThe pick is within 10%% of the fastest in %d of %d cases.\n\n", near, tuning->case_count);
}

static void write_settings(FILE *file, ncclComm_t comm) {
    const struct tutti_settings *settings = &comm->settings;
    fprintf(file, "# From `tutti tune` on %d ranks.\n", comm->nranks);
    for (int net = 0; net < 2; net++) {
        const struct tutti_link_settings *link = net ? &settings->net_link : &settings->shm_link;
        const char *name = net ? "NET" : "SHM";
        fprintf(file, "TUTTI_%s_ROUND_NS=%d\nTUTTI_%s_MESSAGE_NS=%d\nTUTTI_%s_MB_PER_S=%d\n", name, link->round_ns,
                name, link->message_ns, name, link->megabytes_per_second);
    }
    fprintf(file, "TUTTI_PULL_FROM=%d\nTUTTI_PULL_EXCHANGE_FROM=%d\n", settings->pull_from,
            settings->pull_exchange_from);
}

/* A failure leaves the old file whole. */
static bool save(const char *path, ncclComm_t comm) {
    char draft[PATH_MAX + 16];
    struct stat old;
    bool is_special = lstat(path, &old) == 0 && !S_ISREG(old.st_mode);
    snprintf(draft, sizeof draft, is_special ? "%s" : "%s.%d", path, getpid());
    FILE *file = fopen(draft, is_special ? "we" : "wxe");
    if (file)
        write_settings(file, comm);
    bool is_written = file && fflush(file) == 0 && !ferror(file) && (fsync(fileno(file)) == 0 || errno == EINVAL);
    if (file && fclose(file) == 0 && is_written && (is_special || rename(draft, path) == 0))
        return true;
    complain("cannot write %s: %s", path, tutti_errno_text(errno));
    if (file && !is_special)
        unlink(draft);
    return false;
}

static int fit_and_report(struct tuning *tuning, struct tutti_topology topology, const char *path) {
    ncclComm_t comm = tuning->comm;
    fit_links(tuning, &topology);
    comm->settings.shm_link = to_settings(topology.shared_memory);
    comm->settings.net_link = to_settings(topology.network);
    topology.shared_memory = tutti_link_figures_from(&comm->settings.shm_link);
    topology.network = tutti_link_figures_from(&comm->settings.net_link);
    print_table(tuning, &topology);
    write_settings(stdout, comm);
    /* Before another rank's failure has the launcher end this one. */
    flush_output();
    return !path || save(path, comm) ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int tune(struct tuning *tuning, const char *path) {
    ncclComm_t comm = tuning->comm;
    struct tutti_topology topology = comm->host->plans.topology;
    topology.prices_the_wire = false; /* the fitted figures are those of whole calls */
    if (comm->nranks < 2)
        return usage_error("it needs at least two ranks: start it with `tutti run -n N --`");
    if (!(tuning->input = malloc(2 * tuning->largest))) {
        complain("out of memory for two buffers of %zu bytes", tuning->largest);
        return EXIT_FAILURE;
    }
    tuning->output = (char *)memset(tuning->input, 1, 2 * tuning->largest) + tuning->largest;
    if (measure_pulling(tuning) || measure_algorithms(tuning))
        return library_error();
    int status = comm->rank ? EXIT_SUCCESS : fit_and_report(tuning, topology, path);
    return ncclBcast(&status, 1, ncclInt32, 0, comm, NULL) ? library_error() : status;
}

int tune_command(int argc, char **argv) {
    static const struct option options[] = {{"output", required_argument, NULL, 'o'},
                                            {"largest", required_argument, NULL, 'e'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct tuning tuning = {.largest = 4 << 20};
    const char *path = NULL;
    for (int option; (option = next_option(argc, argv, options)) != OPTION_END;) {
        if (option == 'h')
            return puts(help) < 0;
        if (option == 'o')
            path = optarg;
        else if (option == OPTION_WORD)
            return usage_error("unexpected \"%s\"", optarg);
        else if (option != 'e' || !parse_size("--largest", optarg, 1024, &tuning.largest))
            return EXIT_USAGE;
    }
    if (optind < argc)
        return usage_error("unexpected \"%s\"", argv[optind]);
    if (tuning.largest > 1 << 30)
        return usage_error("--largest is over 1G");
    if (tuttiCommInitFromEnv(&tuning.comm))
        return library_error();
    int status = tune(&tuning, path);
    if (ncclCommDestroy(tuning.comm) && !status)
        status = library_error();
    free(tuning.input);
    return status;
}
