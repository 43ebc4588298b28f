/* How a rank hands memory to another on its host: as a descriptor, through the receiver's Unix socket.
 *
 * The sender posts a parcel and only then tells the receiver of it, so the receiver never waits for one. */
#ifndef TUTTI_TRANSPORT_INBOX_H
#define TUTTI_TRANSPORT_INBOX_H

#include "core/bootstrap/protocol.h"

#include <pthread.h>
#include <sys/types.h>

struct tutti_parcel_name {
    int32_t sender;
    int16_t conn_index, writable;
    uint64_t block; /* a buffer's id, or 0 for the connection's ring */
};

struct tutti_mapping {
    char *start; /* null for none */
    size_t size;
    pid_t owner;
};

struct tutti_inbox {
    int listener;
    struct tutti_secret secret;
    pthread_mutex_t lock;
    struct tutti_parcel *parcels;
};

/* Listens, and puts the name on the card. If it cannot, the card says that this rank shares no memory. */
void tutti_inbox_open(struct tutti_inbox *inbox, int rank, struct tutti_card *card);
void tutti_inbox_close(struct tutti_inbox *inbox);

/* Returns an errno value: EAGAIN for "try again". */
int tutti_inbox_post(const struct tutti_card *to, int to_rank, struct tutti_parcel_name name, int fd);
/* The same, but it tries for a while. */
int tutti_inbox_post_patiently(const struct tutti_card *to, int to_rank, struct tutti_parcel_name name, int fd);
/* For any thread. False if the parcel did not come or could not be mapped. */
bool tutti_inbox_take(struct tutti_inbox *inbox, struct tutti_parcel_name name, struct tutti_mapping *mapping);
void tutti_mapping_release(struct tutti_mapping *mapping);

#endif
