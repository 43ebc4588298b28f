/* Describes a GPU, makes it the current device, and loads the kernels onto it. The runtime must be open. */
#ifndef TUTTI_GPU_RUNTIME_DEVICE_H
#define TUTTI_GPU_RUNTIME_DEVICE_H

#include "core/gpu/runtime/runtime.h"
#include "kernels/hip/images.h"
#include "kernels/hip/kernels.h"

struct tutti_bus_id {
    char text[16]; /* as sysfs has it, such as 0000:c1:00.0 */
};

struct tutti_device {
    int index;
    char target[32];
    struct tutti_bus_id bus_id;
    uint64_t identity; /* the same in all processes of a machine, and different for the partitions of one GPU */
    int cus, max_threads;
    bool fnuz;         /* the encoding of 8-bit floats that RCCL uses there */
    bool coherent_bus; /* what other devices write to its memory, or read there, needs no flush by the host */
    const struct tutti_gpu_image *image; /* null if this build has no kernel for it */
};

/* An index of -1 stands for the calling thread's current device. */
ncclResult_t tutti_device_describe(int index, struct tutti_device *device);
/* Returns the index of the GPU with that identity, or -1 if this process cannot see it. */
int tutti_device_find(uint64_t identity);
bool tutti_device_can_reach(const struct tutti_device *device, int other);

/* Between enter and leave the device is current, and the capture mode is relaxed, so that a stream capture that the
 * program has open forbids no call. */
struct tutti_device_guard {
    int previous;
    hipStreamCaptureMode capture_mode;
};
ncclResult_t tutti_device_enter(int index, struct tutti_device_guard *guard);
void tutti_device_leave(struct tutti_device_guard *guard);

/* Evaluates `call`, which gives an ncclResult_t, between those two. */
#define TUTTI_ON_DEVICE(index, call)                                                                                   \
    ({                                                                                                                 \
        struct tutti_device_guard entered;                                                                             \
        ncclResult_t refusal = tutti_device_enter(index, &entered), outcome = refusal ? refusal : (call);              \
        if (!refusal)                                                                                                  \
            tutti_device_leave(&entered);                                                                              \
        outcome;                                                                                                       \
    })

struct tutti_kernels {
    hipFunction_t functions[TUTTI_GPU_KERNEL_COUNT];
};

/* These two need the device to be current. The first enables peer access to another GPU, and returns true if it can. */
bool tutti_device_reach(const struct tutti_device *device, int other);
ncclResult_t tutti_device_load_kernels(const struct tutti_device *device, struct tutti_kernels *kernels);

#endif
