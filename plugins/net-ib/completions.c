#include "plugins/net-ib/completions.h"

#include "plugins/common/array.h"

#include <errno.h>

/* A queue's memory is pinned, so a device's first is small, and each further one is twice as large. */
enum { SMALLEST_QUEUE = 4096, LARGEST_QUEUE = 65536, POLL_BATCH = 16 };
/* A work request's id holds the inbox's serial number, its slot, and the connection's own 16 bits. The serial number
 * keeps a completion that outlives its queue pair from the slot's next user. */
enum { SLOT_SHIFT = 16, SERIAL_SHIFT = 32 };

struct ib_completion_queue {
    struct ib_completion_queue *next;
    struct ibv_cq *cq;
    unsigned size, reserved; /* under the device's queues_lock */
    atomic_bool is_broken;
    pthread_mutex_t lock; /* of polling, and of what follows */
    struct ib_inbox **inboxes;
    size_t slots;
    uint32_t last_serial;
};

void ib_completion_queue_break(struct ib_completion_queue *queue) {
    queue->is_broken = true;
}

static void deliver(struct ib_completion_queue *queue, const struct ibv_wc *found) {
    size_t slot = (uint16_t)(found->wr_id >> SLOT_SHIFT);
    struct ib_inbox *inbox = slot < queue->slots ? queue->inboxes[slot] : NULL;
    if (!inbox || inbox->first_id >> SLOT_SHIFT != found->wr_id >> SLOT_SHIFT)
        return;
    unsigned written = atomic_load_explicit(&inbox->written, memory_order_relaxed);
    /* Acquires the reader's last use of the entry. Only a card that invents completions can fill the ring. */
    if (written - atomic_load_explicit(&inbox->read, memory_order_acquire) > inbox->mask) {
        queue->is_broken = true;
        return;
    }
    inbox->ring[written & inbox->mask] = (struct ib_completion){(uint16_t)found->wr_id, (uint16_t)found->status,
                                                                found->vendor_err, found->imm_data, found->byte_len};
    /* Releases the entry, and the data whose arrival it tells of, to the connection's thread. */
    atomic_store_explicit(&inbox->written, written + 1, memory_order_release);
}

static void drain(struct ib_completion_queue *queue) {
    struct ibv_wc found[POLL_BATCH];
    for (int count = POLL_BATCH; count == POLL_BATCH;) {
        count = ibv_poll_cq(queue->cq, POLL_BATCH, found);
        if (count < 0)
            queue->is_broken = true;
        for (int i = 0; i < count; i++)
            deliver(queue, &found[i]);
    }
}

bool ib_inbox_fill(struct ib_inbox *inbox) {
    struct ib_completion_queue *queue = inbox->queue;
    if (pthread_mutex_trylock(&queue->lock) == 0) {
        drain(queue);
        pthread_mutex_unlock(&queue->lock);
    }
    return !queue->is_broken;
}

bool ib_inbox_take(struct ib_inbox *inbox, struct ib_completion *completion) {
    unsigned read = atomic_load_explicit(&inbox->read, memory_order_relaxed);
    if (read == atomic_load_explicit(&inbox->written, memory_order_acquire))
        return false;
    *completion = inbox->ring[read & inbox->mask];
    atomic_store_explicit(&inbox->read, read + 1, memory_order_release);
    return true;
}

static struct ib_completion_queue *find_or_add_queue(struct ib_device *device, unsigned room) {
    unsigned size = SMALLEST_QUEUE;
    for (struct ib_completion_queue *queue = device->queues; queue; queue = queue->next) {
        if (!queue->is_broken && queue->reserved + room <= queue->size)
            return queue;
        size = size < LARGEST_QUEUE ? 2 * size : size;
    }
    size = size < device->max_completions ? size : device->max_completions;
    struct ib_completion_queue *queue = malloc(sizeof *queue);
    if (!queue)
        return NULL;
    *queue = (struct ib_completion_queue){
        .next = device->queues, .size = size > room ? size : room, .lock = PTHREAD_MUTEX_INITIALIZER};
    queue->cq = ibv_create_cq(device->context, (int)queue->size, queue, NULL, 0);
    if (queue->cq)
        return device->queues = queue;
    int error = errno;
    free(queue);
    errno = error;
    return NULL;
}

static void drop_if_unused(struct ib_device *device, struct ib_completion_queue *queue) {
    if (queue->reserved)
        return;
    struct ib_completion_queue **link = &device->queues;
    while (*link != queue)
        link = &(*link)->next;
    *link = queue->next;
    ibv_destroy_cq(queue->cq);
    free(queue->inboxes);
    free(queue);
}

static bool take_slot(struct ib_completion_queue *queue, struct ib_inbox *inbox) {
    size_t slot = 0;
    pthread_mutex_lock(&queue->lock);
    while (slot < queue->slots && queue->inboxes[slot])
        slot++;
    bool has_slot =
        slot < queue->slots || tutti_array_grow(&queue->inboxes, &queue->slots, slot + 1, sizeof(struct ib_inbox *));
    if (has_slot) {
        inbox->queue = queue;
        inbox->cq = queue->cq;
        inbox->first_id = (uint64_t)++queue->last_serial << SERIAL_SHIFT | slot << SLOT_SHIFT;
        queue->inboxes[slot] = inbox;
        queue->reserved += inbox->room;
    }
    pthread_mutex_unlock(&queue->lock);
    return has_slot;
}

struct ib_inbox *ib_inbox_open(struct ib_device *device, unsigned room) {
    unsigned length = 1;
    while (length < room)
        length *= 2;
    struct ib_inbox *inbox = malloc(sizeof *inbox + length * sizeof *inbox->ring);
    if (!inbox)
        return NULL;
    *inbox = (struct ib_inbox){.room = room, .mask = length - 1};
    pthread_mutex_lock(&device->queues_lock);
    struct ib_completion_queue *queue = find_or_add_queue(device, room);
    int error = queue ? ENOMEM : errno;
    bool is_open = queue && take_slot(queue, inbox);
    if (queue)
        drop_if_unused(device, queue);
    pthread_mutex_unlock(&device->queues_lock);
    if (is_open)
        return inbox;
    free(inbox);
    errno = error;
    return NULL;
}

void ib_inbox_close(struct ib_device *device, struct ib_inbox *inbox) {
    if (!inbox)
        return;
    struct ib_completion_queue *queue = inbox->queue;
    pthread_mutex_lock(&queue->lock);
    queue->inboxes[(uint16_t)(inbox->first_id >> SLOT_SHIFT)] = NULL;
    /* Some drivers leave a destroyed queue pair's completions in the queue, where they take up the reserved room. */
    drain(queue);
    pthread_mutex_unlock(&queue->lock);
    pthread_mutex_lock(&device->queues_lock);
    queue->reserved -= inbox->room;
    drop_if_unused(device, queue);
    pthread_mutex_unlock(&device->queues_lock);
    free(inbox);
}
