/* A connection's transfers, each on the stream that suits its size. */
#include "core/transport/connection.h"
#include "core/transport/net/connector.h"
#include "core/transport/net/engine.h"

enum { SOCKET_TAKES_AT_ONCE = 32 << 10 };

static bool is_bulk(const struct tutti_net *net, const struct tutti_transfer *transfer) {
    return transfer->size > (transfer->is_slice ? 0 : net->engine->topology->sizes.eager);
}

/* Only a call's first transfer needs a header of its own. */
static bool needs_header(const struct tutti_net *net, const struct tutti_transfer *transfer) {
    return transfer->needs_header || !tutti_signatures_match(&transfer->envelope.signature, &net->last.signature);
}

static enum tutti_progress check(struct tutti_net *net, const struct tutti_stream *stream, bool moved) {
    atomic_store_explicit(&stream->conn->is_connecting, !stream->lane_count, memory_order_relaxed);
    if (!stream->has_failed)
        return moved ? TUTTI_MOVED : TUTTI_IDLE;
    net->transport.is_remote_error = stream->error == ncclRemoteError;
    return tutti_transport_fail(&net->transport, stream->cause ? stream->cause : "out of memory");
}

enum tutti_progress tutti_net_await(struct tutti_net *net, struct tutti_stream *stream) {
    bool moved = tutti_stream_drive(stream);
    net->awaited = stream;
    tutti_engine_watch(stream);
    return moved ? TUTTI_MOVED : check(net, stream, false);
}

/* ---- Sends ---- */

/* The process may end once its call has. A small message that is posted is then as good as there if a device carries
 * it, which is why the memory needs a registration. A socket's kernel takes a little at once, and has the rest when the
 * send completes. */
static bool is_settled(const struct tutti_net *net, struct tutti_stream *stream) {
    size_t bytes = 0;
    if (stream->completed == stream->queued || stream->posted < stream->queued || stream->is_bulk)
        return stream->completed == stream->queued;
    if (!net->engine->is_sockets || net->engine->completes_locally)
        return stream->handles == TUTTI_HANDLES_REAL;
    for (uint64_t number = stream->completed; number < stream->queued; number++)
        bytes += tutti_stream_message(stream, number)->size;
    return bytes <= SOCKET_TAKES_AT_ONCE;
}

static bool has_settled(struct tutti_net *net, const struct tutti_transfer *transfer) {
    if (transfer->detaches)
        return true;
    return transfer->settles && transfer->ticket
               ? net->streams[true].completed >= transfer->ticket
               : is_settled(net, net->streams) && is_settled(net, &net->streams[true]);
}

static enum tutti_progress queue_eager(struct tutti_net *net, struct tutti_transfer *transfer) {
    const size_t left = transfer->size - transfer->done;
    const char *data = left ? transfer->data + transfer->done : NULL;
    const ssize_t taken = !transfer->more && !transfer->done && tutti_eager_bypass(net, &transfer->envelope, data, left)
                              ? (ssize_t)left
                              : tutti_eager_write(net, &transfer->envelope, transfer->size, data, left);
    if (taken < 0)
        return TUTTI_IDLE;
    transfer->started = true;
    transfer->done += (size_t)taken;
    transfer->is_queued = transfer->done == transfer->size;
    if (!transfer->more)
        tutti_eager_flush(net);
    return TUTTI_MOVED;
}

static enum tutti_progress queue_bulk(struct tutti_net *net, struct tutti_transfer *transfer) {
    tutti_stream_open(&net->streams[true]);
    const bool begins = needs_header(net, transfer);
    if (begins && tutti_eager_write(net, &transfer->envelope, transfer->size, NULL, 0) < 0)
        return TUTTI_IDLE;
    transfer->needs_header = false;
    net->through_bulk = transfer->conn->finished + 1;
    tutti_eager_flush(net);
    tutti_stream_post(net->streams);
    /* A round's own copy of the data then runs one piece ahead, and leaves each in the cache for the socket. */
    if (begins && net->engine->is_sockets && !transfer->reduced && transfer->size > TUTTI_NET_LONG_PIECE_BYTES)
        return TUTTI_MOVED;
    enum tutti_progress progress = tutti_bulk_send(net, transfer);
    transfer->is_queued = transfer->ticket;
    return progress;
}

static enum tutti_progress send_some(struct tutti_net *net, struct tutti_transfer *transfer) {
    enum tutti_progress progress = transfer->is_queued || transfer->settles
                                       ? TUTTI_IDLE
                                       : (is_bulk(net, transfer) ? queue_bulk : queue_eager)(net, transfer);
    for (struct tutti_stream *stream = net->streams; stream < net->streams + 2 && progress != TUTTI_FAILED; stream++) {
        bool is_needed = stream->completed < stream->queued || (stream->attempts && !stream->lane_count);
        enum tutti_progress moved = is_needed || stream->has_failed ? tutti_net_await(net, stream) : TUTTI_IDLE;
        progress = moved == TUTTI_FAILED ? moved : progress | moved;
        if (is_needed && !stream->lane_count)
            tutti_connector_check(net->engine->peers->connector);
    }
    if (progress == TUTTI_FAILED || !(transfer->is_queued || transfer->settles) || !has_settled(net, transfer))
        return progress;
    transfer->done = transfer->size;
    transfer->finished = true;
    return TUTTI_MOVED;
}

/* ---- Receives ---- */

static enum tutti_progress let_go(struct tutti_net *net, struct tutti_stream *stream, struct tutti_transfer *transfer) {
    net->shown = NULL;
    if (stream->is_bulk) {
        tutti_stream_retire(stream);
        tutti_bulk_refill(net); /* the next receive reports a failure */
    } else {
        tutti_eager_refill(net);
    }
    transfer->finished = transfer->done == transfer->size;
    return TUTTI_MOVED;
}

enum tutti_progress tutti_net_deliver(struct tutti_net *net, struct tutti_stream *stream,
                                      struct tutti_transfer *transfer, const char *data, size_t bytes) {
    if (data)
        tutti_transfer_deliver(transfer, data, bytes);
    else
        transfer->done += bytes;
    net->shown = stream;
    return transfer->viewed ? TUTTI_MOVED : let_go(net, stream, transfer);
}

static enum tutti_progress receive_some(struct tutti_net *net, struct tutti_transfer *transfer) {
    struct tutti_stream *eager = net->streams;
    const bool has_pieces = is_bulk(net, transfer);
    transfer->started = true;
    if (net->shown)
        return let_go(net, net->shown, transfer);
    if (has_pieces && !transfer->is_expected && !transfer->is_slice && tutti_bulk_expect(net, transfer))
        tutti_bulk_refill(net);
    if (has_pieces && !needs_header(net, transfer)) {
        transfer->envelope.scalar = net->last.scalar;
        return tutti_bulk_receive(net, transfer);
    }
    enum tutti_progress progress = eager->retired < eager->completed ? TUTTI_IDLE : tutti_net_await(net, eager);
    if (eager->retired == eager->completed)
        return progress;
    size_t bytes = has_pieces ? 0 : transfer->size - transfer->done;
    const char *data = tutti_eager_read(net, transfer, &bytes);
    transfer->needs_header = false;
    return data ? tutti_net_deliver(net, eager, transfer, bytes ? data : NULL, bytes) : TUTTI_FAILED;
}

static enum tutti_progress advance(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct tutti_net *net = (struct tutti_net *)transport;
    tutti_engine_enter(net->engine);
    enum tutti_progress progress = (transfer->conn->sends ? send_some : receive_some)(net, transfer);
    tutti_engine_leave(net->engine);
    return progress;
}

/* A sender's streams are on the engine's list of busy ones. */
static void list_wakers(struct tutti_transport *transport, const struct tutti_transfer *transfer,
                        struct tutti_wakers *wakers) {
    struct tutti_net *net = (struct tutti_net *)transport;
    tutti_engine_lock(net->engine);
    if (transfer->conn->sends)
        wakers->is_incomplete |= !net->streams[is_bulk(net, transfer)].is_busy;
    else if (net->awaited && net->awaited->retired < net->awaited->completed) /* by the engine's thread, just now */
        wakers->must_poll = true;
    else if (net->awaited)
        tutti_engine_sleep_on(net->awaited, wakers);
    tutti_engine_unlock(net->engine);
}

/* ---- What the back ends ask for ---- */

struct tutti_connection *tutti_engine_find_unsettled(struct tutti_engine *engine, uint32_t conn_index) {
    struct tutti_connection *found = NULL;
    tutti_engine_lock(engine);
    TUTTI_FOR_EACH (stream, &engine->busy, node)
        if (!found && stream->conn->sends && stream->conn->conn_index == conn_index &&
            !is_settled(stream->conn->net, stream) && !tutti_stream_is_forsaken(stream))
            found = stream->conn;
    tutti_engine_unlock(engine);
    return found;
}

bool tutti_net_expect(struct tutti_transfer *transfer, bool can_wait) {
    struct tutti_net *net = (struct tutti_net *)transfer->conn->transport;
    if (transfer->conn->via != TUTTI_VIA_NET || !is_bulk(net, transfer) || transfer->is_expected)
        return true;
    tutti_engine_enter(net->engine);
    const struct tutti_pool *pool = &net->engine->pools[transfer->conn->conn_index % TUTTI_CONN_KINDS][false];
    bool is_taken = !(can_wait && tutti_pool_is_busy(pool)) && tutti_bulk_expect(net, transfer);
    tutti_bulk_refill(net);
    tutti_engine_leave(net->engine);
    return is_taken;
}

bool tutti_net_add_coalesced(struct tutti_connection *conn, const struct tutti_envelope *envelope, const void *data,
                             size_t size) {
    struct tutti_net *net = (struct tutti_net *)conn->transport;
    tutti_engine_enter(net->engine);
    bool fits = size <= tutti_eager_payload(net->engine) && tutti_eager_write(net, envelope, size, data, size) >= 0;
    tutti_engine_leave(net->engine);
    return fits;
}

void tutti_net_flush(struct tutti_connection *conn) {
    struct tutti_net *net = (struct tutti_net *)conn->transport;
    tutti_engine_enter(net->engine);
    tutti_eager_flush(net);
    tutti_net_await(net, net->streams);
    tutti_engine_leave(net->engine);
}

ncclResult_t tutti_net_register(struct tutti_connection *conn, bool is_bulk_stream, struct tutti_net_memory *memory) {
    struct tutti_engine *engine = tutti_engine_of(conn);
    tutti_engine_enter(engine);
    struct tutti_net *net = tutti_net_get(conn);
    struct tutti_stream *stream = net ? &net->streams[is_bulk_stream] : NULL;
    if (stream && conn->sends && !stream->lane_count) {
        tutti_stream_open(stream);
        tutti_connector_check(engine->peers->connector);
    }
    bool has_failed = stream && !stream->lane_count && tutti_net_await(net, stream) == TUTTI_FAILED;
    ncclResult_t result = stream && stream->lane_count ? tutti_stream_register(stream, memory) : ncclInProgress;
    if (result && result != ncclInProgress)
        tutti_network_keep_warning();
    tutti_engine_leave(engine);
    if (has_failed)
        tutti_connection_break_if_peer_stays(conn, net->transport.problem);
    return result;
}

struct tutti_connection *tutti_engine_next_stuck(struct tutti_engine *engine) {
    if (!engine->has_stuck)
        return NULL;
    tutti_engine_lock(engine);
    struct tutti_net *net = TUTTI_POP(&engine->stuck, in_stuck);
    bool is_stuck = net->is_stuck = net->streams[true].nudged > net->expected_count;
    if (is_stuck)
        TAILQ_INSERT_TAIL(&engine->stuck, net, in_stuck);
    engine->has_stuck = !TAILQ_EMPTY(&engine->stuck);
    tutti_engine_unlock(engine);
    return is_stuck ? net->streams->conn : NULL;
}

void tutti_net_report_stall(struct tutti_connection *conn) {
    tutti_engine_post(conn, &(struct tutti_note){.kind = TUTTI_NOTE_STALLED});
}

/* ---- A connection's life ---- */

struct tutti_net *tutti_net_get(struct tutti_connection *conn) {
    struct tutti_engine *engine = tutti_engine_of(conn);
    if (conn->net || engine->is_closed)
        return engine->is_closed ? NULL : conn->net;
    struct tutti_net *net = calloc(1, sizeof *net);
    if (!net || !tutti_net_memory_map(&net->slots, TUTTI_EAGER_SLOTS * tutti_eager_slot_bytes(engine))) {
        tutti_health_fail(engine->peers->oob->health, ncclSystemError, "out of memory for a connection");
        free(net);
        return NULL;
    }
    net->transport = (struct tutti_transport){.advance = advance, .list_wakers = list_wakers};
    net->engine = engine;
    net->streams[false].conn = net->streams[true].conn = conn;
    net->streams[true].is_bulk = true;
    memset(&net->last, UINT8_MAX, sizeof net->last); /* no call has this signature */
    TAILQ_INSERT_TAIL(&engine->nets, net, node);
    conn->net = net;
    if (conn->sends)
        tutti_stream_open(net->streams);
    else
        tutti_eager_refill(net);
    return net;
}

void tutti_net_close(struct tutti_net *net) {
    struct tutti_connection *conn = net->streams->conn;
    struct tutti_registry *registry = net->engine->peers->registry;
    tutti_stream_close(&net->streams[true]);
    tutti_stream_close(&net->streams[false]);
    tutti_net_memory_release(registry, net->current.memory);
    for (; net->expected_done < net->expected_count; net->expected_done++)
        tutti_net_memory_release(registry, net->expected[net->expected_done % TUTTI_STREAM_DEPTH].memory);
    tutti_net_memory_unmap(&net->slots, conn->sends);
}

/* The warnings wait until the network is used. Most jobs on one host never use it, and lose nothing. */
static void warn_of_slow_transport(const struct tutti_peers *peers, int peer) {
    const struct tutti_peer_info *own = &peers->oob->peer_infos[peers->oob->rank],
                                 *other = &peers->oob->peer_infos[peer];
    if (*peers->network->fallback_reason && (own->domain != other->domain || own->sharing != other->sharing))
        tutti_warn_once("data goes between hosts over TCP, although %s. NCCL_NET=Socket accepts TCP",
                        peers->network->fallback_reason);
    else if (own->fd_socket && other->fd_socket && !peers->settings->host_id && own->domain == other->domain &&
             own->sharing != other->sharing)
        tutti_warn_once("ranks on one host use the network in place of shared memory, since their users or their "
                        "values of NCCL_HOSTID differ");
}

enum tutti_progress tutti_net_open(struct tutti_connection *conn) {
    struct tutti_engine *engine = tutti_engine_of(conn);
    warn_of_slow_transport(engine->peers, conn->peer->rank);
    tutti_engine_enter(engine);
    struct tutti_net *net = tutti_net_get(conn);
    conn->transport = net ? &net->transport : NULL;
    tutti_engine_leave(engine);
    return net ? TUTTI_MOVED : TUTTI_FAILED;
}
