/* The variables that nccl-tests reads, as part of a command line of `tutti perf`. */
#ifndef TUTTI_COMMAND_PERF_VARIABLES_H
#define TUTTI_COMMAND_PERF_VARIABLES_H

#include <stdbool.h>

struct perf_variables {
    char split; /* '&', '|', '%' or '/', or 0 if all processes form one group */
    unsigned long operand;
    int first_gpu;              /* or -1 */
    double least_bus_bandwidth; /* in GB/s, or 0 */
};

/* Returns false after printing a usage error. */
bool read_perf_variables(struct perf_variables *variables);
/* The processes of one color form a group, which runs the collective apart from the others. */
unsigned long color_of(const struct perf_variables *variables, int process);

#endif
