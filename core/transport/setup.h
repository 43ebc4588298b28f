/* The handshake that sets up every connection. The sender offers a transport over the control connection, and the
 * receiver accepts or refuses it. After a refusal the sender offers the next transport. The last is the network,
 * which is never refused, and whose streams set themselves up (net/note.h).
 *
 * A transport takes part through a struct tutti_handshake_table. Failures go to the communicator's health. */
#ifndef TUTTI_TRANSPORT_SETUP_H
#define TUTTI_TRANSPORT_SETUP_H

#include "core/transport/peers.h"

/* A set-up message is a sender's offer or a receiver's answer. */
struct tutti_setup {
    uint32_t conn_index;
    uint8_t handshake, is_answer;
    uint16_t works;
    _Alignas(8) char details[384]; /* in the transport's own format */
};

/* `context` is what the caller of tutti_handshake gave. No function may wait. */
struct tutti_handshake_table {
    uint8_t handshake; /* its place in tutti_connection.handshakes */
    /* The receiver's control thread accepts the offer, so that the set-up never waits for the receiver's program. The
     * receiver then sees only offers that work. */
    bool accepts_in_background;
    /* Runs at the sender. Fills in the offer's details, and returns whether the offer works. */
    bool (*offer)(void *context, struct tutti_connection *conn, void *details);
    /* Runs at the receiver. It fills in the answer's details. */
    enum tutti_outcome (*accept)(void *context, struct tutti_connection *conn, const struct tutti_setup *offer,
                                 void *details);
    /* Runs at the sender when the answer has come. Returns whether the transport is used. */
    bool (*complete)(void *context, struct tutti_connection *conn, const struct tutti_setup *answer);
};

extern const struct tutti_handshake_table tutti_shm_handshake;

/* Takes this end's next step in the handshake for one transport. Call it until it no longer returns TUTTI_PENDING. */
enum tutti_outcome tutti_handshake(struct tutti_connection *conn, const struct tutti_handshake_table *table,
                                   void *context);
/* Tries shared memory and then the network. The connection's owner calls it until conn->transport is set. */
enum tutti_progress tutti_connection_open(struct tutti_connection *conn);

/* A transport calls this once the connection can be opened. */
void tutti_connection_set_ready(struct tutti_connection *conn, enum tutti_via via);

/* The control thread handles TUTTI_SETUP with this. */
bool tutti_setup_on_message(void *peers, struct tutti_oob_connection *from, const void *payload, size_t size);

#endif
