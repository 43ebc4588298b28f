/* The calls for windows, and the puts and signals that go to them. */
#include "core/api/api.h"
#include "core/comm/window.h"

/* ---- Windows ---- */

struct tutti_window *tutti_check_window(const char *function, ncclComm_t comm, ncclWindow_t handle) {
    struct tutti_window *window = tutti_window_of(handle);
    if (window && (!comm || window->rma == comm->rma))
        return window;
    tutti_report("%s: the window %s", function,
                 window   ? "belongs to another communicator"
                 : handle ? "is not registered, or no longer"
                          : "is null");
    return NULL;
}

static ncclResult_t add_registration(struct tutti_group *group, const char *function, ncclComm_t comm, void *buff,
                                     size_t size, ncclWindow_t *win) {
    struct tutti_operation probe = {.call.count = size, .output = buff, .is_probe = true};
    struct tutti_extent extent;
    ncclResult_t result = tutti_comm_check_collective(comm, function);
    if (result)
        return result;
    const uint32_t number = tutti_window_number(comm);
    if ((result = tutti_check_pointer(win, function, "the place for the handle")))
        return result;
    *win = NULL;
    if ((result = tutti_check_buffer(function, "buff", buff, size, 1, ncclUint8, &extent)) ||
        (size && (result = tutti_place_call(function, comm, &probe))))
        return result;
    return tutti_window_register(group, comm, number, buff, size, probe.on_gpu ? (uintptr_t)probe.output : 0, win);
}

/* The flags are hints, and as in NCCL none is refused. */
ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void *buff, size_t size, ncclWindow_t *win, int winFlags) {
    return tutti_group_leave(add_registration(tutti_group_enter(), "ncclCommWindowRegister", comm, buff, size, win));
}
TUTTI_EXPORT(ncclCommWindowRegister);

static ncclResult_t deregister(ncclComm_t comm, ncclWindow_t win) {
    struct tutti_window *window = tutti_check_window("ncclCommWindowDeregister", comm, win);
    if (window)
        tutti_window_deregister(comm, window);
    return window ? ncclSuccess : ncclInvalidUsage;
}

ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
    static const char function[] = "ncclCommWindowDeregister";
    return win ? TUTTI_KEPT_OPEN(comm, function, deregister(comm, win)) : tutti_comm_check_handle(comm, function);
}
TUTTI_EXPORT(ncclCommWindowDeregister);

ncclResult_t pncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void **outUserPtr) {
    static const char function[] = "ncclWinGetUserPtr";
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result || (result = tutti_check_pointer(outUserPtr, function, "outUserPtr")))
        return result;
    const struct tutti_window *window = win ? tutti_check_window(function, comm, win) : NULL;
    if (win && !window)
        return ncclInvalidArgument;
    *outUserPtr = window ? window->start : NULL;
    return ncclSuccess;
}
TUTTI_EXPORT(ncclWinGetUserPtr);

/* ---- Puts and signals ---- */

static ncclResult_t check_signal(const char *function, ncclComm_t comm, int peer, int index, int context) {
    const struct tutti_rma *rma = comm->rma;
    if (context < 0 || context >= rma->contexts)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: ctx is %d, but the config's numRmaCtx is %d", function, context,
                          rma->contexts);
    if (index < 0 || index >= rma->signals)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: sigIdx is %d, but the config's numRmaSig is %d", function, index,
                          rma->signals);
    return tutti_check_rank(function, "peer", peer, comm);
}

/* The call's `argument` is set by now. */
static ncclResult_t add_call(struct tutti_group *group, const char *function, ncclComm_t comm,
                             struct tutti_operation *operation) {
    const ncclResult_t result =
        operation->input || operation->stream ? tutti_place_call(function, comm, operation) : ncclSuccess;
    if (result)
        return result;
    tutti_rma_adopt(comm->rma, operation);
    return tutti_group_add(group, comm, operation);
}

static ncclResult_t aim_put(const char *function, ncclComm_t comm, struct tutti_operation *operation, ncclWindow_t win,
                            size_t offset) {
    struct tutti_rma_call *call = operation->argument;
    struct tutti_extent extent;
    ncclResult_t result = tutti_check_buffer(function, "localbuff", operation->input, operation->call.count, 1,
                                             operation->call.type, &extent);
    const struct tutti_window *window = result ? NULL : tutti_check_window(function, comm, win);
    if (!window)
        return ncclInvalidArgument;
    const struct tutti_window_part *part = &window->parts[operation->peer];
    const size_t size = extent.end - extent.start;
    if (!tutti_window_holds(part, offset, size))
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %zu bytes at offset %zu do not fit rank %d's window, which has %zu",
                          function, size, offset, operation->peer, part->size);
    if (size) {
        call->put.header = (struct tutti_put_header){window->id, offset, size, call->put.header.signal};
        call->put.data = operation->input;
        call->direct_address = part->is_direct ? (uintptr_t)part->pointer + offset : 0;
    }
    return ncclSuccess;
}

static ncclResult_t add_put(struct tutti_group *group, const char *function, struct tutti_operation *operation,
                            ncclWindow_t win, size_t offset, int index, int context, unsigned flags, ncclComm_t comm,
                            hipStream_t stream) {
    ncclResult_t result = tutti_check_call(function, comm, stream, operation);
    if (result || (result = check_signal(function, comm, operation->peer, index, context)))
        return result;
    if (flags)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: flags is %#x, but must be 0", function, flags);
    struct tutti_rma_call *call = operation->argument = tutti_group_allocate(group, sizeof *call);
    if (!call)
        return ncclSystemError;
    *call = (struct tutti_rma_call){.put.header.signal = (uint64_t)context << 32 | (uint64_t)index};
    if (operation->call.collective == TUTTI_PUT_SIGNAL && (result = aim_put(function, comm, operation, win, offset)))
        return result;
    return add_call(group, function, comm, operation);
}

ncclResult_t pncclPutSignal(const void *localbuff, size_t count, ncclDataType_t datatype, int peer,
                            ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx, unsigned int flags,
                            ncclComm_t comm, hipStream_t stream) {
    struct tutti_operation put = {.call = {.collective = TUTTI_PUT_SIGNAL, .count = count, .type = datatype},
                                  .input = localbuff,
                                  .peer = peer,
                                  .sends = true};
    return tutti_group_leave(
        add_put(tutti_group_enter(), "ncclPutSignal", &put, peerWin, peerWinOffset, sigIdx, ctx, flags, comm, stream));
}
TUTTI_EXPORT(ncclPutSignal);

ncclResult_t pncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm, hipStream_t stream) {
    struct tutti_operation signal = {.call.collective = TUTTI_SIGNAL, .peer = peer, .sends = true};
    return tutti_group_leave(
        add_put(tutti_group_enter(), "ncclSignal", &signal, NULL, 0, sigIdx, ctx, flags, comm, stream));
}
TUTTI_EXPORT(ncclSignal);

static ncclResult_t add_wait(struct tutti_group *group, const char *function, int count,
                             const ncclWaitSignalDesc_t *descriptors, ncclComm_t comm, hipStream_t stream) {
    struct tutti_operation wait = {.call.collective = TUTTI_WAIT_SIGNAL};
    ncclResult_t result = tutti_check_call(function, comm, stream, &wait);
    if (result || (result = tutti_check_pointer(descriptors, function, "signalDescs")))
        return result;
    if (count <= 0)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: nDesc is %d, but must be 1 or more", function, count);
    for (const ncclWaitSignalDesc_t *each = descriptors; each < descriptors + count; each++) {
        if (each->opCnt <= 0)
            return TUTTI_FAIL(ncclInvalidArgument, "%s: opCnt is %d, but must be 1 or more", function, each->opCnt);
        if ((result = check_signal(function, comm, each->peer, each->sigIdx, each->ctx)))
            return result;
    }
    const size_t bytes = (size_t)count * sizeof *descriptors;
    struct tutti_rma_call *call = wait.argument = tutti_group_allocate(group, sizeof *call + bytes);
    if (!call)
        return ncclSystemError;
    *call = (struct tutti_rma_call){.descriptor_count = count};
    memcpy(call->descriptors, descriptors, bytes);
    wait.peer = descriptors->peer;
    return add_call(group, function, comm, &wait);
}

ncclResult_t pncclWaitSignal(int nDesc, ncclWaitSignalDesc_t *signalDescs, ncclComm_t comm, hipStream_t stream) {
    return tutti_group_leave(add_wait(tutti_group_enter(), "ncclWaitSignal", nDesc, signalDescs, comm, stream));
}
TUTTI_EXPORT(ncclWaitSignal);
