/* HIP's functions for VMM memory, with the faults that HIP's source has in the version that the simulator reports. A
 * physical allocation is a file. Mapping and unmapping wait for nothing, and take one allocation at a time. */
#pragma GCC visibility push(default)
#include <hip/hip_runtime_api.h>
int hsa_amd_vmem_retain_alloc_handle(hipMemGenericAllocationHandle_t *handle, void *start);
int hsa_amd_vmem_handle_release(hipMemGenericAllocationHandle_t memory);
#pragma GCC visibility pop

#include "tests/sim/sim.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

enum { GRANULE = 4096 };

struct ihipMemGenericAllocationHandle {
    int fd, device;
    size_t size;
    bool is_shareable, is_imported;
    atomic_int handles, references; /* the second counts mappings too */
};
typedef struct ihipMemGenericAllocationHandle allocation;

#define CALL(result) (sim_begin_call(__func__, true) ? hipErrorUnknown : (result))
#define IF(condition, result) ((condition) ? (result) : hipErrorInvalidValue)

int minor_version(void) {
    const char *text = getenv("SIM_HIP_MINOR");
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static bool is_before(int major, int minor) {
    int version = 0;
    hipRuntimeGetVersion(&version);
    return !machine.poses_as_cuda && version / 100000 < major * 100 + minor;
}

static void count(const allocation *memory, int change) {
    pthread_mutex_lock(&sim_lock);
    machine.counts.held += change;
    machine.counts.imports += memory->is_imported ? change : 0;
    pthread_mutex_unlock(&sim_lock);
}

static hipError_t adopt(allocation **handle, int fd, int device, bool is_shareable, bool is_imported) {
    if (fd < 0 || !(*handle = malloc(sizeof **handle)))
        return hipErrorInvalidValue;
    **handle = (allocation){fd, device, (size_t)lseek(fd, 0, SEEK_END), is_shareable, is_imported, 1, 1};
    count(*handle, 1);
    return hipSuccess;
}

static hipError_t drop(allocation *memory) {
    if (--memory->references)
        return hipSuccess;
    close(memory->fd);
    count(memory, -1);
    free(memory);
    return hipSuccess;
}

static allocation *find_mapping(const void *start, size_t size) {
    struct region region;
    bool found = memory_find(start, &region) && region.kind == MAPPED && region.start == (uintptr_t)start;
    return found && (!size || size == region.size) ? region.allocation : NULL;
}

hipError_t vmm_create(allocation **handle, size_t size, int device, bool is_shareable) {
    if (!size || size % GRANULE)
        return hipErrorInvalidValue;
    int fd = memfd_create("sim-vmm", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)size) != 0)
        sim_fault("cannot make a file for device memory");
    return adopt(handle, fd, device, is_shareable, false);
}

hipError_t hipMemCreate(allocation **handle, size_t size, const hipMemAllocationProp *how, unsigned long long flags) {
    return CALL(
        vmm_create(handle, size, how->location.id, how->requestedHandleType == hipMemHandleTypePosixFileDescriptor));
}

static hipError_t retain(allocation **handle, allocation *memory, bool counts) {
    memory->handles += counts;
    memory->references += counts;
    *handle = memory;
    return hipSuccess;
}

hipError_t hipMemRetainAllocationHandle(allocation **handle, void *pointer) {
    struct region region = {0};
    if (memory_find(pointer, &region) && region.kind != MAPPED && is_before(7, 14))
        sim_fault("this version of hipMemRetainAllocationHandle crashes on memory that is not VMM");
    return CALL(IF(region.kind == MAPPED, retain(handle, region.allocation, !is_before(7, 12))));
}

hipError_t hipMemRelease(allocation *memory) {
    if (--memory->handles < 0)
        sim_fault("a VMM handle was released too often");
    return drop(memory);
}

int hsa_amd_vmem_retain_alloc_handle(allocation **handle, void *start) {
    allocation *memory = find_mapping(start, 0);
    return !memory || retain(handle, memory, true);
}

int hsa_amd_vmem_handle_release(allocation *memory) {
    return hipMemRelease(memory);
}

hipError_t hipMemExportToShareableHandle(void *fd, allocation *memory, hipMemAllocationHandleType type,
                                         unsigned long long flags) {
    if (is_before(6, 2))
        return hipErrorNotSupported;
    return CALL(IF(memory->is_shareable && type == hipMemHandleTypePosixFileDescriptor && !flags &&
                       (*(int *)fd = fcntl(memory->fd, F_DUPFD_CLOEXEC, 0)) >= 0,
                   hipSuccess));
}

hipError_t hipMemImportFromShareableHandle(allocation **handle, void *given, hipMemAllocationHandleType type) {
    if (is_before(6, 2))
        return hipErrorNotSupported;
    int fd = is_before(7, 1) ? *(int *)given : (int)(uintptr_t)given;
    return CALL(IF(type == hipMemHandleTypePosixFileDescriptor,
                   adopt(handle, fcntl(fd, F_DUPFD_CLOEXEC, 0), current_device, false, true)));
}

hipError_t hipMemAddressReserve(void **start, size_t size, size_t alignment, void *wish, unsigned long long flags) {
    return CALL(IF(size && size % GRANULE == 0 && !flags && (*start = memory_reserve(size)), hipSuccess));
}

hipError_t hipMemAddressFree(void *start, size_t size) {
    return memory_unreserve(start, size);
}

hipError_t hipMemMap(void *start, size_t size, size_t offset, allocation *memory, unsigned long long flags) {
    const struct region region = {MAPPED, memory->device, (uintptr_t)start, (uintptr_t)start, size, memory};
    hipError_t error = CALL(
        IF(size == memory->size && !offset && !flags && region.start % GRANULE == 0, memory_map(region, memory->fd)));
    memory->references += !error;
    return error;
}

hipError_t hipMemUnmap(void *start, size_t size) {
    allocation *memory = find_mapping(start, size);
    if (memory)
        memory_unmap(start);
    return IF(memory, drop(memory));
}

hipError_t hipMemSetAccess(void *start, size_t size, const hipMemAccessDesc *access, size_t count) {
    hipError_t error = CALL(IF(find_mapping(start, size), hipSuccess));
    for (const hipMemAccessDesc *one = access; one < access + count && !error; one++) {
        error = IF(one->location.type == hipMemLocationTypeDevice && one->location.id < machine.count, hipSuccess);
        if (!error)
            memory_set_access(start, one->location.id, one->flags != hipMemAccessFlagsProtNone);
    }
    return error;
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
