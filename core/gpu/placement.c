/* The buffers decide where a call runs. */
#include "core/gpu/submission.h"

struct buffer {
    const char *name;
    const void *pointer;
    struct tutti_pointer *memory;
};

static ncclResult_t reach(const struct tutti_gpu *gpu, const char *function, const struct buffer *buffer) {
    struct tutti_device_guard guard;
    if (buffer->memory->kind != TUTTI_DEVICE_MEMORY || buffer->memory->device == gpu->device.index)
        return ncclSuccess;
    ncclResult_t result = tutti_device_enter(gpu->device.index, &guard);
    if (result)
        return result;
    bool reaches = tutti_device_reach(&gpu->device, buffer->memory->device);
    tutti_device_leave(&guard);
    return reaches
               ? ncclSuccess
               : TUTTI_FAIL(ncclInvalidArgument, "%s: %s is on GPU %d, which the communicator's GPU %d cannot reach",
                            function, buffer->name, buffer->memory->device, gpu->device.index);
}

ncclResult_t tutti_gpu_place(struct tutti_gpu *gpu, const char *function, struct tutti_operation *operation) {
    const struct buffer buffers[] = {{"sendbuff", operation->input, &operation->memories.input},
                                     {"recvbuff", operation->output, &operation->memories.output},
                                     {"acc", operation->bias, &operation->memories.bias},
                                     {"the op's scalar", operation->scalar_at, &operation->memories.scalar}};
    const struct buffer *plain = NULL, *known = NULL;
    for (const struct buffer *buffer = buffers; buffer < buffers + TUTTI_LENGTH(buffers); buffer++) {
        if (!buffer->pointer)
            continue;
        *buffer->memory = tutti_runtime.vendor->describe_pointer(buffer->pointer);
        ncclResult_t result = reach(gpu, function, buffer);
        if (result)
            return result;
        if (buffer->memory->kind == TUTTI_PLAIN_MEMORY)
            plain = plain ? plain : buffer;
        else if (buffer->memory != &operation->memories.scalar || buffer->memory->kind == TUTTI_DEVICE_MEMORY)
            known = known ? known : buffer;
    }
    if (plain && known)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is memory that the GPU knows, but %s is ordinary host memory",
                          function, known->name, plain->name);
    if (plain && operation->stream)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is ordinary host memory, so the stream must be null", function,
                          plain->name);
    /* An all-to-all-v may have no buffer at all on one rank. */
    operation->on_gpu = known || operation->stream || (!plain && gpu->last_call_on_gpu);
    operation->fnuz = operation->on_gpu && gpu->device.fnuz && tutti_reduces(operation->call.collective) &&
                      operation->call.type >= ncclFloat8e4m3;
    gpu->last_call_on_gpu = operation->on_gpu;
    return ncclSuccess;
}
