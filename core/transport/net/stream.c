#include "core/transport/net/engine.h"

/* Every version of the ABI takes this many requests on a comm. More would only lengthen the device's queue. */
enum { MOST_POSTED = 8 };

static const struct tutti_plugin *plugin_of(const struct tutti_stream *stream) {
    return &stream->conn->peer->peers->network->plugin;
}

static struct tutti_registry *registry_of(const struct tutti_stream *stream) {
    return stream->conn->peer->peers->registry;
}

void tutti_stream_queue(struct tutti_stream *stream, struct tutti_message message) {
    tutti_net_memory_use(message.memory);
    *tutti_stream_message(stream, stream->queued++) = message;
}

void tutti_stream_retire(struct tutti_stream *stream) {
    const struct tutti_message *message = tutti_stream_message(stream, stream->retired++);
    if (message->is_pooled)
        tutti_pool_give(message->memory, message->data);
    tutti_net_memory_release(registry_of(stream), message->memory);
}

void tutti_stream_note_error(struct tutti_stream *stream, ncclResult_t error, const char *cause) {
    if (stream->error)
        return;
    stream->error = error;
    free(stream->cause);
    stream->cause = strdup(cause);
}

/* A failure counts once its message is the oldest, since the messages before it may still arrive. */
static void lose(struct tutti_stream *stream, struct tutti_message *message, ncclResult_t error) {
    message->state = TUTTI_LOST;
    tutti_stream_note_error(stream, error, tutti_network_take_warning(error));
}

ncclResult_t tutti_stream_register(struct tutti_stream *stream, struct tutti_net_memory *memory) {
    ncclResult_t result = ncclSuccess;
    for (uint32_t i = 0; i < stream->lane_count && !result; i++)
        result = tutti_lane_register(&stream->lanes[i], registry_of(stream), memory, &(void *){NULL});
    return result;
}

static ncclResult_t post(struct tutti_stream *stream, struct tutti_lane *lane, struct tutti_message *message) {
    const struct tutti_plugin *plugin = lane->plugin;
    ncclResult_t result = tutti_lane_register(lane, registry_of(stream), message->memory, &message->mhandle);
    if (result)
        return result;
    if (!stream->handles)
        stream->handles = message->mhandle ? TUTTI_HANDLES_REAL : TUTTI_HANDLES_NULL;
    const bool hints = message->lands_in_slot && plugin->find_socket && tutti_engine_of(stream->conn)->is_sockets;
    if (stream->conn->sends)
        return plugin->isend(plugin, lane->comm, message->data, message->size, hints ? TUTTI_SOCKET_TAG_FOR_ALIGNED : 0,
                             message->mhandle, &message->request);
    return plugin->irecv(plugin, lane->comm, 1, &(void *){message->data}, &(size_t){message->size}, &(int){0},
                         &message->mhandle, &message->request);
}

bool tutti_stream_post_queued(struct tutti_stream *stream) {
    const uint64_t before = stream->posted;
    uint64_t end =
        tutti_min(stream->queued, stream->completed + tutti_max(MOST_POSTED, (size_t)2 * stream->lane_count));
    if (!stream->conn->sends && stream->next) /* the rest will come on the new lanes */
        end = tutti_min(end, stream->next->count);
    bool may_post = stream->lane_count && !(stream->conn->sends && (stream->is_broken || stream->next));
    for (; may_post && stream->posted < end; stream->posted++) {
        struct tutti_message *message = tutti_stream_message(stream, stream->posted);
        if (message->state == TUTTI_LOST)
            break;
        ncclResult_t result = post(stream, tutti_stream_lane(stream, stream->posted), message);
        if (result)
            lose(stream, message, result);
        if (result || !message->request)
            break;
    }
    return stream->posted > before;
}

/* What a network device has written to a GPU may not be there yet when the receive completes. */
static void test(struct tutti_stream *stream, const struct tutti_lane *lane, struct tutti_message *message) {
    const struct tutti_plugin *plugin = lane->plugin;
    int done = 0, size = TUTTI_SIZE_UNKNOWN;
    ncclResult_t result = plugin->test(message->request, &done, &size);
    if (!result && done && message->state == TUTTI_UNDER_WAY) {
        message->arrived_size = size;
        message->request = NULL;
        if (!stream->conn->sends && message->memory && message->memory->on_device && plugin->iflush)
            result = plugin->iflush(lane->comm, 1, &(void *){message->data},
                                    &(int){size == TUTTI_SIZE_UNKNOWN ? (int)message->size : size}, &message->mhandle,
                                    &message->request);
        message->state = TUTTI_FLUSHING;
        done = !message->request;
    }
    if (result)
        lose(stream, message, result);
    else if (done)
        message->state = TUTTI_ARRIVED;
}

/* Tests the oldest request of each lane: some plugins allow no other order. */
static bool complete(struct tutti_stream *stream) {
    const uint64_t before = stream->completed, end = tutti_min(stream->posted, before + stream->lane_count);
    for (uint64_t number = before; number < end; number++) {
        struct tutti_message *message = tutti_stream_message(stream, number);
        if (message->state < TUTTI_ARRIVED)
            test(stream, tutti_stream_lane(stream, number), message);
        stream->completed += message->state == TUTTI_ARRIVED && number == stream->completed;
    }
    while (stream->conn->sends && stream->retired < stream->completed)
        tutti_stream_retire(stream);
    return stream->completed > before;
}

bool tutti_stream_drive(struct tutti_stream *stream) {
    if (stream->has_failed)
        return false;
    bool moved = tutti_stream_post(stream);
    if (!(stream->conn->sends && (stream->is_broken || stream->awaits_resume)) && complete(stream)) {
        stream->fruitless = 0;
        moved = true;
    }
    if (stream->error && stream->lane_count && stream->completed < stream->queued &&
        tutti_stream_message(stream, stream->completed)->state == TUTTI_LOST)
        tutti_stream_break(stream, tutti_stream_lane(stream, stream->completed)->rails);
    if (stream->is_broken || stream->next || stream->is_asking || stream->probe_at)
        tutti_stream_steer(stream);
    return moved;
}

/* No failover will ask for such a message again. A receiver always has one receive posted. */
bool tutti_stream_can_bypass(const struct tutti_stream *stream) {
    return tutti_engine_of(stream->conn)->can_bypass && stream->lane_count == 1 && stream->handles && !stream->error &&
           !stream->has_failed && !stream->is_busy && stream->retired == stream->completed &&
           stream->posted == stream->queued && stream->queued - stream->completed == !stream->conn->sends;
}

static void count_bypassed(struct tutti_stream *stream) {
    stream->queued++;
    stream->posted++;
    stream->completed++;
    stream->retired++;
}

void tutti_stream_send_parts(struct tutti_stream *stream, struct tutti_message head, const void *body, size_t size) {
    head.request = tutti_socket_send_parts(stream->lanes->comm, head.data, head.size, body, size);
    if (!head.request) {
        count_bypassed(stream);
        return;
    }
    head.size += size;
    tutti_stream_queue(stream, head);
    stream->posted++;
}

void tutti_stream_skip(struct tutti_stream *stream, const char *end) {
    tutti_socket_skip(stream->lanes->comm, end);
    *tutti_stream_message(stream, stream->queued) = *tutti_stream_message(stream, stream->retired);
    count_bypassed(stream);
}

/* A failover, and a plugin's need for more receives, are announced by notes, which wake nobody. */
void tutti_stream_list_wakers(struct tutti_stream *stream, struct tutti_wakers *wakers) {
    const struct tutti_plugin *plugin = plugin_of(stream);
    const uint64_t end = tutti_min(stream->posted, stream->completed + stream->lane_count);
    const bool can_tell =
        plugin->find_socket && end > stream->completed && !stream->error && !stream->awaits_resume && !stream->next;
    wakers->is_incomplete |= !can_tell;
    wakers->needs_many_polls |= !plugin->find_socket;
    for (uint64_t number = stream->completed; number < end && can_tell; number++) {
        const struct tutti_message *message = tutti_stream_message(stream, number);
        struct pollfd socket;
        if (message->state == TUTTI_UNDER_WAY && plugin->find_socket(message->request, &socket))
            tutti_wakers_add_socket(wakers, socket);
        else
            wakers->is_incomplete |= message->state != TUTTI_ARRIVED;
    }
}

bool tutti_stream_may_still_write(struct tutti_stream *stream, uint32_t rails) {
    uint32_t pending = 0, given_up = 0;
    for (uint64_t number = stream->completed; number < stream->queued && stream->lane_count; number++) {
        struct tutti_message *message = tutti_stream_message(stream, number);
        const struct tutti_lane *lane = tutti_stream_lane(stream, number);
        const uint32_t bit = lane->rails & rails ? 1u << (lane - stream->lanes) : 0;
        if (number < stream->posted && message->state < TUTTI_ARRIVED && bit & ~(pending | given_up))
            test(stream, lane, message);
        pending |= number < stream->posted && message->state < TUTTI_ARRIVED ? bit : 0;
        given_up |= message->state == TUTTI_LOST ? bit : 0;
    }
    return pending & ~given_up;
}

void tutti_stream_close_lanes(struct tutti_stream *stream) {
    for (uint64_t number = stream->completed; number < stream->posted && !plugin_of(stream)->close_ends_requests;
         number++)
        tutti_stream_message(stream, number)->memory->may_be_in_use = true;
    for (; stream->lane_count; stream->lane_count--)
        tutti_lane_close(&stream->lanes[stream->lane_count - 1], registry_of(stream), stream->conn->sends);
    for (uint64_t number = stream->completed; number < stream->queued; number++) {
        tutti_stream_message(stream, number)->state = TUTTI_UNDER_WAY;
        tutti_stream_message(stream, number)->request = NULL;
    }
    stream->posted = stream->completed;
}

void tutti_stream_close(struct tutti_stream *stream) {
    tutti_stream_close_lanes(stream);
    while (stream->retired < stream->queued)
        tutti_stream_retire(stream);
    if (stream->next)
        tutti_note_close_comms(stream->next, plugin_of(stream), stream->conn->sends);
    free(stream->next);
    free(stream->cause);
}
