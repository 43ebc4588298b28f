/* Shares VMM memory (hipMemCreate, cuMemCreate), which IPC handles and peer access do not cover. Each physical
 * allocation travels as a file descriptor. The runtime's functions for this are optional, and are bound at first use.
 *
 * The device must be current. A function that fails gives the reason in *refusal. */
#ifndef TUTTI_GPU_RUNTIME_VMM_H
#define TUTTI_GPU_RUNTIME_VMM_H

#include "core/gpu/runtime/runtime.h"

struct tutti_vmm_access {
    unsigned location_type;
    int device;
    unsigned flags;
};

#ifndef __HIP_PLATFORM_AMD__
typedef struct ihipMemGenericAllocationHandle *hipMemGenericAllocationHandle_t;
typedef unsigned hipMemAllocationHandleType;
typedef struct tutti_vmm_access hipMemAccessDesc;
#endif

/* The lines are like those of TUTTI_GPU_CALLS. */
#define TUTTI_VMM_CALLS(X)                                                                                             \
    X(retain, hipMemRetainAllocationHandle, cuMemRetainAllocationHandle, (hipMemGenericAllocationHandle_t *, void *))  \
    X(release, hipMemRelease, cuMemRelease, (hipMemGenericAllocationHandle_t))                                         \
    X(export_fd, hipMemExportToShareableHandle, cuMemExportToShareableHandle,                                          \
      (void *, hipMemGenericAllocationHandle_t, hipMemAllocationHandleType, unsigned long long))                       \
    X(import_fd, hipMemImportFromShareableHandle, cuMemImportFromShareableHandle,                                      \
      (hipMemGenericAllocationHandle_t *, void *, hipMemAllocationHandleType))                                         \
    X(reserve, hipMemAddressReserve, cuMemAddressReserve, (void **, size_t, size_t, void *, unsigned long long))       \
    X(unreserve, hipMemAddressFree, cuMemAddressFree, (void *, size_t))                                                \
    X(map, hipMemMap, cuMemMap, (void *, size_t, size_t, hipMemGenericAllocationHandle_t, unsigned long long))         \
    X(unmap, hipMemUnmap, cuMemUnmap, (void *, size_t))                                                                \
    X(set_access, hipMemSetAccess, cuMemSetAccess, (void *, size_t, const hipMemAccessDesc *, size_t))

/* These values are the same in HIP and CUDA. */
enum { TUTTI_VMM_POSIX_FD = 1, TUTTI_VMM_ON_DEVICE = 1, TUTTI_VMM_READ_WRITE = 3 };

/* Addresses at which an importer maps physical allocations side by side. It starts as zeros, apart from `size`. */
struct tutti_vmm_reservation {
    char *start;
    size_t size;
    struct tutti_vmm_piece *pieces;
    size_t count, capacity;
};

/* Takes the start of an allocation. Returns false for other memory, and if the runtime cannot share VMM memory. */
bool tutti_is_vmm(void *base);
/* Returns a descriptor for the physical allocation that starts there, to be closed with tutti_fd_close; or -1. */
int tutti_vmm_export(void *base, struct tutti_refusal *refusal);
/* Maps an allocation for `device`. The caller keeps the descriptor, and frees the reservation even after a failure. */
bool tutti_vmm_import(struct tutti_vmm_reservation *reservation, size_t offset, size_t size, int fd, int device,
                      struct tutti_refusal *refusal);
/* This need not wait for kernels that read the memory. It leaves the reservation as zeros. */
void tutti_vmm_free(struct tutti_vmm_reservation *reservation);

#endif
