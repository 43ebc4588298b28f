/* What the simulator's parts share. Functions that give hipError_t take the lock themselves. */
#ifndef TUTTI_TESTS_SIM_SIM_H
#define TUTTI_TESTS_SIM_SIM_H

#include "tests/sim/control.h"
#include "tests/sim/lane.h"

#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>

enum { MAX_DEVICES = 8, MAX_QUEUES = 16 };

/* ---- machine.c ---- */

extern struct machine {
    int count, first; /* the devices that this process sees */
    char targets[MAX_DEVICES][32];
    enum { NO_LINK, PCIE, XGMI } link;
    int units, threads, queues;
    uint64_t seed;
    bool poses_as_cuda, is_partitioned;
    _Atomic int posts_to_freeze; /* negative once kernels are frozen */
    _Atomic long barriers, write_backs, invalidations;
    struct sim_counts counts;
} machine;

extern pthread_mutex_t sim_lock;
extern pthread_cond_t sim_changed;
extern _Thread_local int current_device;

/* From hip.c: whether captures have the faults of ROCm before 6.1. */
bool has_old_captures(void);
/* Every call starts with it. True if this one is to fail. */
bool sim_begin_call(const char *function, bool can_fail);
__attribute__((format(printf, 1, 2), noreturn)) void sim_fault(const char *format, ...);
void sim_start_thread(void *(*run)(void *), void *argument);
/* 0 without a seed. */
uint32_t sim_random(uint32_t below);
void sim_jitter(void);

/* ---- memory.c ---- */

/* Those up to IMPORTED are on a device. RESERVED holds only addresses, where MAPPED regions of VMM memory go. */
enum region_kind { DEVICE_MEMORY, MAPPED, IMPORTED, REGISTERED, HOST_ALLOCATED, MANAGED, RESERVED };

struct region {
    enum region_kind kind;
    int device;
    uintptr_t start, address; /* as the program and as kernels know it */
    size_t size;
    hipMemGenericAllocationHandle_t allocation; /* of MAPPED memory */
};

void memory_start(void);
hipError_t memory_allocate(enum region_kind kind, size_t size, void **pointer);
hipError_t memory_register(void *pointer, size_t size, bool at_own_address);
/* `kinds` has a bit for each that is allowed. */
hipError_t memory_release(void *pointer, unsigned kinds);
bool memory_find(const void *pointer, struct region *found);
hipError_t memory_export(void *pointer, hipIpcMemHandle_t *handle);
hipError_t memory_import(const hipIpcMemHandle_t *handle, void **pointer);
hipError_t memory_enable_peer(int peer);
void *memory_reserve(size_t size);
hipError_t memory_unreserve(void *start, size_t size);
/* The caller keeps `fd` open while the region is mapped. No device can reach it until it is given access. */
hipError_t memory_map(struct region region, int fd);
void memory_set_access(const void *start, int device, bool allowed);
void memory_unmap(const void *start);
/* What turns device addresses into ones that a device's kernels can follow. */
uintptr_t memory_view_of(int device);
/* Visits each region that has memory behind it, under the lock. */
void memory_visit(void (*visit)(const struct region *region));

/* ---- vmm.c ---- */

int minor_version(void);
hipError_t vmm_create(hipMemGenericAllocationHandle_t *handle, size_t size, int device, bool is_shareable);

/* ---- streams.c ---- */

struct work {
    void (*run)(const struct work *work);
    int device;
    void *to;
    const void *from;
    size_t size;
    int value;
    unsigned blocks, threads;
    bool sets_up;
    size_t payload_size;
    _Alignas(16) char payload[];
};

hipError_t stream_create(hipStream_t *created, bool blocking);
hipError_t stream_destroy(hipStream_t stream);
hipError_t stream_add(hipStream_t stream, struct work work, const void *payload);
hipError_t stream_await(hipStream_t stream, bool blocks);
void device_await(int device);
hipError_t event_create(hipEvent_t *event);
hipError_t event_destroy(hipEvent_t event);
hipError_t event_record(hipEvent_t event, hipStream_t stream);
hipError_t event_follow(hipStream_t stream, hipEvent_t event);
/* The event comes to stand for the stream's last kernel. As in HIP, it gets no pointer to the stream. */
hipError_t event_bind(hipEvent_t event, hipStream_t stream);
hipError_t event_query(hipEvent_t event);
hipError_t event_time_between(float *milliseconds, hipEvent_t start, hipEvent_t end);
hipError_t capture_begin(hipStream_t stream);
hipError_t capture_end(hipStream_t stream, hipGraph_t *graph);
hipError_t capture_find(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id, hipGraph_t *graph,
                        const hipGraphNode_t **nodes, size_t *count);
hipError_t capture_follow(hipStream_t stream, const hipGraphNode_t *nodes, size_t count, bool replaces);
hipError_t graph_add_event(hipGraphNode_t *added, hipGraph_t graph, const hipGraphNode_t *after, size_t count,
                           hipEvent_t event, bool records);
/* For a call that is forbidden during a capture, unless the thread's mode is relaxed. It then spoils the capture. */
hipError_t capture_check_unsafe_call(void);
extern _Thread_local hipStreamCaptureMode capture_mode;
hipError_t graph_launch(hipGraph_t graph, hipStream_t stream);
void graph_destroy(hipGraph_t graph);
struct hipUserObject;
hipError_t user_object_create(struct hipUserObject **object, void *data, void (*destroy)(void *));
hipError_t user_object_release(struct hipUserObject *object);
hipError_t graph_take_user_object(hipGraph_t graph, struct hipUserObject *object);

/* ---- blocks.c ---- */

/* Returns once all blocks have ended. */
void run_kernel(const struct work *work);

#endif
