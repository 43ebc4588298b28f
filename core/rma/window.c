#include "core/rma/device.h"

#include "core/bootstrap/peer_info.h"
#include "core/mem/allocation.h"
#include "core/util/backoff.h"

#include <search.h>

#define TIME_FOR_ARRIVALS (100 * TUTTI_MILLISECOND)
/* A kernel that has begun a copy waits for nothing. If it has not ended by then, it has ended with its process. */
#define TIME_FOR_A_COPY (2 * TUTTI_SECOND)
#define BOARD UINT64_MAX
enum { TURNS_FOR_ARRIVALS = 1024 };

static void *by_serial; /* these two are under TUTTI_LOCK_MEMORY */
static uintptr_t last_serial;

static int compare_ids(const void *first, const void *second) {
    const struct tutti_window *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

static int compare_serials(const void *first, const void *second) {
    const struct tutti_window *a = first, *b = second;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

struct tutti_window *tutti_window_of(ncclWindow_t handle) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    struct tutti_window **node =
        tfind(&(struct tutti_window){.serial = (uintptr_t)handle}, &by_serial, compare_serials);
    struct tutti_window *window = node ? *node : NULL;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return window;
}

struct tutti_window *tutti_window_find(struct tutti_rma *rma, uint64_t id) {
    struct tutti_window **node = tfind(&(struct tutti_window){.id = id}, &rma->windows, compare_ids);
    return node ? *node : NULL;
}

static _Atomic uint64_t *gate_of(const struct tutti_window *window) {
    return tutti_shared_word(&window->rma->board->gates[window->id % TUTTI_GATES]);
}

/* ---- Opening ---- */

static bool enlist(struct tutti_window *window) {
    struct tutti_rma *rma = window->rma;
    pthread_mutex_lock(&rma->lock);
    window->id = ++rma->last_window;
    bool is_listed = tsearch(window, &rma->windows, compare_ids);
    pthread_mutex_unlock(&rma->lock);
    tutti_lock(TUTTI_LOCK_MEMORY);
    window->serial = ++last_serial;
    is_listed = is_listed && tsearch(window, &by_serial, compare_serials);
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return is_listed;
}

struct tutti_window *tutti_window_open(struct tutti_rma *rma, void *start, size_t size, uint64_t gpu_address,
                                       struct tutti_window_card *card) {
    const struct tutti_oob *oob = rma->peers->oob;
    *card = (struct tutti_window_card){(uintptr_t)start, size, .contexts = rma->contexts, .signals = rma->signals,
                                       .on_gpu = gpu_address != 0};
    if (!(gpu_address ? tutti_rma_start_device : tutti_rma_start)(rma))
        return NULL;
    struct tutti_window *window = calloc(1, sizeof *window + (size_t)oob->nranks * sizeof *window->parts);
    if (window) {
        *window = (struct tutti_window){.rma = rma, .start = start, .gpu_address = gpu_address};
        window->parts[oob->rank].size = size;
        rma->window_counts[card->on_gpu] += size != 0;
    }
    if (!window || !enlist(window)) {
        tutti_health_fail(rma->health, ncclSystemError, "out of memory for a window");
        if (window)
            tutti_window_close(window);
        return NULL;
    }
    if (gpu_address)
        rma->device_table->describe(rma->device, card);
    /* An older window may have the gate. Puts to this one are then relayed. */
    card->has_gate = gpu_address && atomic_compare_exchange_strong(gate_of(window), &(uint64_t){0}, window->id);
    return window;
}

static struct tutti_fd_name name_memory(int sender, uint64_t window_or_board) {
    return (struct tutti_fd_name){sender, TUTTI_RMA_CONN, .writable = true, .block = window_or_board};
}

static bool post_memory(const struct tutti_oob *oob, int rank, uint64_t name, int fd) {
    return tutti_peers_may_share_memory(&oob->peer_infos[oob->rank], &oob->peer_infos[rank]) &&
           oob->peer_infos[oob->rank].machine == oob->peer_infos[rank].machine &&
           !tutti_fd_socket_post_retrying(&oob->peer_infos[rank], rank, name_memory(oob->rank, name), fd);
}

static bool shares_process(const struct tutti_oob *oob, int rank) {
    return tutti_peers_share_process(&oob->peer_infos[oob->rank], &oob->peer_infos[rank]);
}

static void grant_host_memory(const struct tutti_window *window, struct tutti_window_grant *grants) {
    const struct tutti_oob *oob = window->rma->peers->oob;
    tutti_lock(TUTTI_LOCK_MEMORY);
    const struct tutti_memory_block *block = tutti_memory_find(window->start, window->parts[oob->rank].size);
    tutti_unlock(TUTTI_LOCK_MEMORY); /* the program does not free a block while it registers it */
    for (int rank = 0; block && rank < oob->nranks; rank++)
        if (!shares_process(oob, rank) && post_memory(oob, rank, window->id, block->fd))
            grants[rank] =
                (struct tutti_window_grant){(uint64_t)(window->start - block->region.start), .has_posted_block = true};
}

void tutti_window_grant(struct tutti_window *window, const struct tutti_window_card *cards,
                        struct tutti_window_grant *grants) {
    struct tutti_rma *rma = window->rma;
    const struct tutti_oob *oob = rma->peers->oob;
    for (int rank = 0; rank < oob->nranks; rank++) {
        if (cards[rank].contexts != rma->contexts || cards[rank].signals != rma->signals) {
            tutti_health_fail(rma->health, ncclInvalidUsage,
                              "this rank's numRmaCtx and numRmaSig are %d and %d, but those of %s are %d and %d",
                              rma->contexts, rma->signals, tutti_oob_name(oob, rank).text, cards[rank].contexts,
                              cards[rank].signals);
            return;
        }
    }
    if (!window->gpu_address) {
        grant_host_memory(window, grants);
        return;
    }
    rma->device_table->grant(rma->device, window, cards, grants);
    for (int rank = 0; rank < oob->nranks; rank++) {
        if (rank == oob->rank || !grants[rank].address || rma->links[rank].shares_board)
            continue;
        grants[rank].has_posted_board = post_memory(oob, rank, BOARD, rma->board_fd);
        rma->links[rank].shares_board = grants[rank].has_posted_board != 0;
    }
}

void tutti_window_accept(struct tutti_window *window, const struct tutti_window_card *cards,
                         const struct tutti_window_grant *grants) {
    struct tutti_rma *rma = window->rma;
    const struct tutti_oob *oob = rma->peers->oob;
    for (int rank = 0; rank < oob->nranks; rank++) {
        struct tutti_window_part *part = &window->parts[rank];
        const struct tutti_window_grant *grant = &grants[rank];
        struct tutti_mapping board = {0};
        if (rank != oob->rank) /* the RMA thread reads this rank's own */
            part->size = cards[rank].size;
        if (grant->has_posted_board)
            tutti_fd_socket_take(&rma->peers->fd_socket, name_memory(rank, BOARD), &board);
        if (grant->has_posted_block) {
            if (tutti_fd_socket_take(&rma->peers->fd_socket, name_memory(rank, window->id), &part->mapping))
                part->pointer = part->mapping.start + grant->address;
        } else if (grant->address) {
            rma->device_table->accept(rma->device, rank, &cards[rank], grant->address, board, part);
        } else if (!cards[rank].on_gpu && shares_process(oob, rank)) {
            part->pointer = (char *)cards[rank].start; /* NOLINT(performance-no-int-to-ptr) */
        }
    }
}

/* ---- Closing ---- */

static bool is_ending(const struct tutti_rma *rma) {
    return rma->backend.context->ended || tutti_health_result(rma->health);
}

/* A mark that outlasts its kernel is cleared, so that no other window waits for it. */
static void await_marks(const struct tutti_rma *rma, int rank, uint64_t *marks, int count) {
    const struct tutti_peer *peer = rma->peers->by_rank[rank];
    struct tutti_backoff backoff = {0};
    for (int i = 0; i < count; i++)
        while (*tutti_shared_word(&marks[i]))
            if (tutti_backoff_wait(&backoff, true) > TIME_FOR_A_COPY && (is_ending(rma) || (peer && peer->has_left)))
                *tutti_shared_word(&marks[i]) = 0;
}

static void await_landing(struct tutti_rma *rma, uint64_t letters) {
    const struct tutti_rma_device_table *table = rma->device_table;
    struct tutti_backoff backoff = {0};
    if (!letters)
        return;
    rma->landing_waiters++;
    while (table->count_landed(rma->device) < letters && !is_ending(rma))
        tutti_backoff_wait(&backoff, true);
    rma->landing_waiters--;
    if (table->count_landed(rma->device) < letters)
        await_marks(rma, rma->peers->oob->rank, table->close_inbox(rma->device), 1);
}

static void await_kernels(const struct tutti_window *window) {
    struct tutti_rma *rma = window->rma;
    const struct tutti_oob *oob = rma->peers->oob;
    atomic_compare_exchange_strong(gate_of(window), &(uint64_t){window->id}, 0);
    for (int rank = 0; rank < oob->nranks; rank++)
        if (rank == oob->rank || rma->links[rank].shares_board)
            await_marks(rma, rank, rma->board->peers[rank].writing, TUTTI_PUT_BLOCKS);
    await_landing(rma, window->last_letter);
}

/* A program may order a put before the window's end with a collective, and never wait for its signal. Peers may go on
 * putting to other windows, so this has a limit. The caller holds the lock. */
static void take_in_arrivals(struct tutti_rma *rma) {
    const int64_t end = tutti_now() + TIME_FOR_ARRIVALS;
    rma->is_taking_in = true;
    for (int turn = 0; !rma->is_stopped && tutti_rma_advance(rma) && (turn < TURNS_FOR_ARRIVALS || tutti_now() < end);)
        turn++;
    rma->is_taking_in = false;
}

void tutti_windows_drain(struct tutti_rma *rma) {
    if (!rma->is_started)
        return;
    pthread_mutex_lock(&rma->lock);
    take_in_arrivals(rma);
    const uint64_t letters = rma->letters;
    pthread_mutex_unlock(&rma->lock);
    await_landing(rma, letters);
}

void tutti_window_close(struct tutti_window *window) {
    struct tutti_rma *rma = window->rma;
    const struct tutti_oob *oob = rma->peers->oob;
    pthread_mutex_lock(&rma->lock);
    take_in_arrivals(rma);
    tdelete(window, &rma->windows, compare_ids);
    pthread_mutex_unlock(&rma->lock);
    tutti_lock(TUTTI_LOCK_MEMORY);
    tdelete(window, &by_serial, compare_serials);
    tutti_unlock(TUTTI_LOCK_MEMORY);
    if (window->gpu_address)
        await_kernels(window);
    rma->window_counts[window->gpu_address != 0] -= window->parts[oob->rank].size != 0;
    for (int rank = 0; rank < oob->nranks; rank++)
        tutti_mapping_release(&window->parts[rank].mapping);
    free(window);
}
