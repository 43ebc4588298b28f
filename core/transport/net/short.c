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
    tutti_engine_enter(net->engine);
    const bool is_sent = net->streams->lane_count && is_sound(net->streams) && is_sound(&net->streams[true]) &&
                         tutti_eager_write(net, envelope, size, data, size) >= 0;
    tutti_eager_flush(net);
    if (net->streams->completed < net->streams->queued) {
        tutti_stream_drive(net->streams);
        tutti_engine_watch(net->streams);
    }
    tutti_engine_leave(net->engine);
    return is_sent;
}

/* Some plugins move a send only when it is tested, and the peer may need that before it sends. */
const char *tutti_net_await_short(struct tutti_connection *conn, const struct tutti_signature *signature, size_t size,
                                  int polls) {
    struct tutti_net *net = net_of(conn);
    struct tutti_stream *eager = net->streams;
    tutti_engine_enter(net->engine);
    while (eager->retired == eager->completed && polls--) {
        if (!TAILQ_EMPTY(&net->engine->busy))
            tutti_engine_sweep_entered(net->engine);
        tutti_stream_drive(eager);
    }
    tutti_engine_watch(eager);
    const char *data = eager->retired < eager->completed ? tutti_eager_peek(net, signature, size) : NULL;
    tutti_engine_leave(net->engine);
    return data;
}

void tutti_net_release_short(struct tutti_connection *conn) {
    struct tutti_net *net = net_of(conn);
    tutti_engine_enter(net->engine);
    tutti_eager_take(net);
    tutti_eager_refill(net);
    tutti_engine_leave(net->engine);
}
