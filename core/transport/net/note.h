/* The two ends of a stream steer it with notes, which go over the control connection.
 *
 *   sender                         receiver
 *   OFFER        ------------->    chooses the lanes, and listens
 *   connects     <-------------    ANSWER, with the handles
 *
 * That opens a stream. A later attempt replaces its lanes, after a device has failed or has come back. Each new lane
 * must then carry an empty message to count, and the attempt goes on:
 *
 *   SWITCH       ------------->    takes what has arrived on the old lanes, and posts its receives on the new ones
 *   sends again  <-------------    RESUME, with the first message that is missing */
#ifndef TUTTI_TRANSPORT_NET_NOTE_H
#define TUTTI_TRANSPORT_NET_NOTE_H

#include "core/transport/peers.h"

enum { TUTTI_MAX_LANES = 8 };

enum tutti_note_kind {
    TUTTI_NOTE_OFFER,  /* `mask` has the rails to avoid, and `addresses` are those of the sender's sockets */
    TUTTI_NOTE_SWITCH, /* `mask` has the lanes to use, if any. `count` messages are known to have arrived. */
    TUTTI_NOTE_NUDGE,  /* the sender is stuck with `count` messages, which the receiver should take in advance */
    TUTTI_NOTE_QUERY,  /* the sender's oldest send is taking long */
    TUTTI_NOTE_ANSWER, /* from here on, notes go to the sender */
    TUTTI_NOTE_TALLY,  /* the reply to a QUERY: `count` messages have arrived */
    TUTTI_NOTE_RESUME,
    TUTTI_NOTE_BROKEN, /* the lanes on the rails in `mask` have failed, or could not be accepted */
    TUTTI_NOTE_DETOUR, /* to rank 0, which prints one warning for the whole job */
    /* These two do not leave their rank. */
    TUTTI_NOTE_CONNECTED, /* from the connector; `count` is that of the SWITCH */
    TUTTI_NOTE_STALLED,   /* from the link check */
};

struct tutti_note {
    uint8_t kind, conn_index, is_bulk, is_probe; /* a probe asks for the usual lanes again */
    uint32_t attempt, mask, lane_count;
    uint64_t count;
    struct {
        uint8_t sender, receiver;
    } rails[TUTTI_MAX_LANES];
    union {
        char handles[TUTTI_MAX_LANES][NCCL_NET_HANDLE_MAXSIZE];
        struct tutti_address addresses[TUTTI_MAX_INTERFACES];
        void *comms[TUTTI_MAX_LANES]; /* a lane that failed has none */
    };
    char cause[256];
};

/* Returns the rails at both ends of the lanes in the mask. */
static inline uint32_t tutti_note_rails(const struct tutti_note *note, uint32_t lanes) {
    uint32_t rails = 0;
    for (uint32_t i = 0; i < note->lane_count; i++)
        rails |= lanes >> i & 1 ? 1u << note->rails[i].sender | 1u << note->rails[i].receiver : 0;
    return rails;
}

void tutti_note_send(const struct tutti_connection *conn, struct tutti_note *note);
void tutti_note_close_comms(struct tutti_note *note, const struct tutti_plugin *plugin, bool sends);
/* The control thread handles TUTTI_NOTE with this. */
bool tutti_note_on_message(void *peers, struct tutti_oob_connection *from, const void *payload, size_t size);

#endif
