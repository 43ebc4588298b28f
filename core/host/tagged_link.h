/* A tagged link carries the messages with tags other than 0 between this rank and one peer, on a connection of their
 * own in each direction. Everything on those begins with a header:
 *
 *   sender                   receiver
 *   EAGER, data    ----->    buffers the message until a receive matches it
 *
 *   OFFER          ----->    keeps the header until a receive matches it
 *                  <-----    GRANT
 *   DATA, data     ----->    into the receive's buffer
 *
 * A small message is eager if the sender has credit for the receiver's buffer (transport/credit.h). So a receiver can
 * always take the next header, and no message waits behind one that has no receive. A small message is offered only
 * if an inquiry since its call has found the buffer full, since ranks that all send before they receive would deadlock.
 *
 * Both ends advance the link while they have a call with the other. No function waits, and failures go to the
 * communicator's health. */
#ifndef TUTTI_HOST_TAGGED_LINK_H
#define TUTTI_HOST_TAGGED_LINK_H

#include "core/backend/backend.h"

struct tutti_tagged_header {
    struct tutti_envelope envelope; /* of the message */
    uint64_t offer;                 /* numbers a sender's offers from 1 */
    uint64_t kind;
};

/* An arrival is an eager message or an offer. */
struct tutti_arrival {
    TAILQ_ENTRY(tutti_arrival) node;
    struct tutti_tagged_link *link;
    struct tutti_tagged_header header;
    char data[];
};

struct tutti_tagged_link {
    struct tutti_peer *peer;
    int calls; /* unfinished ones that have this peer. The link counts those down that it finishes. */
    TAILQ_ENTRY(tutti_tagged_link) node;
    bool has_ended, has_tag_0_ended; /* the peer has left, and nothing more will come */

    struct tutti_link_side {
        struct tutti_transfer transfer; /* it has no connection between two headers */
        struct tutti_tagged_header header;
        bool is_at_data;
    } in, out;
    struct tutti_operations writing, offered, granted; /* they await their turn, a GRANT, and DATA */
    struct tutti_arrival *filling;
    uint64_t offers, inquiries;
    uint64_t spent, owed; /* credit: all that this rank has used, and what it has yet to give back unasked */
};

/* Returns null if memory ran out. */
struct tutti_tagged_link *tutti_tagged_link_create(struct tutti_peer *peer);
void tutti_tagged_link_free(struct tutti_tagged_link *link);

void tutti_tagged_link_send(struct tutti_tagged_link *link, struct tutti_operation *send);
/* Gives an arrival to a receive of the same size, and frees it. */
void tutti_tagged_link_receive(struct tutti_arrival *arrival, struct tutti_operation *receive);

/* These take one step. The second sets *arrived to an arrival that is complete, which the caller then owns. */
enum tutti_progress tutti_tagged_link_write(struct tutti_tagged_link *link);
enum tutti_progress tutti_tagged_link_read(struct tutti_tagged_link *link, struct tutti_arrival **arrived);
void tutti_tagged_link_list_wakers(const struct tutti_tagged_link *link, struct tutti_wakers *wakers);

#endif
