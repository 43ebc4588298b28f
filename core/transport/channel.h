/* Moving a transfer along its channel. Every failure goes to the communicator's health, with its cause. */
#ifndef TUTTI_TRANSPORT_CHANNEL_H
#define TUTTI_TRANSPORT_CHANNEL_H

#include "core/transport/opening.h"

/* These fail the communicator and return TUTTI_FAILED, unless the second finds that its send did arrive. */
__attribute__((cold)) enum tutti_progress tutti_channel_break(struct tutti_channel *channel, const char *problem);
__attribute__((cold)) enum tutti_progress tutti_transfer_fail(struct tutti_transfer *transfer);

/* Only the channel's owner writes its counters. */
static inline void tutti_count(_Atomic uint64_t *counter) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + 1, memory_order_relaxed);
}

static inline void tutti_channel_count_transfer(struct tutti_channel *channel) {
    tutti_count(&channel->finished);
}

static inline enum tutti_progress tutti_transfer_poll(struct tutti_transfer *transfer) {
    struct tutti_channel *channel = transfer->channel;
    if (!channel->path) {
        tutti_count(&channel->idle_polls);
        return tutti_channel_open(channel);
    }
    enum tutti_progress progress = channel->path->advance(channel->path, transfer);
    if (progress == TUTTI_FAILED)
        return tutti_transfer_fail(transfer);
    tutti_count(progress == TUTTI_MOVED ? &channel->moves : &channel->idle_polls);
    if (transfer->finished)
        tutti_channel_count_transfer(channel);
    return progress;
}

/* Takes what the peer had sent before it left, and fails the communicator if the transfer needs more than that. */
__attribute__((cold)) enum tutti_progress tutti_transfer_advance_alone(struct tutti_transfer *transfer);

static inline enum tutti_progress tutti_transfer_advance(struct tutti_transfer *transfer) {
    return atomic_load_explicit(&transfer->channel->peer->has_left, memory_order_acquire)
               ? tutti_transfer_advance_alone(transfer)
               : tutti_transfer_poll(transfer);
}

#endif
