/* The control thread's check that data moves over the network, whatever the plugin.
 *
 * A rank whose receive is polled in vain asks the sender for its counters. If those keep showing that the transfer has
 * been sent, or is being sent, the link is down although the control connection lives. The other way round, a silent
 * control connection is spared while this rank's data moves, unless it waits for that very peer. */
#ifndef TUTTI_COMM_LINK_CHECK_H
#define TUTTI_COMM_LINK_CHECK_H

#include "core/transport/peers.h"

/* Start from zeros, and set the first member. */
struct tutti_link_check {
    struct tutti_peers *peers;
    int64_t next_check;
    struct tutti_traffic {
        uint64_t received, sent, send_polls;
    } traffic; /* sums of all connections' counters, at the last check */
};

/* The host timeout, in seconds. */
int tutti_link_check_choose_timeout(const struct tutti_peers *peers);
/* Call it after every poll. Returns when it next needs to be called. */
int64_t tutti_link_check_advance(struct tutti_link_check *check);
/* For TUTTI_SHOW_SENDS and TUTTI_SENDS. False if the message makes no sense. */
bool tutti_link_check_on_message(struct tutti_link_check *check, struct tutti_oob_connection *from,
                                 enum tutti_message type, const char *payload, size_t size);

#endif
