#include "core/gpu/backend.h"

#include "core/gpu/gpu.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <sys/mman.h>

/* A peer maps a window on its IPC thread, which may be waiting for its GPU. After this long, puts are relayed. */
#define WAIT_FOR_IMPORTS (10 * TUTTI_SECOND)

enum { BYTES_PER_BLOCK = 64 * 1024 };

/* ---- Starting ---- */

/* Returns where kernels find, in a rank's board, what has this place in the own one; or 0. */
static tutti_gpu_address in_board(const struct tutti_gpu_one_sided *one_sided, int rank, const void *place) {
    const tutti_gpu_address board = one_sided->boards[rank];
    return board ? board + (size_t)((const char *)place - (const char *)one_sided->rma->board) : 0;
}

/* The resources take the mapping, since a kernel may outlive the communicator. */
static ncclResult_t pin_board(struct tutti_gpu_one_sided *one_sided, int rank, struct tutti_mapping mapping) {
    const struct tutti_gpu_memory *board = tutti_resources_try_pin(one_sided->gpu->resources, mapping);
    if (!board)
        return TUTTI_FAIL(ncclUnhandledCudaError, "cannot pin the memory for signals: %s",
                          tutti_runtime_refusal().text);
    one_sided->boards[rank] = board->address;
    return ncclSuccess;
}

static ncclResult_t equip(struct tutti_gpu_one_sided *one_sided) {
    const struct tutti_gpu *gpu = one_sided->gpu;
    const struct tutti_rma *rma = one_sided->rma;
    const int rank = gpu->peers->oob->rank;
    struct tutti_gpu_memory *mailboxes = NULL, *lock = NULL;
    uint64_t key = 0;
    ncclResult_t result;
    if ((result = tutti_random(&key, sizeof key)) ||
        (result = tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE, sizeof *one_sided->mailboxes,
                                           &mailboxes)) ||
        (result = tutti_resources_allocate(gpu->resources, TUTTI_PRIVATE_RESOURCE, sizeof key, &lock)))
        return result;
    char *board = mmap(NULL, rma->board_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, rma->board_fd, 0);
    if (board == MAP_FAILED)
        return TUTTI_FAIL(ncclSystemError, "cannot map the memory for signals: %s", tutti_errno_text(errno));
    if ((result = pin_board(one_sided, rank, (struct tutti_mapping){.start = board, .size = rma->board_bytes})))
        return result;
    one_sided->mailboxes = mailboxes->pointer;
    one_sided->landing = (struct tutti_gpu_wait_signal){gpu->kernel.state,
                                                        gpu->kernel.status_address,
                                                        mailboxes->address,
                                                        .signals = in_board(one_sided, rank, tutti_signal_at(rma, 0)),
                                                        .lock = lock->address,
                                                        .key = key | 1,
                                                        .threads = gpu->kernel.threads};
    return ncclSuccess;
}

static ncclResult_t start(struct tutti_rma *rma, struct tutti_rma_device **started) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)rma->gpu;
    ncclResult_t result = gpu->started ? ncclSuccess : tutti_gpu_start(gpu);
    if (result)
        return result;
    struct tutti_gpu_one_sided *one_sided =
        calloc(1, sizeof *one_sided + (size_t)gpu->peers->oob->nranks * sizeof *one_sided->boards);
    if (!one_sided)
        return TUTTI_OUT_OF_MEMORY("one-sided calls");
    one_sided->gpu = gpu;
    one_sided->rma = rma;
    TAILQ_INIT(&one_sided->overflow);
    if ((result = TUTTI_ON_DEVICE(gpu->device.index, equip(one_sided)))) {
        free(one_sided);
        return result;
    }
    gpu->one_sided = one_sided;
    *started = &one_sided->device;
    return ncclSuccess;
}

/* ---- Launching ---- */

static ncclResult_t launch_put(struct tutti_gpu_one_sided *one_sided, const struct tutti_operation *operation) {
    struct tutti_gpu *gpu = one_sided->gpu;
    const struct tutti_rma *rma = one_sided->rma;
    const struct tutti_rma_call *call = operation->argument;
    const struct tutti_put_header *header = &call->put.header;
    const int own = gpu->peers->oob->rank, target = operation->peer;
    const size_t signal = tutti_signal_number(rma, own, (int)(header->signal >> 32), (int)(uint32_t)header->signal);
    const size_t blocks = call->direct_address ? tutti_min(header->size / BYTES_PER_BLOCK + 1,
                                                           tutti_min(gpu->kernel.channels, TUTTI_PUT_BLOCKS))
                                               : 1;
    struct tutti_gpu_put put = {gpu->kernel.state,
                                gpu->kernel.status_address,
                                one_sided->landing.mailboxes,
                                .from = (uintptr_t)operation->input,
                                .to = call->direct_address,
                                .gate = in_board(one_sided, target, &rma->board->gates[header->window % TUTTI_GATES]),
                                .record = in_board(one_sided, target, &rma->board->peers[own]),
                                .signal = in_board(one_sided, target, tutti_signal_at(rma, signal)),
                                .own_record = in_board(one_sided, own, &rma->board->peers[target]),
                                .header = *header,
                                .ticket = call->ticket,
                                .target = (uint32_t)target,
                                .threads = gpu->kernel.threads,
                                .blocks = (uint32_t)blocks};
    if (!put.signal || (header->size && !put.to)) {
        one_sided->last_relaying = tutti_max(one_sided->last_relaying, call->ticket ? call->ticket : UINT64_MAX);
        tutti_rma_wake(one_sided->rma);
    }
    return tutti_gpu_launch_alone(gpu, (struct tutti_dispatch){gpu->kernel.loaded.functions[TUTTI_GPU_PUT], put.blocks,
                                                               put.threads, operation->stream, &put});
}

static ncclResult_t launch_waits(struct tutti_gpu_one_sided *one_sided, const struct tutti_operation *operation) {
    struct tutti_gpu *gpu = one_sided->gpu;
    const struct tutti_rma_call *call = operation->argument;
    const ncclWaitSignalDesc_t *next = call->descriptors, *end = next + call->descriptor_count;
    ncclResult_t result = ncclSuccess;
    while (!result && next < end) {
        struct tutti_gpu_wait_signal wait = one_sided->landing;
        for (; next < end && wait.count < TUTTI_GPU_WAITS_PER_LAUNCH; next++, wait.count++) {
            wait.waits[wait.count].signal =
                (uint32_t)tutti_signal_number(one_sided->rma, next->peer, next->ctx, next->sigIdx);
            wait.waits[wait.count].count = (uint32_t)next->opCnt;
        }
        wait.ticket = next == end ? call->ticket : 0;
        result =
            tutti_gpu_launch_alone(gpu, (struct tutti_dispatch){gpu->kernel.loaded.functions[TUTTI_GPU_WAIT_SIGNAL], 1,
                                                                wait.threads, operation->stream, &wait});
    }
    return result;
}

static ncclResult_t launch_on_device(struct tutti_gpu_one_sided *one_sided, const struct tutti_operation *operation) {
    struct tutti_rma_call *call = operation->argument;
    uint64_t capture = 0;
    const ncclResult_t result = tutti_gpu_find_capture(operation->stream, &capture);
    if (!result && call->is_deferred && capture != call->capture)
        return TUTTI_FAIL(ncclInvalidUsage, TUTTI_CAPTURE_CHANGED);
    call->ticket = capture ? 0 : one_sided->rma->last_ticket + 1;
    if (!atomic_exchange(&one_sided->device.has_launched, true))
        tutti_rma_wake(one_sided->rma);
    return result ? result : (operation->sends ? launch_put : launch_waits)(one_sided, operation);
}

static ncclResult_t launch(struct tutti_rma_device *device, const struct tutti_operation *operation) {
    struct tutti_gpu_one_sided *one_sided = tutti_one_sided_of(device);
    return TUTTI_ON_DEVICE(one_sided->gpu->device.index, launch_on_device(one_sided, operation));
}

static bool needs_thread(const struct tutti_rma *rma, const struct tutti_operation *operation) {
    return !rma->device && (uintptr_t)operation->stream != TUTTI_GPU_STREAM_PER_THREAD;
}

static ncclResult_t defer(const struct tutti_rma *rma, const struct tutti_operation *operation) {
    struct tutti_rma_call *call = operation->argument;
    call->is_deferred = true;
    if ((uintptr_t)operation->stream == TUTTI_GPU_STREAM_PER_THREAD)
        return TUTTI_FAIL(ncclInvalidUsage, "a one-sided call on the per-thread stream cannot wait in the background "
                                            "for other calls. Give it a group of its own, or another stream");
    return TUTTI_ON_DEVICE(rma->gpu->device, tutti_gpu_find_capture(operation->stream, &call->capture));
}

static bool has_ended(const struct tutti_rma_device *device, uint64_t ticket) {
    return tutti_gpu_load(&((const struct tutti_gpu_one_sided *)device)->mailboxes->last_call) >= ticket;
}

/* ---- Sharing windows ---- */

static void describe(const struct tutti_rma_device *device, struct tutti_window_card *card) {
    const struct tutti_gpu *gpu = ((const struct tutti_gpu_one_sided *)device)->gpu;
    card->gpu = gpu->peers->settings->p2p_disable ? 0 : gpu->device.identity;
    card->has_coherent_bus = gpu->device.coherent_bus;
}

/* These are the conditions for reading a registered buffer in place. */
static bool may_map(const struct tutti_gpu *gpu, const struct tutti_window_card *cards, int rank) {
    const struct tutti_oob *oob = gpu->peers->oob;
    const struct tutti_peer_info *own = &oob->peer_infos[oob->rank], *other = &oob->peer_infos[rank];
    if (rank == oob->rank || own->machine != other->machine || own->sharing != other->sharing ||
        !cards[oob->rank].gpu || !cards[rank].gpu)
        return false;
    const int index = tutti_device_find(cards[rank].gpu);
    return index == gpu->device.index || (gpu->device.coherent_bus && cards[rank].has_coherent_bus &&
                                          (index < 0 || tutti_device_can_reach(&gpu->device, index)));
}

static ncclResult_t export_window(struct tutti_gpu *gpu, const struct tutti_window *window,
                                  const struct tutti_window_card *cards, struct tutti_window_grant *grants) {
    const struct tutti_oob *oob = gpu->peers->oob;
    struct tutti_export *export = window->registration ? tutti_exports_of_region(gpu, window->registration) : NULL;
    if (!export)
        return ncclSuccess;
    for (int rank = 0; rank < oob->nranks; rank++)
        if (may_map(gpu, cards, rank))
            tutti_export_offer(export, rank);
    const int64_t due = tutti_now() + WAIT_FOR_IMPORTS;
    for (int rank = 0; rank < oob->nranks; rank++) {
        const tutti_gpu_address base = may_map(gpu, cards, rank) ? tutti_export_locate(export, rank, due) : 0;
        grants[rank].address = base ? base + (window->gpu_address - (uintptr_t) export->base) : 0;
    }
    return ncclSuccess;
}

static void grant(struct tutti_rma_device *device, const struct tutti_window *window,
                  const struct tutti_window_card *cards, struct tutti_window_grant *grants) {
    struct tutti_gpu *gpu = tutti_one_sided_of(device)->gpu;
    const ncclResult_t result = TUTTI_ON_DEVICE(gpu->device.index, export_window(gpu, window, cards, grants));
    if (result)
        tutti_health_escalate(gpu->health, result);
    grants[gpu->peers->oob->rank].address = window->gpu_address;
}

static void accept_grant(struct tutti_rma_device *device, int rank, const struct tutti_window_card *card,
                         uint64_t address, struct tutti_mapping board, struct tutti_window_part *part) {
    struct tutti_gpu_one_sided *one_sided = tutti_one_sided_of(device);
    const struct tutti_gpu *gpu = one_sided->gpu;
    struct tutti_device_guard guard;
    ncclResult_t result = tutti_device_enter(gpu->device.index, &guard);
    if (result) {
        tutti_mapping_release(&board);
        tutti_health_escalate(gpu->health, result);
        return;
    }
    if (board.start && (result = pin_board(one_sided, rank, board)))
        tutti_health_escalate(gpu->health, result);
    const int other = card->gpu && tutti_in_same_process(gpu, rank) ? tutti_device_find(card->gpu) : -1;
    if (other < 0 || tutti_device_reach(&gpu->device, other))
        part->pointer = (char *)address; /* NOLINT(performance-no-int-to-ptr) */
    tutti_device_leave(&guard);
    part->is_direct = part->pointer && card->has_gate && one_sided->boards[rank];
    if (part->pointer && !part->is_direct)
        tutti_log(NCCL_LOG_INFO, "rank %d's puts to a window of rank %d go through the host, since %s",
                  gpu->peers->oob->rank, rank,
                  card->has_gate ? "the two share no host memory" : "that rank has too many windows");
}

static const struct tutti_rma_device_table table = {start,
                                                    launch,
                                                    needs_thread,
                                                    defer,
                                                    has_ended,
                                                    describe,
                                                    grant,
                                                    accept_grant,
                                                    tutti_mailboxes_advance,
                                                    tutti_mailboxes_post_letter,
                                                    tutti_mailboxes_count_landed,
                                                    tutti_mailboxes_close_inbox};
const struct tutti_rma_device_table *const tutti_gpu_rma = &table;
