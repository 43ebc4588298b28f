/* Moving a transfer along its channel. Every failure goes to the communicator's health, with its cause. */
#ifndef TUTTI_LINK_CHANNEL_H
#define TUTTI_LINK_CHANNEL_H

#include "core/link/opening.h"

/* These fail the communicator and return TUTTI_FAILED, unless the second finds that its send did arrive. */
__attribute__((cold)) enum tutti_progress tutti_channel_break(struct tutti_channel *channel, const char *problem);
__attribute__((cold)) enum tutti_progress tutti_transfer_fail(struct tutti_transfer *transfer);

static inline void tutti_channel_count_transfer(struct tutti_channel *channel) {
    atomic_store_explicit(&channel->finished, atomic_load_explicit(&channel->finished, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

static inline enum tutti_progress tutti_transfer_advance(struct tutti_transfer *transfer) {
    struct tutti_channel *channel = transfer->channel;
    if (!channel->path)
        return tutti_channel_open(channel);
    enum tutti_progress progress = channel->path->advance(channel->path, transfer);
    if (progress == TUTTI_FAILED)
        return tutti_transfer_fail(transfer);
    if (transfer->finished)
        tutti_channel_count_transfer(channel);
    return progress;
}

/* For a transfer that is waiting: fails the communicator if the peer has left without doing its part, and finishes
 * a send that the peer left with. */
void tutti_transfer_check_peer(struct tutti_transfer *transfer);

#endif
