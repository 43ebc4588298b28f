/* What every network must pass. The environment chooses the plugin, and sends everything through it. */
#ifndef TUTTI_TESTS_NETWORK_TRIALS_H
#define TUTTI_TESTS_NETWORK_TRIALS_H

#include "tests/support/job.h"

/* Sets that environment. */
void use_network(const char *plugin, const char *name);

/* `tutti perf` on 3 ranks: every collective, type and operator at a small size, and every collective at a large one. */
void assert_matrix_passes(size_t large);
/* `tutti check-net` with these arguments. Gives its report. */
const char *assert_conforms(const char *arguments);

/* Bodies for 2 ranks. The first moves a buffer that is unmapped, and mapped again at its address, between calls. The
 * second loses rank 1, and unmaps the buffers of the call that fails. */
void send_from_remapped_memory(struct rank *self);
void lose_a_peer(struct rank *self);
/* Also for two ranks. The first makes one-sided calls. */
void put_to_each_other(struct rank *self);
void disagree_on_the_count(struct rank *self);

#endif
