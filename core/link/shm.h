/* Paths through shared memory. The sender makes the ring, and posts it to the receiver's inbox. */
#ifndef TUTTI_LINK_SHM_H
#define TUTTI_LINK_SHM_H

#include "core/link/inbox.h"
#include "core/link/path.h"

struct tutti_shm_ends {
    int sender, receiver, lane;
    bool may_pull, may_map; /* as this end is set */
};

/* Null with errno set on failure. `neighbours` is how many such paths the sender may need. */
struct tutti_path *tutti_shm_open_sender(struct tutti_shm_ends ends, const struct tutti_card *receiver, int neighbours);
/* Null if no ring has come. */
struct tutti_path *tutti_shm_open_receiver(struct tutti_shm_ends ends, struct tutti_inbox *inbox);

#endif
