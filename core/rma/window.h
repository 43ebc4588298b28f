/* A window has a buffer on each rank of a communicator, into which the other ranks may put. The RMA state owns it.
 *
 * The ranks open a window in three steps. Between those they all-gather their cards, and then exchange their grants. A
 * step that fails also fails the communicator, so that no peer waits for it. */
#ifndef TUTTI_RMA_WINDOW_H
#define TUTTI_RMA_WINDOW_H

#include "core/rma/rma.h"

/* A card is what a rank tells all others of its part. */
struct tutti_window_card {
    uint64_t start, size;
    uint64_t gpu; /* its identity, if it knows the part and may share memory with peers; or 0 */
    int32_t contexts, signals;
    uint8_t on_gpu, has_gate, has_coherent_bus, unused[5];
};

/* A grant is what a rank has done for one peer on its host. */
struct tutti_window_grant {
    uint64_t address; /* where the peer's GPU has the part; or its offset in the block */
    uint32_t has_posted_block, has_posted_board;
};

struct tutti_window_part {
    size_t size;
    char *pointer;  /* where this rank's loads and stores reach it; or null */
    bool is_direct; /* this rank's kernels may put to it there */
    struct tutti_mapping mapping;
};

struct tutti_window {
    uint64_t id;      /* the same on all ranks */
    uintptr_t serial; /* the program's handle, which no other window of the process has ever had */
    struct tutti_rma *rma;
    void *registration; /* the caller's, of the same buffer */
    char *start;
    uint64_t gpu_address; /* 0 for ordinary host memory */
    uint64_t last_letter; /* under the RMA lock */
    struct tutti_window_part parts[];
};

/* The steps are for the thread that runs calls. The first returns null if it fails. The second fills in the grants for
 * the peers, and the third takes those from them. */
struct tutti_window *tutti_window_open(struct tutti_rma *rma, void *start, size_t size, uint64_t gpu_address,
                                       struct tutti_window_card *card);
void tutti_window_grant(struct tutti_window *window, const struct tutti_window_card *cards,
                        struct tutti_window_grant *grants);
void tutti_window_accept(struct tutti_window *window, const struct tutti_window_card *cards,
                         const struct tutti_window_grant *grants);
/* Takes in the puts that have arrived, and frees the window. From then on, nothing writes to the buffer. */
void tutti_window_close(struct tutti_window *window);
/* Takes in the puts that have arrived for any window, and waits until they have landed. */
void tutti_windows_drain(struct tutti_rma *rma);

/* Returns null if the handle, which may be anything, is not that of an open window. */
struct tutti_window *tutti_window_of(ncclWindow_t handle);
/* Returns null if the window is not open. The caller holds the RMA lock. */
struct tutti_window *tutti_window_find(struct tutti_rma *rma, uint64_t id);

static inline bool tutti_window_holds(const struct tutti_window_part *part, uint64_t offset, uint64_t size) {
    return offset <= part->size && size <= part->size - offset;
}

static inline ncclWindow_t tutti_window_handle(const struct tutti_window *window) {
    return (ncclWindow_t)window->serial; /* NOLINT(performance-no-int-to-ptr): it is never dereferenced */
}

#endif
