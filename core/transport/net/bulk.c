/* The bulk stream's messages: how a large transfer is cut into pieces, and where those lie. */
#include "core/transport/net/engine.h"

enum { SMALLEST_PIECE = 32 * 1024 };

static size_t usual_piece(const struct tutti_engine *engine, uint32_t conn_index) {
    const struct tutti_net_sizes *sizes = &engine->topology->sizes;
    return conn_index % TUTTI_CONN_KINDS == TUTTI_SEND_RECV_CONN ? sizes->message_piece : sizes->piece;
}

/* Fewer messages cost a socket less, where the data is likely to land in place and so need not stay in the cache. */
size_t tutti_bulk_slot_bytes(const struct tutti_engine *engine, uint32_t conn_index) {
    return engine->is_sockets ? TUTTI_NET_LONG_PIECE_BYTES : usual_piece(engine, conn_index);
}

static struct tutti_pool *pool_of(const struct tutti_net *net) {
    const struct tutti_connection *conn = net->streams->conn;
    struct tutti_pool *pool = &net->engine->pools[conn->conn_index % TUTTI_CONN_KINDS][conn->sends];
    if (!pool->slot_bytes)
        tutti_pool_init(pool, tutti_bulk_slot_bytes(net->engine, conn->conn_index), true);
    return pool;
}

/* Both ends must get the same answer. A transfer has a piece for each of the devices that both ranks have. */
static size_t choose_piece(const struct tutti_net *net, const struct tutti_transfer *transfer) {
    const struct tutti_connection *conn = transfer->conn;
    const uint32_t *devices = net->engine->topology->rails.devices;
    if (transfer->is_slice)
        return transfer->size;
    size_t lanes = tutti_min((size_t)__builtin_popcount(devices[conn->peer->rank]),
                             (size_t)__builtin_popcount(devices[net->engine->peers->oob->rank]));
    size_t share = (transfer->size - 1) / lanes / SMALLEST_PIECE * SMALLEST_PIECE + SMALLEST_PIECE;
    return tutti_min(share, (transfer->reduced ? usual_piece : tutti_bulk_slot_bytes)(net->engine, conn->conn_index));
}

static struct tutti_pieces describe(const struct tutti_net *net, const struct tutti_transfer *transfer) {
    return (struct tutti_pieces){transfer->must_copy ? NULL : transfer->data,
                                 transfer->size,
                                 choose_piece(net, transfer),
                                 transfer->memory,
                                 .is_placed = transfer->memory != NULL,
                                 .signature = transfer->envelope.signature};
}

/* Decides whether the pieces use the transfer's own memory, and returns false until it can. If the plugin needed no
 * handle for the eager slots, it takes any memory. Otherwise only memory from ncclCommRegister is used, since the
 * program might free any other and get different pages at the same address. */
static bool place(struct tutti_net *net, struct tutti_pieces *pieces) {
    struct tutti_registry *registry = net->engine->peers->registry;
    const struct tutti_plugin *plugin = &net->engine->peers->network->plugin;
    if (pieces->is_placed || !net->streams[true].lane_count || !net->streams->handles)
        return pieces->is_placed;
    pieces->is_placed = true;
    if (!pieces->data || (plugin->close_ends_requests && net->streams->handles == TUTTI_HANDLES_NULL))
        return true;
    struct tutti_net_memory *memory =
        tutti_net_memory_find(registry, &net->engine->buffers, pieces->data, pieces->left, &(bool){false});
    ncclResult_t result =
        memory && plugin->close_ends_requests ? tutti_stream_register(&net->streams[true], memory) : ncclInvalidUsage;
    if (memory && !plugin->close_ends_requests)
        tutti_warn_once("registered host buffers are copied, since the network %s does not promise to leave them "
                        "alone after a call has failed",
                        plugin->name);
    else if (memory && result && !memory->was_refused)
        tutti_warn_once("a registered buffer of %zu bytes is copied after all: %s", memory->region.size,
                        tutti_network_take_warning(result));
    if (result && memory)
        memory->was_refused = true;
    if (result)
        tutti_net_memory_release(registry, memory);
    pieces->memory = result ? NULL : memory;
    pieces->data = result ? NULL : pieces->data;
    return true;
}

/* Queues the next piece. Returns its message, or null if there is no slot for it. */
static struct tutti_message *queue_piece(struct tutti_net *net, struct tutti_pieces *pieces, bool insists) {
    struct tutti_stream *stream = &net->streams[true];
    const size_t bytes = tutti_min(pieces->piece, pieces->left);
    struct tutti_message message = {pieces->data, bytes, .memory = pieces->memory, .is_pooled = !pieces->data};
    if (message.is_pooled && !(message.data = tutti_pool_take(pool_of(net), &net->pool_user, insists, &message.memory)))
        return NULL;
    if (message.is_pooled && !stream->conn->sends)
        message.size = pool_of(net)->slot_bytes;
    tutti_stream_queue(stream, message);
    pieces->data = pieces->data ? pieces->data + bytes : NULL;
    if (!(pieces->left -= bytes)) {
        tutti_net_memory_release(net->engine->peers->registry, pieces->memory);
        pieces->memory = NULL;
    }
    return tutti_stream_message(stream, stream->queued - 1);
}

/* Returns how many pieces are worth having in memory. A socket's kernel has a buffer of its own. */
static uint64_t useful_depth(const struct tutti_net *net) {
    const size_t per_lane = (size_t)2 * net->streams[true].lane_count;
    return net->engine->is_sockets ? per_lane : tutti_max(per_lane, TUTTI_FULL_WINDOW);
}

static const char no_slot[] = "out of memory for a connection's buffers";

enum tutti_progress tutti_bulk_send(struct tutti_net *net, struct tutti_transfer *transfer) {
    struct tutti_stream *stream = &net->streams[true];
    struct tutti_pieces *pieces = &net->current;
    if (!transfer->started) {
        *pieces = describe(net, transfer);
        tutti_net_memory_use(pieces->memory);
        transfer->started = true;
    }
    const uint64_t held = stream->queued - stream->retired;
    if (!place(net, pieces) || held >= (transfer->is_slice ? TUTTI_STREAM_DEPTH : useful_depth(net)))
        return TUTTI_IDLE;
    const size_t offset = transfer->size - pieces->left;
    const bool insists = transfer->is_slice || !held;
    struct tutti_message *message = queue_piece(net, pieces, insists);
    if (!message)
        return insists ? tutti_transport_fail(&net->transport, no_slot) : TUTTI_IDLE;
    message->lands_in_slot = transfer->reduced;
    if (message->is_pooled) {
        memcpy(message->data, transfer->data + offset, message->size);
        transfer->done += message->size;
    }
    if (!pieces->left)
        transfer->ticket = stream->queued;
    return TUTTI_MOVED;
}

bool tutti_bulk_expect(struct tutti_net *net, struct tutti_transfer *transfer) {
    if (net->expected_count - net->expected_done == TUTTI_STREAM_DEPTH)
        return false;
    struct tutti_pieces *pieces = &net->expected[net->expected_count++ % TUTTI_STREAM_DEPTH];
    *pieces = describe(net, transfer);
    tutti_net_memory_use(pieces->memory);
    return transfer->is_expected = true;
}

/* Until the call's header has been checked, the sender may be in a call with larger pieces, which some networks do not
 * survive. A receive that has room for any piece need not wait for that. */
static bool may_post(const struct tutti_net *net, const struct tutti_pieces *pieces) {
    return !pieces->data || net->engine->is_sockets ||
           tutti_min(pieces->piece, pieces->left) == usual_piece(net->engine, net->streams->conn->conn_index) ||
           tutti_signatures_match(&pieces->signature, &net->last.signature);
}

bool tutti_bulk_refill(struct tutti_net *net) {
    struct tutti_stream *stream = &net->streams[true];
    bool works = true;
    while (net->expected_done < net->expected_count) {
        struct tutti_pieces *pieces = &net->expected[net->expected_done % TUTTI_STREAM_DEPTH];
        const uint64_t held = stream->queued - stream->retired;
        if (!place(net, pieces) || !may_post(net, pieces) ||
            held >= (net->engine->is_for_gpu ? TUTTI_STREAM_DEPTH : useful_depth(net)))
            break;
        if (!queue_piece(net, pieces, !held)) {
            works = held;
            break;
        }
        net->expected_done += !pieces->left;
    }
    tutti_stream_post(stream);
    tutti_engine_watch(stream);
    return works;
}

enum tutti_progress tutti_bulk_receive(struct tutti_net *net, struct tutti_transfer *transfer) {
    struct tutti_stream *stream = &net->streams[true];
    if (!tutti_bulk_refill(net))
        return tutti_transport_fail(&net->transport, no_slot);
    enum tutti_progress progress = stream->retired < stream->completed ? TUTTI_IDLE : tutti_net_await(net, stream);
    if (stream->retired == stream->completed)
        return progress;
    const struct tutti_message *message = tutti_stream_message(stream, stream->retired);
    const size_t bytes = tutti_min(choose_piece(net, transfer), transfer->size - transfer->done);
    if (message->arrived_size != TUTTI_SIZE_UNKNOWN && (size_t)message->arrived_size != bytes)
        return tutti_transport_fail(&net->transport, "the plugin delivered a message of another size than was sent");
    return tutti_net_deliver(net, stream, transfer, message->is_pooled ? message->data : NULL, bytes);
}
