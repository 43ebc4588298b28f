/* Runs a round of `tutti stress` on one rank, and checks every output.
 *
 * The data of all passes is uploaded first, into a store. The stream then copies a pass's data to the arena, makes the
 * calls and copies the arena back, for each pass in turn, and the host waits only after the last. So a call that ends
 * before its output is written, or before its peers have read its input, gives a wrong value. */
#ifndef TUTTI_COMMAND_STRESS_RUN_H
#define TUTTI_COMMAND_STRESS_RUN_H

#include "tools/tutti/perf_bench.h"
#include "tools/tutti/stress_round.h"

struct stress {
    /* Its first GPU buffer is the store. The second has two arenas, of which the second is registered. */
    struct bench bench;
    struct round_request request;
    struct round round;
    uint64_t rounds; /* with this one */
    uint64_t calls;  /* before this round */
    struct sample *samples[ncclNumTypes][ncclNumOps];
};

/* The bench must have joined, and its options' max_bytes must be two arenas. Call unequip_stress even after a failure.
 */
ncclResult_t equip_stress(struct stress *stress);
void unequip_stress(struct stress *stress);

/* All ranks call it together. It counts this rank's wrong elements, and prints the first of them. */
ncclResult_t run_round(struct stress *stress, uint64_t *wrong);

#endif
