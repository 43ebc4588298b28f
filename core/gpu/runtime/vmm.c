#include "core/gpu/runtime/vmm.h"

#include "core/util/system.h"
#include "plugins/common/array.h"
#include "plugins/common/descriptor.h"

#include <pthread.h>

/* The first versions of HIP that behave as CUDA does. */
enum {
    HIP_SHARES = 60200000,            /* before, exporting and importing are stubs */
    HIP_TAKES_FD_BY_VALUE = 70100000, /* before, an import takes a pointer to the descriptor */
    HIP_COUNTS_RETAINS = 71200000,    /* before, releasing a retained handle would drop the program's reference */
    HIP_CHECKS_RETAINS = 71400000,    /* before, retaining crashes on other memory, a pool's included */
};

struct tutti_vmm_piece {
    hipMemGenericAllocationHandle_t handle;
    char *start; /* null unless it is mapped */
    size_t size;
};

static struct { TUTTI_VMM_CALLS(TUTTI_DECLARE_CALL) } vmm;
static struct { TUTTI_VMM_CALLS(TUTTI_DECLARE_NAME) } names;
static struct {
    int (*retain)(uint64_t *handle, void *start);
    int (*release)(uint64_t handle);
} hsa;
static int version; /* of HIP. CUDA counts as the newest, and a runtime that cannot share as 0. */

#define TRY(member, ...) tutti_runtime_worked(vmm.member(__VA_ARGS__), names.member)

static void bind_calls(void) {
#define NAME(member, hip, cuda, parameters) tutti_runtime.vendor->is_cuda ? #cuda : #hip,
    static const char *const version_name = "hipRuntimeGetVersion";
    static const char *const hsa_names[] = {"hsa_amd_vmem_retain_alloc_handle", "hsa_amd_vmem_handle_release"};
    const char *const all[] = {TUTTI_VMM_CALLS(NAME)};
    void *library = tutti_runtime.library;
    hipError_t (*get_version)(int *);
    int found = INT_MAX;
    memcpy(&names, all, sizeof all);
    if (!tutti_runtime.vendor->is_cuda &&
        (tutti_runtime_bind(library, &get_version, &version_name, 1) || get_version(&found) || found < HIP_SHARES))
        return;
    const char *problem = tutti_runtime_bind(library, &vmm, all, TUTTI_LENGTH(all));
    if (!problem && found < HIP_CHECKS_RETAINS)
        problem = tutti_runtime_bind(library, &hsa, hsa_names, TUTTI_LENGTH(hsa_names));
    if (problem)
        tutti_log(NCCL_LOG_INFO, "peers cannot read VMM memory in place: %s", problem);
    else
        version = found;
}

static bool can_share(void) {
    static pthread_once_t bound = PTHREAD_ONCE_INIT;
    pthread_once(&bound, bind_calls);
    return version;
}

/* The HSA runtime, which HIP has loaded, retains only at the very start of a mapping. No buffer of a pool is there. */
bool tutti_is_vmm(void *base) {
    hipMemGenericAllocationHandle_t handle;
    uint64_t hsa_handle;
    if (!can_share())
        return false;
    if (version < HIP_CHECKS_RETAINS)
        return !hsa.retain(&hsa_handle, base) && !hsa.release(hsa_handle);
    hipError_t error = vmm.retain(&handle, base);
    if (error)
        tutti_runtime.vendor->take_error(error);
    return !error && TRY(release, handle);
}

int tutti_vmm_export(void *base, struct tutti_refusal *refusal) {
    hipMemGenericAllocationHandle_t handle;
    int fd = -1;
    if (!tutti_is_vmm(base)) {
        *refusal = (struct tutti_refusal){"only a part of it is VMM memory"};
        return -1;
    }
    bool retained = TRY(retain, &handle, base);
    if (!retained || !TRY(export_fd, &fd, handle, TUTTI_VMM_POSIX_FD, 0))
        *refusal = tutti_runtime_refusal();
    else if ((fd = tutti_fd_adopt(fd)) < 0)
        *refusal = (struct tutti_refusal){"no file descriptor is to be had for it"};
    if (retained && version >= HIP_COUNTS_RETAINS)
        TRY(release, handle);
    return fd;
}

static bool map_piece(struct tutti_vmm_reservation *reservation, size_t offset, size_t size, int fd, int device) {
    struct tutti_vmm_piece *piece = &reservation->pieces[reservation->count];
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): the runtime asks for this */
    void *given = version < HIP_TAKES_FD_BY_VALUE ? &fd : (void *)(uintptr_t)fd, *start = reservation->start;
    if (!start && !TRY(reserve, &start, reservation->size, 0, NULL, 0))
        return false;
    reservation->start = start;
    if (!TRY(import_fd, &piece->handle, given, TUTTI_VMM_POSIX_FD))
        return false;
    reservation->count++;
    if (!TRY(map, reservation->start + offset, size, 0, piece->handle, 0))
        return false;
    piece->start = reservation->start + offset;
    piece->size = size;
    return TRY(set_access, piece->start, size, &(hipMemAccessDesc){TUTTI_VMM_ON_DEVICE, device, TUTTI_VMM_READ_WRITE},
               1);
}

bool tutti_vmm_import(struct tutti_vmm_reservation *reservation, size_t offset, size_t size, int fd, int device,
                      struct tutti_refusal *refusal) {
    if (!can_share())
        *refusal = (struct tutti_refusal){"the peer's runtime cannot import VMM memory"};
    else if (!TUTTI_RESERVE(reservation->pieces, reservation->capacity, reservation->count + 1))
        *refusal = (struct tutti_refusal){"the peer is out of memory"};
    else if (!map_piece(reservation, offset, size, fd, device))
        *refusal = tutti_runtime_refusal();
    else
        return true;
    return false;
}

/* HIP 6 unmaps only one allocation in a call. */
void tutti_vmm_free(struct tutti_vmm_reservation *reservation) {
    for (size_t i = 0; i < reservation->count; i++) {
        const struct tutti_vmm_piece *piece = &reservation->pieces[i];
        if (piece->start)
            TRY(unmap, piece->start, piece->size);
        TRY(release, piece->handle);
    }
    if (reservation->start)
        TRY(unreserve, reservation->start, reservation->size);
    free(reservation->pieces);
    *reservation = (struct tutti_vmm_reservation){0};
}
