#include "core/gpu/gpu.h"

#include "core/gpu/ipc_thread.h"

#define WAIT_IN_CAPTURE (250 * TUTTI_MILLISECOND)

/* Reading in place saves a copy, and costs a lease and a wait for the reader. */
enum { LARGE_TRANSFER_BYTES = 128 * 1024 };

struct registration {
    struct tutti_handle handle;
    struct tutti_export *export;
};

struct span {
    tutti_gpu_address start, end;
};

struct tutti_captured_send {
    const struct tutti_gpu_connection *conn;
    struct span span;
    enum tutti_buffer buffer;
    struct span whole; /* covers all that the call sends from that buffer, so that one export serves for all */
};

static const void *as_pointer(tutti_gpu_address address) {
    return (const void *)address; /* NOLINT(performance-no-int-to-ptr): it is only compared */
}

static bool may_be_in_place(tutti_gpu_address start, size_t size) {
    return size > TUTTI_GPU_SMALL_BYTES && start % TUTTI_GPU_VECTOR_BYTES == 0;
}

/* ---- Registered buffers ---- */

static void end_registration(struct tutti_handle *handle) {
    tutti_export_release(((struct registration *)handle)->export);
}

ncclResult_t tutti_exports_add(struct tutti_backend *backend, struct tutti_region *region) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    struct tutti_pointer found = tutti_runtime.vendor->describe_pointer(region->start);
    struct tutti_device_guard guard;
    if (found.kind != TUTTI_DEVICE_MEMORY || found.device != gpu->device.index)
        return ncclSuccess;
    ncclResult_t result = tutti_device_enter(found.device, &guard);
    if (result)
        return result;
    struct tutti_export *export = tutti_export_create(gpu, (uintptr_t)region->start, region->size, true);
    tutti_device_leave(&guard);
    pthread_mutex_lock(&gpu->peers->registry->lock);
    gpu->exports.cache.handle_size = sizeof(struct registration);
    gpu->exports.cache.release = end_registration;
    struct registration *registration = export ? tutti_handle_add(&gpu->exports.cache, region) : NULL;
    if (registration)
        registration->export = export;
    pthread_mutex_unlock(&gpu->peers->registry->lock);
    if (export && !registration)
        tutti_export_release(export);
    return registration ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a registration");
}

struct tutti_export *tutti_exports_of_region(const struct tutti_gpu *gpu, struct tutti_region *region) {
    pthread_mutex_lock(&gpu->peers->registry->lock);
    const struct registration *registration = tutti_handle_find(&gpu->exports.cache, region);
    pthread_mutex_unlock(&gpu->peers->registry->lock);
    return registration ? registration->export : NULL;
}

/* The caller becomes a user of the export that this and the next function return. */
static struct tutti_export *take_registered(const struct tutti_gpu *gpu, tutti_gpu_address start, size_t size) {
    struct tutti_registry *registry = gpu->peers->registry;
    if (!registry->count)
        return NULL;
    pthread_mutex_lock(&registry->lock);
    struct tutti_region *region = tutti_registry_find(registry, as_pointer(start), size);
    const struct registration *registration = region ? tutti_handle_find(&gpu->exports.cache, region) : NULL;
    struct tutti_export *export = registration ? registration->export : NULL;
    if (export)
        export->users++;
    pthread_mutex_unlock(&registry->lock);
    return export;
}

/* ---- Captured calls ---- */

static struct tutti_capture_record *find_record(struct tutti_exports *exports) {
    if (!exports->record)
        exports->record = tutti_leases_find(&exports->leases, exports->graph, exports->capture);
    return exports->record;
}

/* A send that fits the receiver's slots ends before its receive has begun, and a program may rely on that. */
static bool is_exported_unasked(const struct tutti_gpu_connection *conn, size_t size) {
    const size_t buffered = (size_t)conn->channels * TUTTI_GPU_SIMPLE_SLOTS * conn->gpu->kernel.slot_bytes;
    return conn->gpu->peers->settings->graph_register && tutti_runtime.has_user_objects &&
           size >= LARGE_TRANSFER_BYTES && (conn->conn_index == TUTTI_COLLECTIVE_CONN || size > buffered);
}

/* Finds the capture's own export of the range. If there is none, and `whole` is given, it makes one of that. */
static struct tutti_export *take_own(const struct tutti_gpu_connection *conn, tutti_gpu_address start, size_t size,
                                     const struct span *whole) {
    struct tutti_capture_record *record = is_exported_unasked(conn, size) ? find_record(&conn->gpu->exports) : NULL;
    if (!record || !record->watch)
        return NULL;
    struct tutti_export *export = (struct tutti_export *)tutti_range_tree_find(&record->own, as_pointer(start), size);
    if (export)
        export->users++;
    else if (whole && (export = tutti_export_create(conn->gpu, whole->start, whole->end - whole->start, false)) &&
             tutti_capture_record_hold(record, export))
        tutti_range_tree_add(&record->own, &export->range, export->base, export->size);
    return export;
}

/* If memory runs out, the send is copied. */
static void list_send(struct tutti_exports *exports, const struct tutti_gpu_connection *conn, enum tutti_buffer buffer,
                      tutti_gpu_address start, size_t size) {
    const struct span span = {start, start + size};
    if (conn && conn->zero_copy && may_be_in_place(start, size) &&
        TUTTI_RESERVE(exports->sends, exports->send_capacity, exports->send_count + 1))
        exports->sends[exports->send_count++] = (struct tutti_captured_send){conn, span, buffer, span};
}

static void widen_to_buffers(struct tutti_exports *exports, size_t first) {
    struct span wholes[TUTTI_BIAS] = {{UINT64_MAX, 0}, {UINT64_MAX, 0}};
    for (size_t i = first; i < exports->send_count; i++) {
        const struct tutti_captured_send *send = &exports->sends[i];
        struct span *whole = &wholes[send->buffer];
        *whole = (struct span){tutti_min(whole->start, send->span.start), tutti_max(whole->end, send->span.end)};
    }
    for (size_t i = first; i < exports->send_count; i++)
        exports->sends[i].whole = wholes[exports->sends[i].buffer];
}

/* A call that copies a buffer may send from the library's own memory, which is freed without waiting for importers. */
static void list_collective(struct tutti_gpu *gpu, const struct tutti_operation *operation) {
    const struct tutti_plan *plan = operation->copies_input || operation->copies_output
                                        ? NULL
                                        : tutti_plan_cache_get(&gpu->backend.plans, &operation->call);
    const void *const buffers[] = {[TUTTI_INPUT] = operation->input, [TUTTI_OUTPUT] = operation->output};
    const unsigned size_log2 = tutti_type_log2(operation->call.type);
    const size_t first = gpu->exports.send_count;
    const int rounds = plan ? tutti_count_zero_copy_rounds(gpu, &operation->call, plan) : 0;
    for (int i = 0; i < rounds; i++) {
        const struct tutti_round *round = &plan->rounds[i];
        for (int j = 0; j < round->step_count && !round->overwrites_sends; j++) {
            const struct tutti_step *step = &plan->steps[round->first_step + j];
            if (step->action == TUTTI_SEND && step->range.buffer <= TUTTI_OUTPUT)
                list_send(&gpu->exports, gpu->connections.peers[step->peer].conns[TUTTI_COLLECTIVE_CONN],
                          operation->input == operation->output ? TUTTI_INPUT : step->range.buffer,
                          (uintptr_t)buffers[step->range.buffer] + (step->range.offset << size_log2),
                          step->count << size_log2);
        }
    }
    widen_to_buffers(&gpu->exports, first);
}

/* The sends are only listed, since the launch may turn out to need no mappings. Ended graphs go first, so that a peer
 * unmaps a freed buffer before it imports another that has the same address. */
void tutti_exports_begin_capture(struct tutti_gpu *gpu, hipGraph_t graph, uint64_t capture) {
    struct tutti_exports *exports = &gpu->exports;
    tutti_exports_collect(gpu);
    exports->graph = graph;
    exports->capture = capture;
    exports->record = NULL;
    exports->send_count = 0;
    exports->imports_due = 0;
    exports->needs_lease = false;
    TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend) {
        if (tutti_is_collective(operation))
            list_collective(gpu, operation);
        else if (operation->sends)
            list_send(exports, gpu->connections.peers[operation->peer].conns[TUTTI_SEND_RECV_CONN], TUTTI_INPUT,
                      (uintptr_t)operation->input, tutti_count_bytes(operation));
    }
}

static void ask_all_peers(struct tutti_gpu *gpu) {
    for (size_t i = 0; i < gpu->exports.send_count; i++) {
        const struct tutti_captured_send *send = &gpu->exports.sends[i];
        const size_t size = send->span.end - send->span.start;
        struct tutti_export *export = take_registered(gpu, send->span.start, size);
        if (!export && !(export = take_own(send->conn, send->span.start, size, &send->whole)))
            continue;
        tutti_export_offer(export, send->conn->peer->rank);
        tutti_export_release(export);
    }
    gpu->exports.imports_due = tutti_now() + WAIT_IN_CAPTURE;
}

/* Returns false if memory ran out. */
static bool keep_for_graph(struct tutti_exports *exports, struct tutti_export *export) {
    if (!find_record(exports) || !tutti_capture_record_hold(exports->record, export))
        return false;
    exports->needs_lease = exports->record->watch;
    return true;
}

ncclResult_t tutti_exports_end_capture(struct tutti_gpu *gpu, uint32_t blocks, tutti_gpu_address *lease) {
    struct tutti_exports *exports = &gpu->exports;
    *lease = 0;
    return exports->needs_lease ? tutti_leases_add(&exports->leases, exports->record, gpu->resources, blocks, lease)
                                : ncclSuccess;
}

/* ---- Any buffer ---- */

tutti_gpu_address tutti_exports_find(const struct tutti_gpu_connection *conn, tutti_gpu_address start, size_t size,
                                     bool captured) {
    struct tutti_gpu *gpu = conn->gpu;
    const int rank = conn->peer->rank;
    if (!may_be_in_place(start, size))
        return 0;
    if (captured && !gpu->exports.imports_due)
        ask_all_peers(gpu);
    struct tutti_export *export = take_registered(gpu, start, size);
    if (!export && !(captured && (export = take_own(conn, start, size, NULL))))
        return 0;
    if (captured)
        tutti_export_offer(export, rank);
    const tutti_gpu_address offset = start - (uintptr_t) export->base;
    tutti_gpu_address base = tutti_export_locate(export, rank, captured ? gpu->exports.imports_due : 0);
    if (!base && !captured) /* so that a buffer's first call copies, however quick the peer is */
        tutti_export_offer(export, rank);
    else if (!captured)
        export->last_ticket = gpu->order.tickets + 1;
    else if (base && tutti_export_needs_mapping(export, rank) && !keep_for_graph(&gpu->exports, export))
        base = 0;
    tutti_export_release(export);
    return base ? base + offset : 0;
}

bool tutti_exports_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_gpu *gpu = owner;
    const struct tutti_ipc_note *note = payload;
    if (gpu->started && note->action == TUTTI_IPC_ANSWER)
        tutti_export_table_take_answer(&gpu->exports.table, from->rank, note);
    else if (gpu->started && note->action < TUTTI_IPC_ANSWER)
        tutti_ipc_thread_add(gpu->ipc_thread, from->rank, note, &gpu->peers->fd_socket);
    return note->action <= TUTTI_IPC_ANSWER;
}

void tutti_exports_collect(struct tutti_gpu *gpu) {
    tutti_leases_collect(&gpu->exports.leases);
    tutti_export_table_collect(gpu);
}

void tutti_exports_stop(struct tutti_gpu *gpu) {
    tutti_leases_clear(&gpu->exports.leases);
    tutti_export_table_stop(gpu);
    free(gpu->exports.sends);
}
