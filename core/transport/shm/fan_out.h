/* A fan-out writes data once for several readers. A rank has one stage for that, which all receivers of its collectives
 * map. Each reader still gets its frames through its own ring, and releases them there.
 *
 * Of the transfers in a fan-out, the leader copies, and all publish what has been copied. So the slowest reader holds
 * up the others, which the plans allow (tutti_step.fans_out). If a reader of earlier data is in the way, the transfers
 * leave the fan-out, and go on through their own stages. */
#ifndef TUTTI_TRANSPORT_SHM_FAN_OUT_H
#define TUTTI_TRANSPORT_SHM_FAN_OUT_H

#include "core/transport/shm/sender.h"

/* Posts the stage to the sender's peer. Returns false if the sender must do without. */
bool tutti_fan_join(struct tutti_sender *sender);
void tutti_fan_leave(struct tutti_sender *sender);
/* These take null too. The first gives the stage's pages back, unless some are unread. */
void tutti_fan_trim(struct tutti_fan *fan);
void tutti_fan_free(struct tutti_fan *fan);

/* Begins a fan-out of those transfers that have `fans_out` set, which all have the same data. It clears the flag of
 * those that are to send by themselves. */
void tutti_fan_begin(struct tutti_transfer *transfers, int count);
/* Publishes the transfer's next frame, and returns its size. It returns 0 if it must wait, or has cleared `fans_out`.
 */
size_t tutti_fan_send(struct tutti_sender *sender, struct tutti_transfer *transfer, struct tutti_cell *cell);

/* For the fast path. The first copies a short message and gives its position, and the second sends it to one reader.
 * Both return false if that cannot be done at once. */
bool tutti_fan_write_short(struct tutti_fan *fan, const void *data, size_t size, uint64_t *position);
bool tutti_fan_send_short(struct tutti_sender *sender, const struct tutti_envelope *envelope, uint64_t position,
                          size_t size);

#endif
