/* How the event loop handles a network outage. It probes idle connections with TCP keepalive, retries connections that
 * could not be made, and gives up on a host that stays silent for TUTTI_HOST_TIMEOUT. */
#ifndef TUTTI_BOOTSTRAP_OUTAGE_H
#define TUTTI_BOOTSTRAP_OUTAGE_H

#include "core/bootstrap/event_loop.h"

/* Returns how long a host may be silent. With the interval at which that is checked, it is within the host timeout. */
static inline int64_t tutti_outage_limit(const struct tutti_event_loop *loop) {
    return loop->host_timeout * TUTTI_SECOND * 17 / 20;
}

/* A connection that gets nowhere for this long tries the other network devices. */
static inline int64_t tutti_outage_failover_time(const struct tutti_event_loop *loop) {
    return tutti_outage_limit(loop) / 4;
}

static inline int64_t tutti_outage_check_interval(const struct tutti_event_loop *loop) {
    return (int64_t)tutti_max((size_t)loop->host_timeout * TUTTI_SECOND / 20, TUTTI_LONGEST_SLEEP);
}

/* Sets the connection's socket, which may be -1, and turns keepalive probes on. */
void tutti_outage_watch(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection, int fd);
/* Schedules a retry of a connection that could not be made. Nothing has been sent, so its queue is intact. */
void tutti_outage_redial_later(struct tutti_oob_connection *connection, int error);

/* These two return the error with which the connection must end, or 0. The first retries one that has no socket. */
int tutti_outage_redial(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection);
int tutti_outage_check(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection);

/* Returns true if the other host, which has just closed or reset the connection, had been silent before that. */
bool tutti_outage_came_before_end(const struct tutti_event_loop *loop, const struct tutti_oob_connection *connection);

#endif
