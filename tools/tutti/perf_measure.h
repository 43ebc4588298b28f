/* Times and checks the call that the workers' benches describe, at one size. All workers measure together. */
#ifndef TUTTI_COMMAND_PERF_MEASURE_H
#define TUTTI_COMMAND_PERF_MEASURE_H

#include "tools/tutti/perf_worker.h"

ncclResult_t measure(struct worker *worker, size_t bytes, bool in_place, struct measurement *measurement);

#endif
