/* The host's end of the mailboxes (kernels/hip/mailboxes.h). */
#include "core/gpu/gpu.h"

#include "core/gpu/exit.h"
#include "core/gpu/ipc_thread.h"

/* The kernel that lands letters may be queued behind one that waits for the origin, which waits for its put. So once
 * the inbox has stood full for this long, further letters overflow into the heap. */
#define OVERFLOW_AFTER (20 * TUTTI_MILLISECOND)

struct tutti_overflow {
    TAILQ_ENTRY(tutti_overflow) node;
    uint64_t address;
    size_t size;
    char data[];
};

static bool advance_outbox(struct tutti_gpu_one_sided *one_sided) {
    struct tutti_gpu_mailbox *outbox = &one_sided->mailboxes->outbox;
    struct tutti_put *put = &one_sided->put;
    const bool is_sent = put->data && put->is_sent;
    if (is_sent) {
        put->data = NULL;
        tutti_gpu_store(&outbox->emptied, outbox->emptied + 1);
    }
    if (put->data || tutti_gpu_load(&outbox->filled) == outbox->emptied)
        return is_sent;
    const struct tutti_gpu_letter *letter = &outbox->letters[outbox->emptied % TUTTI_GPU_LETTERS];
    *put = (struct tutti_put){letter->header, .data = letter->data};
    one_sided->target = (int)letter->to;
    tutti_rma_send(one_sided->rma, one_sided->target, put);
    return true;
}

uint64_t tutti_mailboxes_count_landed(const struct tutti_rma_device *device) {
    return tutti_gpu_load(&((const struct tutti_gpu_one_sided *)device)->mailboxes->inbox.emptied);
}

static bool try_to_fill(struct tutti_gpu_mailbox *inbox, uint64_t address, const char *data, size_t size) {
    if (inbox->filled - tutti_gpu_load(&inbox->emptied) == TUTTI_GPU_LETTERS)
        return false;
    struct tutti_gpu_letter *letter = &inbox->letters[inbox->filled % TUTTI_GPU_LETTERS];
    memcpy(letter->data, data, size);
    letter->header.size = size;
    letter->to = address;
    tutti_gpu_store(&inbox->filled, inbox->filled + 1);
    return true;
}

size_t tutti_mailboxes_post_letter(struct tutti_rma_device *device, uint64_t address, const char *data, size_t size) {
    struct tutti_gpu_one_sided *one_sided = tutti_one_sided_of(device);
    size = tutti_min(size, TUTTI_GPU_LETTER_BYTES);
    if (TAILQ_EMPTY(&one_sided->overflow) && try_to_fill(&one_sided->mailboxes->inbox, address, data, size))
        return size;
    if (!one_sided->full_since)
        one_sided->full_since = tutti_now();
    if (!one_sided->rma->is_taking_in && tutti_now() - one_sided->full_since < OVERFLOW_AFTER)
        return 0;
    struct tutti_overflow *letter = malloc(sizeof *letter + size);
    if (!letter) {
        tutti_health_fail(one_sided->gpu->health, ncclSystemError,
                          "out of memory for a put that the GPU is too busy for");
        return 0;
    }
    *letter = (struct tutti_overflow){.address = address, .size = size};
    memcpy(letter->data, data, size);
    TAILQ_INSERT_TAIL(&one_sided->overflow, letter, node);
    return size;
}

static bool advance_inbox(struct tutti_gpu_one_sided *one_sided, bool is_waiting) {
    struct tutti_gpu_mailboxes *mailboxes = one_sided->mailboxes;
    const uint64_t emptied = tutti_gpu_load(&mailboxes->inbox.emptied);
    const bool moved = emptied != one_sided->last_emptied;
    one_sided->last_emptied = emptied;
    if (moved)
        one_sided->full_since = 0;
    for (const struct tutti_overflow *letter;
         (letter = TAILQ_FIRST(&one_sided->overflow)) &&
         try_to_fill(&mailboxes->inbox, letter->address, letter->data, letter->size);)
        free(TUTTI_POP(&one_sided->overflow, node));
    /* Once the process exits, the runtime may be gone, unless an exit handler is still using it. */
    const bool may_launch = !tutti_exit_time() || one_sided->rma->landing_waiters;
    if (emptied < mailboxes->inbox.filled && !is_waiting && may_launch &&
        tutti_gpu_load(&mailboxes->last_landing) == one_sided->landings) {
        struct tutti_gpu_wait_signal arguments = one_sided->landing;
        arguments.ticket = one_sided->landings + 1;
        one_sided->landings += tutti_ipc_thread_land(
            one_sided->gpu->ipc_thread, one_sided->gpu->kernel.loaded.functions[TUTTI_GPU_WAIT_SIGNAL], &arguments);
    }
    return moved;
}

bool tutti_mailboxes_advance(struct tutti_rma_device *device) {
    struct tutti_gpu_one_sided *one_sided = tutti_one_sided_of(device);
    const struct tutti_gpu_mailboxes *mailboxes = one_sided->mailboxes;
    const uint64_t awaited = tutti_gpu_load(&mailboxes->awaited);
    if (awaited)
        tutti_rma_check_wait(one_sided->rma, awaited - 1);
    const bool has_sent = advance_outbox(one_sided), has_landed = advance_inbox(one_sided, awaited);
    device->is_expected =
        (awaited && one_sided->rma->links[tutti_signal_origin(one_sided->rma, awaited - 1)].is_announced) ||
        tutti_gpu_load(&mailboxes->last_call) < one_sided->last_relaying;
    return has_sent || has_landed;
}

uint64_t *tutti_mailboxes_close_inbox(struct tutti_rma_device *device) {
    struct tutti_gpu_mailboxes *mailboxes = tutti_one_sided_of(device)->mailboxes;
    *tutti_shared_word(&mailboxes->is_closed) = 1;
    return &mailboxes->is_landing;
}

/* `awaited` is 0 if there is no wait. */
static void note_wait(struct tutti_gpu_one_sided *one_sided, bool sends, uint64_t awaited, uint64_t progress, int peer,
                      struct tutti_waits *waits) {
    __auto_type wait = &one_sided->waits[sends];
    if (awaited != wait->awaited || progress != wait->progress)
        *wait = (__typeof__(*wait)){awaited, progress, tutti_now()};
    if (awaited)
        tutti_gpu_add_long_wait(
            waits,
            (struct tutti_call_entry){
                {.on_gpu = true, .collective = sends ? TUTTI_PUT_SIGNAL : TUTTI_WAIT_SIGNAL}, peer, sends},
            wait->since);
}

void tutti_mailboxes_read_reports(struct tutti_gpu_one_sided *one_sided, bool has_stopped, struct tutti_waits *waits) {
    const struct tutti_gpu_mailboxes *mailboxes = one_sided->mailboxes;
    const struct tutti_rma *rma = one_sided->rma;
    if (has_stopped && tutti_gpu_load(&mailboxes->watch.failure))
        tutti_health_fail(rma->health, ncclInvalidUsage, "this rank has put to window %zu, which %s has deregistered",
                          (size_t)tutti_gpu_load(&mailboxes->watch.own[0]),
                          tutti_oob_name(rma->peers->oob, (int)tutti_gpu_load(&mailboxes->watch.own[1])).text);
    const uint64_t awaited = tutti_gpu_load(&mailboxes->awaited), signal = awaited ? awaited - 1 : 0;
    const struct tutti_signal *counters = tutti_signal_at(rma, signal);
    note_wait(one_sided, false, awaited, tutti_gpu_load(&counters->relayed) + tutti_gpu_load(&counters->direct),
              tutti_signal_origin(rma, signal), waits);
    const uint64_t emptied = tutti_gpu_load(&mailboxes->outbox.emptied);
    note_wait(one_sided, true, tutti_gpu_load(&mailboxes->outbox.filled) > emptied, emptied, one_sided->target, waits);
}

void tutti_gpu_one_sided_free(struct tutti_gpu_one_sided *one_sided) {
    if (one_sided)
        TUTTI_FREE_ALL(&one_sided->overflow, node);
    free(one_sided);
}
