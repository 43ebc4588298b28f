/* `tutti tune` times the algorithms on a communicator, and fits the cost model to those times. */
#ifndef TUTTI_COMMAND_TUNE_H
#define TUTTI_COMMAND_TUNE_H

#include "core/comm/comm.h"

/* A case is a call, with each algorithm's time in microseconds. The time is 0 if the library would not choose it. */
struct tuning_case {
    struct tutti_call call;
    size_t bytes;
    double times[TUTTI_ALGORITHM_COUNT];
};

struct tuning {
    ncclComm_t comm;
    size_t largest;
    char *input, *output;
    struct tuning_case cases[64];
    int case_count;
};

/* All ranks call these (tune_measure.c), and get the same figures. The second sets comm's threshold for CMA, unless no
 * ranks share memory. */
ncclResult_t measure_algorithms(struct tuning *tuning);
ncclResult_t measure_pulling(struct tuning *tuning);

/* Fits the cost model's figures for the links that the cases used (tune_fit.c). */
void fit_links(const struct tuning *tuning, struct tutti_topology *topology);
enum tutti_algorithm fastest_algorithm(const struct tuning_case *measured);

#endif
