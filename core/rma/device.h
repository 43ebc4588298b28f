/* One-sided calls reach a GPU through this table, which the GPU back end fills in. The back end owns the device. */
#ifndef TUTTI_RMA_DEVICE_H
#define TUTTI_RMA_DEVICE_H

#include "core/rma/window.h"

struct tutti_rma_device {
    atomic_bool has_launched; /* so a kernel may post to the host at any time */
    atomic_bool is_expected;  /* a kernel is about to need the RMA thread, or is waiting for it */
};

struct tutti_rma_device_table {
    /* ---- For the thread that runs calls. The functions report their failures. ---- */

    ncclResult_t (*start)(struct tutti_rma *rma, struct tutti_rma_device **started);
    /* Puts an operation on its stream. Outside a capture, it gives the call a ticket for has_ended. */
    ncclResult_t (*launch)(struct tutti_rma_device *device, const struct tutti_operation *operation);
    /* These two need no started device. The first says whether a launch may wait for the GPU, and can be left to
     * another thread. The second notes what that thread must know. */
    bool (*needs_thread)(const struct tutti_rma *rma, const struct tutti_operation *operation);
    ncclResult_t (*defer)(const struct tutti_rma *rma, const struct tutti_operation *operation);
    bool (*has_ended)(const struct tutti_rma_device *device, uint64_t ticket);
    /* These are the steps of sharing a window with the GPUs of the host. The first completes this rank's card. The
     * second has the peers map the window, and notes where. The third takes a peer's grant and, if given, its board. */
    void (*describe)(const struct tutti_rma_device *device, struct tutti_window_card *card);
    void (*grant)(struct tutti_rma_device *device, const struct tutti_window *window,
                  const struct tutti_window_card *cards, struct tutti_window_grant *grants);
    void (*accept)(struct tutti_rma_device *device, int rank, const struct tutti_window_card *card, uint64_t address,
                   struct tutti_mapping board, struct tutti_window_part *part);

    /* ---- For the holder of the RMA lock. None calls the GPU's runtime, or waits. ---- */

    /* Relays what kernels have put, and sees to it that letters land. Returns whether anything moved. */
    bool (*advance)(struct tutti_rma_device *device);
    /* Takes some of the data as one letter, for an address on the GPU. Returns how much, which is 0 if it must wait. */
    size_t (*post_letter)(struct tutti_rma_device *device, uint64_t address, const char *data, size_t size);

    /* ---- For any thread ---- */

    uint64_t (*count_landed)(const struct tutti_rma_device *device);
    /* No further letter will land. Returns the word that is set while a kernel may still be landing one. */
    uint64_t *(*close_inbox)(struct tutti_rma_device *device);
};

#endif
