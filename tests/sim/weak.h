/* The weak mode (control.h), as the simulator's other parts see it. The kernels' side is in lane.h. */
#ifndef TUTTI_TESTS_SIM_WEAK_H
#define TUTTI_TESTS_SIM_WEAK_H

#include <stdbool.h>

/* Turns the mode on. `dropped_fence` may be null. */
void weak_start(const char *dropped_fence);

/* A compute unit calls these for its block. The first sets sim_lane.is_weak, without which the rest are not called. */
void weak_begin_block(void);
void weak_pass_barrier(unsigned threads);
/* Drains some posts. Returns true if the block may have dozed only because of a stale poll. */
bool weak_doze(void);
void weak_end_block(void);

#endif
