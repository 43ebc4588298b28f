/* For running under an emulator. Lists the CPU's kernel sets, and with a seed checks the one that the library picks. */
#include "tests/support/kernel_check.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    static kernel_check *const checks[] = {check_every_count,     check_every_input_count,  check_partial_results,
                                           check_float_modes,     check_every_narrow_value, check_rounding_ties,
                                           check_extreme_averages};
    for (int i = 0; tutti_cpu_kernels_at(i); i++)
        printf("%s\n", tutti_cpu_kernels_at(i)->name);
    if (argc < 2)
        return EXIT_SUCCESS;
    const struct tutti_cpu_kernels *picked = tutti_cpu_kernels_at(0);
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++)
        if (!checks[i](picked, strtoull(argv[1], NULL, 0)))
            return EXIT_FAILURE;
    printf("%s matches the reference\n", picked->name);
    return EXIT_SUCCESS;
}
