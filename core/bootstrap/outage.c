#include "core/bootstrap/outage.h"

#include "plugins/common/descriptor.h"

#include <errno.h>

#define REDIAL_INTERVAL (100 * TUTTI_MILLISECOND)
/* The limit on retries when there is no host timeout. */
#define REDIAL_TIME (60 * TUTTI_SECOND)

static int probe_seconds(const struct tutti_event_loop *loop) {
    return loop->host_timeout >= 10 ? loop->host_timeout / 10 : 1;
}

void tutti_outage_watch(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection, int fd) {
    connection->fd = fd;
    if (loop->host_timeout && fd >= 0)
        tutti_tcp_keep_alive(fd, probe_seconds(loop));
}

void tutti_outage_redial_later(struct tutti_oob_connection *connection, int error) {
    tutti_fd_close(connection->fd);
    connection->fd = -1;
    connection->connect_error = error;
    connection->redial_at = tutti_now() + REDIAL_INTERVAL;
}

int tutti_outage_redial(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection) {
    int64_t now = tutti_now();
    if (now < connection->redial_at)
        return 0;
    if (connection->write_error || (!loop->host_timeout && now - connection->heard_at > REDIAL_TIME))
        return connection->connect_error;
    int fd = tutti_tcp_connect(&connection->contact.address), error = errno;
    tutti_outage_watch(loop, connection, fd);
    if (fd < 0 && !tutti_error_is_silence(error))
        return error;
    if (fd < 0)
        tutti_outage_redial_later(connection, error);
    return 0;
}

/* A host's kernel answers probes even for a process that is slow or stopped. The local kernel's clock keeps running
 * while this process is frozen, so its figure may only move `heard_at` forward. */
static bool is_silent(struct tutti_oob_connection *connection, int64_t now, int64_t limit) {
    if (!connection->is_connected)
        return connection->outgoing && now - connection->heard_at > limit;
    struct tutti_tcp_silence silence = tutti_tcp_silence(connection->fd);
    if (now - silence.milliseconds * TUTTI_MILLISECOND > connection->heard_at)
        connection->heard_at = now - silence.milliseconds * TUTTI_MILLISECOND;
    return silence.is_unanswered && now - connection->heard_at > limit;
}

int tutti_outage_check(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection) {
    int64_t now = tutti_now(), limit = tutti_outage_limit(loop);
    if (!is_silent(connection, now, limit))
        return 0;
    if (!connection->spared_at || now - connection->spared_at > limit)
        return !connection->is_connected && connection->connect_error ? connection->connect_error : ETIMEDOUT;
    if (now - connection->spared_at < limit / 2)
        tutti_warn_once("the control network does not answer. The job goes on for as long as its data moves");
    return 0;
}

/* When a process dies, its host has answered every probe so far, and closes the connection without being probed. */
bool tutti_outage_came_before_end(const struct tutti_event_loop *loop, const struct tutti_oob_connection *connection) {
    struct tutti_tcp_silence silence = tutti_tcp_silence(connection->fd);
    return silence.is_unanswered || (loop->host_timeout && silence.milliseconds > probe_seconds(loop) * 1500LL);
}
