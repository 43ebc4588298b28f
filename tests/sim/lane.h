/* What the kernel's threads see of the simulator. A block is a thread of the process, and its threads are fibers. */
#ifndef TUTTI_TESTS_SIM_LANE_H
#define TUTTI_TESTS_SIM_LANE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Device memory has addresses in a span that nothing can touch. Each device has a view of it that holds its share. */
#define SIM_SPAN ((uintptr_t)1 << 34)
extern uintptr_t sim_span_start;

struct sim_lane {
    uint32_t thread, block, wave_size;
    int jitters;
    uintptr_t view;
    uintptr_t arguments, arguments_size;
    void *shared;
};
extern __thread struct sim_lane sim_lane;

enum { SIM_SHARED_BYTES = 32 * 1024 };

void *sim_reach_host_memory(uintptr_t address);
void sim_barrier(void);
void sim_doze(void);
/* After a store that others poll. */
void sim_note_post(void);
void sim_kernel(int number, const void *arguments);

#ifdef __cplusplus
}
#endif

#endif
