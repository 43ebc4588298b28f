/* The link check detects that a physical network link is down, with any network plugin.
 *
 * A rank whose receive makes no progress asks the sender for its counters. If they keep showing that the transfer has
 * been sent or is being sent, the link is down although the control connection works. The connection then tries the
 * other devices, and if that does not help in time, the communicator fails. Conversely, while this rank's
 * data moves, a silent control connection times out only if this rank waits for that peer. */
#ifndef TUTTI_RAS_LINK_CHECK_H
#define TUTTI_RAS_LINK_CHECK_H

#include "core/comm/comm.h"

/* These are the counters of a rank's sending connections to one peer. */
struct tutti_sends {
    struct {
        uint64_t finished, idle_polls;
    } by_index[TUTTI_CONNS_PER_PEER];
};

/* The counters are as they were at the last check. */
struct tutti_link_check {
    struct tutti_checked_peer {
        uint64_t moves, idle_polls; /* of all its connections */
        bool is_awaited, is_asked;
        int64_t answered_at;
        struct tutti_receive_check {
            uint64_t moves, idle_polls, senders_polls;
            bool is_stuck;
            int64_t overdue_since, reported_at;
        } by_index[TUTTI_CONNS_PER_PEER];
    } * peers; /* by rank */
    struct tutti_traffic {
        uint64_t received, sent, send_polls;
    } traffic; /* of all peers */
    int64_t next_check;
};

extern const struct tutti_service tutti_link_check_service;

#endif
