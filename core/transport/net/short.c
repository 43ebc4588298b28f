/* Short messages for the fast path, on the eager stream. */
#include "core/transport/net/engine.h"

static struct tutti_net *net_of(const struct tutti_connection *conn) {
    return (struct tutti_net *)conn->transport;
}

bool tutti_net_is_short(const struct tutti_connection *conn, size_t size) {
    return size <= tutti_eager_payload(net_of(conn)->engine);
}

static bool is_sound(const struct tutti_stream *stream) {
    return !stream->error && !stream->has_failed;
}

bool tutti_net_send_short(struct tutti_connection *conn, const struct tutti_envelope *envelope, const void *data,
                          size_t size) {
    struct tutti_net *net = net_of(conn);
    const bool is_sent =
        net->streams->lane_count && is_sound(net->streams) && is_sound(&net->streams[true]) &&
        (tutti_eager_bypass(net, envelope, data, size) || tutti_eager_write(net, envelope, size, data, size) >= 0);
    tutti_eager_flush(net);
    if (net->streams->completed < net->streams->queued) {
        tutti_stream_drive(net->streams);
        tutti_engine_watch(net->streams);
    }
    return is_sent;
}

/* Some plugins move a send only when it is tested, and the peer may need that before it sends. */
static void advance_sends(struct tutti_engine *engine) {
    if (!TAILQ_EMPTY(&engine->busy))
        tutti_engine_sweep_entered(engine);
}

const char *tutti_net_await_short(struct tutti_connection *conn, const struct tutti_signature *signature, size_t size,
                                  int polls) {
    struct tutti_net *net = net_of(conn);
    struct tutti_stream *eager = net->streams;
    const char *data = NULL;
    net->seen = NULL;
    if (tutti_stream_can_bypass(eager)) {
        enum tutti_socket_sight sight = TUTTI_SOCKET_SEES_NOTHING;
        for (int left = polls; sight == TUTTI_SOCKET_SEES_NOTHING && left; left--) {
            advance_sends(net->engine);
            sight = tutti_eager_peek_bypass(net, signature, size, &data);
        }
        if (sight != TUTTI_SOCKET_SEES_OTHER)
            return data;
    }
    while (eager->retired == eager->completed && polls--) {
        advance_sends(net->engine);
        tutti_stream_drive(eager);
    }
    tutti_engine_watch(eager);
    return eager->retired < eager->completed ? tutti_eager_peek(net, signature, size) : NULL;
}

void tutti_net_release_short(struct tutti_connection *conn) {
    struct tutti_net *net = net_of(conn);
    if (net->seen) {
        tutti_eager_skip(net);
    } else {
        tutti_eager_take(net);
        tutti_eager_refill(net);
    }
}
