/* `tutti info`: what a communicator made here would find. */
#include "tools/tutti/info.h"

#include "core/host/backend.h"
#include "tools/tutti/arguments.h"
#include "tools/tutti/commands.h"
#include "tools/tutti/output.h"

#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

static const char help[] = "Usage: tutti info [--settings-table]\n"
                           "\n"
                           "Shows the version, the CPU kernels, the GPUs, each network plugin with its devices or the\n"
                           "reason it has none, and the settings in force.\n"
                           "\n"
                           "      --settings-table  list every setting as a Markdown table instead\n"
                           "  -h, --help            show this text\n"
                           "\n"
                           "The exit status is 1 if a setting is not valid, or leaves no kernels or network to use.";

static bool print_cpu_kernels(const struct tutti_settings *settings) {
    const struct tutti_cpu_kernels *in_use = tutti_choose_cpu_kernels(settings), *kernels;
    puts("\nCPU kernels");
    for (int i = 0; (kernels = tutti_cpu_kernels_at(i)); i++)
        printf("  %s%s\n", kernels->name, kernels == in_use ? " (in use)" : "");
    if (!in_use)
        complain("TUTTI_CPU_KERNELS=%s names kernels that this CPU cannot run",
                 tutti_cpu_kernel_choices[settings->cpu_kernels]);
    return in_use != NULL;
}

static int print_info(void) {
    /* By lines, so that what a plugin prints, or its crash, comes at its own place. */
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("Tutti " TUTTI_VERSION ", with the API of RCCL %d.%d.%d\n", NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
    struct tutti_settings settings;
    if (tutti_settings_load(&settings) != ncclSuccess)
        return library_error();
    int status = print_cpu_kernels(&settings) ? EXIT_SUCCESS : EXIT_FAILURE;
    print_gpus(&settings);
    if (print_networks(&settings) != ncclSuccess)
        status = library_error();
    print_settings(&settings);
    tutti_settings_free(&settings);
    return status;
}

int info_command(int argc, char **argv) {
    enum { OPTION_TABLE = OPTION_LONG_ONLY };
    static const struct option options[] = {
        {"settings-table", no_argument, NULL, OPTION_TABLE}, {"help", no_argument, NULL, 'h'}, {0}};
    bool wants_table = false;
    for (int option; (option = next_option(argc, argv, options)) != OPTION_END;) {
        if (option == 'h') {
            puts(help);
            return EXIT_SUCCESS;
        }
        if (option != OPTION_TABLE)
            return option == OPTION_WORD ? usage_error("unexpected \"%s\"", optarg) : EXIT_USAGE;
        wants_table = true;
    }
    if (optind < argc)
        return usage_error("unexpected \"%s\"", argv[optind]);
    if (!wants_table)
        return print_info();
    print_settings_table();
    return EXIT_SUCCESS;
}
