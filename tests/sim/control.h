/* A simulated GPU runtime, which runs the real kernel source on the CPU. It is a fixture, and its times mean nothing.
 *
 * It reads these variables when it is first called:
 *   SIM_GPUS         the devices' targets, as a comma list (eight of gfx942, or of sm_90)
 *   SIM_GPU_VISIBLE  the one device that the process sees, as device 0 (all)
 *   SIM_GPU_LINK     xgmi, pcie, or none for no peer access (xgmi)
 *   SIM_GPU_PARTS    1 makes all devices partitions of one GPU, with one bus id (0)
 *   SIM_GPU_UNITS    the blocks that a device runs at once (8)
 *   SIM_GPU_THREADS  the most threads in a block (128)
 *   SIM_GPU_QUEUES   the in-order queues that a device's streams share (4)
 *   SIM_HIP_MINOR    the minor version that HIP 6 and 7 report, and that their VMM functions imitate (0)
 *   SIM_GPU_SEED     jitters the order of threads, blocks and queues (no jitter)
 *
 * Host code faults on device memory. A kernel faults on memory that its device was not given, and on a misaligned
 * vector. Freeing waits for the device, and so does exit. HIP 5 and 6 capture as ROCm 5.7 and 6.0 do, which refuse the
 * most. The CPU's memory is more strongly ordered than a GPU's, so a missing fence does not show. */
#ifndef TUTTI_TESTS_SIM_CONTROL_H
#define TUTTI_TESTS_SIM_CONTROL_H

#include <stddef.h>

#pragma GCC visibility push(default)

struct sim_counts {
    long launches; /* other than those that set memory up */
    long small_launches;
    long calls;       /* of the runtime, by the thread that asks */
    long event_calls; /* that record or follow an event on a stream */
    long event_nodes;
    long peers_enabled;
    long frozen;      /* by sim_freeze_after_posts */
    long early_frees; /* of memory that another process has mapped */
    long held;        /* allocations, pins, imports, streams and events */
    long imports;     /* of allocations, by IPC handle or by descriptor, that are open */
    long failures;    /* that sim_fail caused */
};
struct sim_counts sim_count(void);

/* Makes a call fail once, after `skipped` have worked. With a null name any call counts that can fail. */
void sim_fail(const char *function, int skipped);
/* The name of the last that did. */
const char *sim_failed_call(void);

/* Adds work to a stream that lasts until *gate is not 0. */
void sim_add_gate(void *stream, const _Atomic int *gate);
/* Kernels stop for good at their `count`th store from now of a word that others poll. */
void sim_freeze_after_posts(int count);

/* Ends a graph's user objects, and leaves it fit to launch. HIP does so to an instance that was updated from a graph,
 * once that graph is destroyed. */
void sim_release_user_objects(void *handle);

/* Where a network device would find device memory. Null for any other memory. */
void *sim_bus_address(const void *pointer);

#pragma GCC visibility pop

#endif
