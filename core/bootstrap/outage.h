/* What a event loop does about a host that does not answer: it connects again, and after the host timeout gives up. */
#ifndef TUTTI_BOOTSTRAP_OUTAGE_H
#define TUTTI_BOOTSTRAP_OUTAGE_H

#include "core/bootstrap/event_loop.h"

/* How long a host may be silent, and how often that is looked at. Together they stay within the host timeout. */
static inline int64_t tutti_outage_limit(const struct tutti_event_loop *loop) {
    return loop->host_timeout * TUTTI_SECOND * 17 / 20;
}

static inline int64_t tutti_outage_check_interval(const struct tutti_event_loop *loop) {
    return (int64_t)tutti_max((size_t)loop->host_timeout * TUTTI_SECOND / 20, TUTTI_LONGEST_SLEEP);
}

/* Gives the connection its socket, which may be -1, and has that probed. */
void tutti_outage_watch(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection, int fd);
/* For a connection that could not be made. Nothing has been sent, so its queue is whole. */
void tutti_outage_redial_later(struct tutti_oob_connection *connection, int error);

/* These give the error with which the connection is to end, or 0. The first is for one that has no socket. */
int tutti_outage_redial(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection);
int tutti_outage_check(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection);

/* For a connection that the other host has just closed or reset. */
bool tutti_outage_came_before_end(const struct tutti_event_loop *loop, const struct tutti_oob_connection *connection);

#endif
