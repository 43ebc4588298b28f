/* The GPU's part in one-sided calls (core/rma/device.h). one_sided.c launches the kernels and shares windows between
 * GPUs, and mailboxes.c serves the kernels. The rank's struct tutti_gpu owns the state. */
#ifndef TUTTI_GPU_ONE_SIDED_H
#define TUTTI_GPU_ONE_SIDED_H

#include "core/rma/device.h"
#include "kernels/hip/mailboxes.h"

struct tutti_gpu_one_sided {
    struct tutti_rma_device device;
    struct tutti_gpu *gpu;
    struct tutti_rma *rma;
    struct tutti_gpu_mailboxes *mailboxes;
    struct tutti_gpu_wait_signal landing; /* the arguments of a launch that only lands letters */

    /* The thread that runs calls writes this. */
    _Atomic uint64_t last_relaying; /* the ticket of the last put that is sure to be relayed; UINT64_MAX for a graph */

    /* These are under the RMA lock. */
    struct tutti_put put; /* the outbox's oldest letter, if it has data */
    atomic_int target;    /* of that letter. The proxy reads it too. */
    TAILQ_HEAD(, tutti_overflow) overflow;
    int64_t full_since;
    uint64_t landings, last_emptied;

    /* The proxy notes here since when a kernel has waited for a signal (0), or for the outbox (1). */
    struct {
        uint64_t awaited, progress;
        int64_t since;
    } waits[2];

    tutti_gpu_address boards[]; /* by rank; 0 if it is not mapped */
};

static inline struct tutti_gpu_one_sided *tutti_one_sided_of(struct tutti_rma_device *device) {
    return (struct tutti_gpu_one_sided *)device;
}

/* These are entries of the device's table. */
bool tutti_mailboxes_advance(struct tutti_rma_device *device);
size_t tutti_mailboxes_post_letter(struct tutti_rma_device *device, uint64_t address, const char *data, size_t size);
uint64_t tutti_mailboxes_count_landed(const struct tutti_rma_device *device);
uint64_t *tutti_mailboxes_close_inbox(struct tutti_rma_device *device);

/* The proxy calls this. It fails the communicator if a kernel has, and lists the waits that have become long. */
void tutti_mailboxes_read_reports(struct tutti_gpu_one_sided *one_sided, bool has_stopped, struct tutti_waits *waits);
/* The state may be null. */
void tutti_gpu_one_sided_free(struct tutti_gpu_one_sided *one_sided);

#endif
