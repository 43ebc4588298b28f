#include "tests/support/vmm.h"

#include "core/gpu/runtime/vmm.h"
#include "tests/support/gpu.h"

/* This is hipMemAllocationProp in the header of HIP 5, with which the simulator is built. */
struct properties {
    unsigned char compression;
    unsigned location_type;
    int device;
    unsigned handle_type, type;
    unsigned short usage;
    void *metadata;
};

void map_vmm(struct vmm_buffer *buffer) {
    struct properties how = {.location_type = TUTTI_VMM_ON_DEVICE,
                             .handle_type = buffer->is_private ? 0 : TUTTI_VMM_POSIX_FD};
    hip(hipGetDevice, &how.device);
    const struct tutti_vmm_access access = {TUTTI_VMM_ON_DEVICE, how.device, TUTTI_VMM_READ_WRITE};
    if (!buffer->start)
        hip(hipMemAddressReserve, &buffer->start, buffer->pieces * buffer->piece_bytes);
    for (size_t i = 0; i < buffer->pieces; i++) {
        char *piece = (char *)buffer->start + i * buffer->piece_bytes;
        void *handle = NULL;
        hip(hipMemCreate, &handle, buffer->piece_bytes, &how);
        hip(hipMemMap, piece, buffer->piece_bytes, 0, handle);
        hip(hipMemRelease, handle);
        hip(hipMemSetAccess, piece, buffer->piece_bytes, &access, 1);
    }
}

void unmap_vmm(const struct vmm_buffer *buffer) {
    for (size_t i = 0; i < buffer->pieces; i++)
        hip(hipMemUnmap, (char *)buffer->start + i * buffer->piece_bytes, buffer->piece_bytes);
}
