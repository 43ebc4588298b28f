/* The pinned memory through which a GPU's one-sided calls reach its host, and their kernels' arguments. It is both C
 * and C++.
 *
 * A put that cannot write to its target directly fills the outbox, which the host empties. The host fills the inbox
 * with data for the GPU's windows, and a kernel lands that. */
#ifndef TUTTI_KERNELS_HIP_MAILBOXES_H
#define TUTTI_KERNELS_HIP_MAILBOXES_H

#include "kernels/hip/memory.h"
#include "kernels/one_sided.h"

enum { TUTTI_GPU_LETTERS = 8, TUTTI_GPU_LETTER_BYTES = 256 * 1024, TUTTI_GPU_WAITS_PER_LAUNCH = 8 };

struct __attribute__((aligned(128))) tutti_gpu_letter {
    char data[TUTTI_GPU_LETTER_BYTES];
    struct tutti_put_header header; /* in the inbox, only the size */
    uint64_t to;                    /* in the outbox a rank, and in the inbox an address */
};

struct tutti_gpu_mailbox {
    struct tutti_gpu_letter letters[TUTTI_GPU_LETTERS];
    uint64_t filled, emptied;
};

struct tutti_gpu_mailboxes {
    struct tutti_gpu_mailbox outbox, inbox;
    uint64_t is_landing, is_closed;   /* a lease on the windows, as in tutti_gpu_lease */
    uint64_t awaited;                 /* one more than the number of the signal that a kernel waits for; or 0 */
    uint64_t last_call, last_landing; /* the tickets of the last launches that have ended */
    struct tutti_gpu_watch watch;     /* of a put that has failed. `own` has the window's id and the target. */
};

struct tutti_gpu_put {
    tutti_gpu_address state, status, mailboxes;
    tutti_gpu_address from, to; /* the second is 0 if the data is relayed */
    /* These three are in the target's board, and are 0 if that is not mapped. The record is of this rank. */
    tutti_gpu_address gate, record, signal;
    tutti_gpu_address own_record; /* of the target */
    struct tutti_put_header header;
    uint64_t ticket; /* 0 in a graph */
    uint32_t target, threads, blocks;
};

/* The kernel lands the inbox's letters while it waits. With no waits, it ends once it has none to land. */
struct tutti_gpu_wait_signal {
    tutti_gpu_address state, status, mailboxes, signals;
    tutti_gpu_address lock; /* of the inbox. It is held if it has the key, so it needs no setup. */
    uint64_t key, ticket;
    uint32_t threads, count;
    struct {
        uint32_t signal, count;
    } waits[TUTTI_GPU_WAITS_PER_LAUNCH];
};

#endif
