/* What the kernel's threads see of the simulator. A block is a thread of the process, and its threads are fibers. */
#ifndef TUTTI_TESTS_SIM_LANE_H
#define TUTTI_TESTS_SIM_LANE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Device memory has addresses in a span that nothing can touch. Each device has a view of it that holds its share. */
#define SIM_SPAN ((uintptr_t)1 << 34)
extern uintptr_t sim_span_start;

struct sim_lane {
    uint32_t thread, block, wave_size;
    int jitters, is_weak;
    uintptr_t view;
    uintptr_t arguments, arguments_size;
    void *shared;
};
extern __thread struct sim_lane sim_lane;

enum { SIM_SHARED_BYTES = 32 * 1024 };

void *sim_reach_host_memory(uintptr_t address);
void sim_barrier(void);
void sim_doze(void);
uint64_t sim_read_clock(void);
/* After a store that others poll. */
void sim_note_post(void);
void sim_note_fence(unsigned effects);
void sim_kernel(int number, const void *arguments);

/* In the weak mode (weak.c), accesses and fences go through these. Each place is aligned to its size. */
enum sim_write { SIM_POST, SIM_PUSH, SIM_STORE };
enum sim_fence { SIM_BARRIER = 1, SIM_RELEASE_POSTS = 2, SIM_RELEASE = 4, SIM_ACQUIRE = 8 };
void sim_weak_load(const void *place, void *value, size_t size);
uint64_t sim_weak_poll(const uint64_t *place);
void sim_weak_write(void *place, const void *value, size_t size, enum sim_write kind);
/* Makes the block and memory agree on a word. Call it before and after an atomic. */
void sim_weak_settle(const uint64_t *place);
/* `effects` is a set of enum sim_fence. */
void sim_weak_fence(unsigned effects, const char *file, int line);

#ifdef __cplusplus
}
#endif

#endif
