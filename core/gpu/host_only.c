/* The GPU back end's table in libtutti-host.a, which has no kernels. It never loads a GPU runtime. But if the program
 * has loaded one, it asks that runtime about each buffer, so that device memory gets an error and not a crash. */
#include "core/gpu/backend.h"

#include "core/gpu/runtime/runtime.h"

#define ADVICE "this program is linked with libtutti-host.a, which has no GPU code. Link it with -ltutti"

static ncclResult_t create(struct tutti_context *context, int device, int max_ctas, struct tutti_backend **created) {
    char reason[TUTTI_MESSAGE_BYTES];
    if (context->settings->gpu >= TUTTI_GPU_HIP)
        return TUTTI_FAIL(ncclUnhandledCudaError, "TUTTI_GPU asks for a GPU, but " ADVICE);
    tutti_log(NCCL_LOG_INFO, "no GPU is used: " ADVICE);
    if (!tutti_runtime_open((enum tutti_gpu_choice)context->settings->gpu, TUTTI_LOAD_NEVER, reason))
        return ncclSuccess;
    if (!(*created = calloc(1, sizeof **created)))
        return TUTTI_OUT_OF_MEMORY("a communicator");
    **created = (struct tutti_backend){&tutti_gpu_backend, context, .device = device};
    return ncclSuccess;
}

static void free_backend(struct tutti_backend *backend) {
    free(backend);
}

/* The host can reach pinned and managed memory. */
static ncclResult_t place(struct tutti_backend *backend, const char *function, struct tutti_operation *operation) {
    static const char *const names[] = {"sendbuff", "recvbuff", "acc", "the op's scalar"};
    const void *buffers[] = {operation->input, operation->output, operation->bias, operation->scalar_at};
    for (size_t i = 0; i < TUTTI_LENGTH(buffers); i++)
        if (buffers[i] && tutti_runtime.vendor->describe_pointer(buffers[i]).kind == TUTTI_DEVICE_MEMORY)
            return TUTTI_FAIL(ncclInvalidArgument, "%s: %s is GPU memory, but " ADVICE, function, names[i]);
    return operation->stream ? TUTTI_FAIL(ncclInvalidArgument, "%s: the stream is not null, but " ADVICE, function)
                             : ncclSuccess;
}

const struct tutti_backend_table tutti_gpu_backend = {.create = create, .free = free_backend, .place = place};
const struct tutti_rma_device_table *const tutti_gpu_rma = NULL;
