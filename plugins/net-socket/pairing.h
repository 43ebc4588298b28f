/* Pairs the two opposite streams between two ranks on one socket, so that TCP's acknowledgements piggyback on data.
 * Otherwise each acknowledgement would be a packet, which costs as much as a small message. Each rank has a number,
 * its "party". The stream from the lower number (the guest) moves to the socket of the opposite stream (the carrier):
 *
 * 1. The guest's sender sends a greeting, which tells its receiver who is at the other end.
 * 2. The carrier's sender finds that receiver in its process, and offers the unused direction of its socket.
 * 3. The carrier's receiver hands that socket to the guest's sender, which moves there.
 *
 * Any of the four ends may be on a thread of its own, and close at any time. A socket is closed with its last user. */
#ifndef TUTTI_NET_SOCKET_PAIRING_H
#define TUTTI_NET_SOCKET_PAIRING_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A directory lists the ends that a communicator has open. It starts as zeros and an initialised lock. */
struct tutti_directory {
    pthread_mutex_t lock;
    struct tutti_end *ends;
    uint64_t last_number;
    atomic_uint greetings;
};

/* A party is a device of one rank's communicator. 0 is one that pairs with nobody. */
struct tutti_parties {
    uint64_t own, peer; /* a receiver's peer is 0 until it is greeted */
};

/* An end is a stream's sender or its receiver. */
struct tutti_end {
    int fd;
    bool sends, is_paired;
    /* The rest is private to pairing.c. */
    struct tutti_directory *directory;
    struct tutti_end *next;
    struct tutti_parties parties;
    uint64_t guest; /* its number at its sender */
    bool has_greeted;
    unsigned seen_greetings;
    struct tutti_socket *socket, *_Atomic offered;
};

enum tutti_pairing_step { TUTTI_PAIRING_NONE, TUTTI_PAIRING_GREETING, TUTTI_PAIRING_OFFER, TUTTI_PAIRING_MOVE };

/* This control message goes from a sender to its receiver, between two data messages. */
struct tutti_pairing_notice {
    uint64_t step, party, guest;
};

/* Takes over fd, unless it fails for lack of memory. */
bool tutti_end_open(struct tutti_end *end, struct tutti_directory *directory, struct tutti_parties parties, int fd,
                    bool sends);
void tutti_end_close(struct tutti_end *end);
/* Makes the end's socket close by a FIN. A reset would drop what has yet to be delivered, and acknowledges nothing. */
void tutti_end_close_gently(struct tutti_end *end);

/* Returns the control message that is due, if any. A sender with nothing unfinished calls it before a data message.
 * Once the sender has written the control message, it too must pass it to tutti_end_heed. */
struct tutti_pairing_notice tutti_end_next_notice(struct tutti_end *end);
/* Acts on a control message. Returns false if the message makes no sense. */
bool tutti_end_heed(struct tutti_end *end, const struct tutti_pairing_notice *notice);

#endif
