/* The `tutti` command: picks the subcommand. */
#include "core/util/terms.h"
#include "plugins/common/descriptor.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>
#include <unistd.h>

static const struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
    bool makes_calls; /* and expects each to be over when it returns */
} subcommands[] = {
    {"run", "start a program's ranks on this host", run_command, false},
    {"exec", "run a command with Tutti in place of its RCCL or NCCL", exec_command, false},
    {"status", "explain what a running job is waiting for", status_command, false},
    {"perf", "time and check a collective over a range of sizes", perf_command, true},
    {"stress", "look for ordering faults between GPUs with random calls", stress_command, true},
    {"bcast", "copy a file or a tree to every node of a job", bcast_command, true},
    {"tune", "fit the choice of algorithms to this machine", tune_command, true},
    {"plan", "show what a call would do on a described cluster", plan_command, false},
    {"info", "show the version, kernels, GPUs, networks and settings", info_command, false},
    {"check-net", "hold a network plugin to the rules of its ABI", check_net_command, false},
};

static void print_help(void) {
    puts("Usage: tutti SUBCOMMAND [ARGUMENT...]\n"
         "       tutti --version\n");
    for (size_t i = 0; i < TUTTI_LENGTH(subcommands); i++)
        printf("  %-11s%s\n", subcommands[i].name, subcommands[i].summary);
    puts("\n`tutti SUBCOMMAND --help` lists the options.");
}

static int run_subcommand(int argc, char **argv) {
    for (size_t i = 0; i < TUTTI_LENGTH(subcommands); i++) {
        if (strcmp(argv[0], subcommands[i].name) == 0) {
            name_subcommand(argv[0]);
            optind = 1;
            if (subcommands[i].makes_calls)
                setenv("NCCL_COMM_BLOCKING", "1", 1);
            return subcommands[i].run(argc, argv);
        }
    }
    return usage_error("unknown subcommand \"%s\"", argv[0]);
}

static int dispatch(int argc, char **argv) {
    enum { OPTION_VERSION = OPTION_LONG_ONLY };
    static const struct option options[] = {
        {"help", no_argument, NULL, 'h'}, {"version", no_argument, NULL, OPTION_VERSION}, {0}};
    switch (next_option(argc, argv, options)) {
    case 'h':
        print_help();
        return EXIT_SUCCESS;
    case OPTION_VERSION:
        puts("tutti " TUTTI_VERSION);
        return EXIT_SUCCESS;
    case OPTION_WORD:
        return run_subcommand(argc - 1, argv + 1);
    case OPTION_END:
        return usage_error("a subcommand is missing");
    default:
        return EXIT_USAGE;
    }
}

int main(int argc, char **argv) {
    tutti_fd_reserve_standard();
    /* One write per line keeps the messages of several ranks apart. */
    setvbuf(stderr, NULL, _IOLBF, 0);
    return finish_output(dispatch(argc, argv));
}
