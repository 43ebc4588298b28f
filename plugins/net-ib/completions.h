/* Completion queues that a device's connections share. Any thread may poll one, and sorts what it finds into an inbox
 * for each connection. Only the thread that is using a connection reads that inbox, so a connection needs no lock, and
 * its errors are reported by its own calls.
 *
 * An overflow would fail all connections of a queue. So each inbox reserves room for every work request that its
 * connection can have posted, signalled or not: when a queue pair fails, they all complete. */
#ifndef TUTTI_NET_IB_COMPLETIONS_H
#define TUTTI_NET_IB_COMPLETIONS_H

#include "plugins/net-ib/device.h"

struct ib_completion {
    uint16_t work; /* what was added to the inbox's first_id to make the work request's id */
    uint16_t status;
    uint32_t vendor_error, immediate, size;
};

struct ib_inbox {
    struct ib_completion_queue *queue;
    struct ibv_cq *cq;
    uint64_t first_id;
    unsigned room, mask;
    atomic_uint written, read;
    struct ib_completion ring[];
};

/* `room` is the most work requests that can be posted and not yet taken. Returns null and sets errno on failure. */
struct ib_inbox *ib_inbox_open(struct ib_device *device, unsigned room);
/* The connection's queue pairs must be gone. The inbox may be null. */
void ib_inbox_close(struct ib_device *device, struct ib_inbox *inbox);

/* Polls the queue, unless another thread is doing so. Returns false if the queue has failed. */
bool ib_inbox_fill(struct ib_inbox *inbox);
bool ib_inbox_take(struct ib_inbox *inbox, struct ib_completion *completion);

/* Marks a queue as failed, so that no further connection gets it. `queue` is its ibv_cq's context. */
void ib_completion_queue_break(struct ib_completion_queue *queue);

#endif
