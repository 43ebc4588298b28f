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
 *   SIM_GPU_SEED     jitters the order of threads, blocks and queues (no jitter, or 1 in the weak mode)
 *   SIM_GPU_WEAK     1 orders memory only as far as kernels/hip/platform.hpp promises (0)
 *   SIM_GPU_DROP_FENCE
 *                    NAME.hpp:LINE of a fence in kernels/hip, which then does nothing in the weak mode. A barrier()
 *                    becomes a shared_barrier(). (none)
 *
 * Host code faults on device memory. A kernel faults on memory that its device was not given, and on a misaligned
 * vector. Freeing waits for the device, and so does exit. HIP 5 and 6 capture as ROCm 5.7 and 6.0 do, which refuse the
 * most.
 *
 * The CPU orders memory more strongly than a GPU does, so a missing fence shows only in the weak mode, which is slower:
 *   - A load sees memory as it was at the block's start, or at its last acquire(). A poll often does so too, but the
 *     word's next poll is fresh.
 *   - A write stays in the block until a fence releases it, or the block ends. Posts also leave while the block dozes.
 *     Writes leave newest first and with pauses, though those to one word keep their order.
 *   - A thread's writes and fences count for the block's other threads after a barrier(), but not a shared_barrier().
 *   - Atomics act on memory at once, and order nothing else.
 * The mode is still stronger than a GPU in these ways: no load is delayed past a later access, all devices see a write
 * at once, a block's start acquires and its end releases, and release() then acquire() is as good as full_fence(). The
 * host's accesses, and those to a block's shared memory, keep the CPU's order. */
#ifndef TUTTI_TESTS_SIM_CONTROL_H
#define TUTTI_TESTS_SIM_CONTROL_H

#include <stddef.h>

#pragma GCC visibility push(default)

struct sim_counts {
    long launches; /* other than those that set memory up */
    long small_launches;
    long barriers;                   /* that blocks have passed */
    long write_backs, invalidations; /* by threads: release() and acquire() */
    long calls;                      /* of the runtime, by the thread that asks */
    long event_calls;                /* that record or follow an event on a stream */
    long event_nodes;
    long peers_enabled;
    long frozen;                     /* by sim_freeze_after_posts */
    long early_frees;                /* of memory that another process has mapped */
    long held;                       /* allocations, pins, imports, streams and events */
    long imports;                    /* of allocations, by IPC handle or by descriptor, that are open */
    long device_bytes, pinned_bytes; /* that the process has allocated, and has registered */
    long device_waits;               /* that have begun, in hipDeviceSynchronize */
    long failures;                   /* that sim_fail caused */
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
