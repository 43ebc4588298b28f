/* The eager stream's messages. A message is the receiver's secret and then records, each a header and its data. A
 * transfer that is larger than a slot takes a record in each of several. */
#include "core/transport/net/engine.h"

struct record {
    struct tutti_envelope envelope;
    uint64_t size; /* of the whole transfer */
    uint32_t bytes;
    uint32_t next; /* the offset of the message's next record, or 0 */
};

enum { FIRST_RECORD = sizeof(struct tutti_secret), FIRST_DATA = FIRST_RECORD + sizeof(struct record), CACHE_LINE = 64 };
_Static_assert(FIRST_DATA <= CACHE_LINE, "a slot has one line more than its data");

static size_t padded(size_t size) {
    return (size + 7) / 8 * 8;
}

/* A message costs a socket a system call, and memory that is never touched costs it nothing. */
size_t tutti_eager_payload(const struct tutti_engine *engine) {
    return engine->topology->sizes.eager / (engine->is_sockets ? 1 : TUTTI_EAGER_SLOTS);
}

size_t tutti_eager_slot_bytes(const struct tutti_engine *engine) {
    return tutti_eager_payload(engine) + CACHE_LINE;
}

static const struct tutti_secret *secret_of(const struct tutti_net *net) {
    const struct tutti_connection *conn = net->streams->conn;
    const struct tutti_oob *oob = net->engine->peers->oob;
    return &oob->peer_infos[conn->sends ? conn->peer->rank : oob->rank].contact.secret;
}

/* Returns the first slot that no message has, since that is the likeliest to be in the cache. */
static char *find_slot(struct tutti_net *net) {
    struct tutti_stream *stream = net->streams;
    const size_t slot_bytes = tutti_eager_slot_bytes(net->engine);
    unsigned taken = 0;
    for (uint64_t number = stream->retired; number < stream->queued; number++)
        taken |= 1u << (size_t)(tutti_stream_message(stream, number)->data - net->slots.region.start) / slot_bytes;
    return net->slots.region.start + (size_t)__builtin_ctz(~taken) * slot_bytes;
}

void tutti_eager_flush(struct tutti_net *net) {
    if (!net->slot)
        return;
    const struct record *last = (const struct record *)(net->slot + net->offset);
    tutti_stream_queue(net->streams, (struct tutti_message){net->slot, net->offset + sizeof *last + last->bytes,
                                                            .memory = &net->slots});
    net->slot = NULL;
}

/* A record joins the slot that is being filled only if all of it fits. */
static bool join_slot(struct tutti_net *net, size_t bytes) {
    struct record *last = net->slot ? (struct record *)(net->slot + net->offset) : NULL;
    size_t next = last ? net->offset + sizeof *last + padded(last->bytes) : 0;
    if (!last || next + sizeof *last + bytes > tutti_eager_slot_bytes(net->engine))
        return false;
    net->offset = last->next = (uint32_t)next;
    return true;
}

static bool begin_slot(struct tutti_net *net) {
    tutti_eager_flush(net);
    if (net->streams->queued - net->streams->retired == TUTTI_EAGER_SLOTS)
        return false;
    net->slot = memcpy(find_slot(net), secret_of(net), FIRST_RECORD);
    net->offset = FIRST_RECORD;
    return true;
}

ssize_t tutti_eager_write(struct tutti_net *net, const struct tutti_envelope *envelope, size_t size, const char *data,
                          size_t bytes) {
    bytes = tutti_min(bytes, tutti_eager_payload(net->engine));
    if (!join_slot(net, bytes) && !begin_slot(net))
        return -1;
    struct record *record = (struct record *)(net->slot + net->offset);
    *record = (struct record){*envelope, size, (uint32_t)bytes, 0};
    if (bytes)
        memcpy(record + 1, data, bytes);
    net->last = *envelope;
    return (ssize_t)bytes;
}

bool tutti_eager_bypass(struct tutti_net *net, const struct tutti_envelope *envelope, const char *data, size_t size) {
    if (net->slot || size > tutti_eager_payload(net->engine) || !tutti_stream_can_bypass(net->streams))
        return false;
    char *slot = memcpy(net->slots.region.start, secret_of(net), FIRST_RECORD);
    *(struct record *)(slot + FIRST_RECORD) = (struct record){*envelope, size, (uint32_t)size, 0};
    net->last = *envelope;
    tutti_stream_send_parts(net->streams, (struct tutti_message){slot, FIRST_DATA, .memory = &net->slots}, data, size);
    return true;
}

static const struct record *next_record(struct tutti_net *net) {
    return (const struct record *)(tutti_stream_message(net->streams, net->streams->retired)->data + net->offset);
}

/* Returns false if the oldest message is not from this job. */
static bool open_message(struct tutti_net *net) {
    char *data = tutti_stream_message(net->streams, net->streams->retired)->data;
    if (net->offset)
        return true;
    if (!tutti_secrets_match((const struct tutti_secret *)data, secret_of(net)))
        return false;
    memset(data, 0, FIRST_RECORD); /* so that this message cannot pass for the next */
    net->offset = FIRST_RECORD;
    return true;
}

/* Returns what is wrong with the next record, which is to have `bytes` of a transfer of `size`; or null. */
static const char *find_damage(struct tutti_net *net, size_t size, size_t bytes) {
    const struct tutti_message *message = tutti_stream_message(net->streams, net->streams->retired);
    const struct record *record = next_record(net);
    const size_t end = net->offset + sizeof *record + record->bytes;
    if (record->size != size || record->bytes != bytes || end > message->size ||
        (record->next && (record->next != padded(end) || record->next + sizeof *record > message->size)))
        return "the plugin delivered a damaged header";
    if (!record->next && message->arrived_size != TUTTI_SIZE_UNKNOWN && (size_t)message->arrived_size != end)
        return "the plugin delivered a message of another size than was sent";
    return NULL;
}

const char *tutti_eager_take(struct tutti_net *net) {
    const struct record *record = next_record(net);
    net->last = record->envelope;
    net->offset = record->next;
    net->is_last_record = !record->next;
    return (const char *)(record + 1);
}

const char *tutti_eager_read(struct tutti_net *net, struct tutti_transfer *transfer, size_t *bytes) {
    const char *problem = "the plugin delivered a message that is not from this job";
    *bytes = tutti_min(*bytes, tutti_eager_payload(net->engine));
    if (open_message(net)) {
        if (!tutti_transport_accept_envelope(&net->transport, transfer, &next_record(net)->envelope))
            return NULL;
        if (!(problem = find_damage(net, transfer->size, *bytes)))
            return tutti_eager_take(net);
    }
    tutti_transport_fail(&net->transport, problem);
    return NULL;
}

const char *tutti_eager_peek(struct tutti_net *net, const struct tutti_signature *signature, size_t size) {
    return open_message(net) && tutti_signatures_match(&next_record(net)->envelope.signature, signature) &&
                   !find_damage(net, size, size)
               ? (const char *)(next_record(net) + 1)
               : NULL;
}

enum tutti_socket_sight tutti_eager_peek_bypass(struct tutti_net *net, const struct tutti_signature *signature,
                                                size_t size, const char **data) {
    const char *message;
    const enum tutti_socket_sight sight = tutti_stream_peek(net->streams, FIRST_DATA + size, &message);
    if (sight != TUTTI_SOCKET_SEES_IT)
        return sight;
    const struct record *record = (const struct record *)(message + FIRST_RECORD);
    if (!tutti_secrets_match((const struct tutti_secret *)message, secret_of(net)) ||
        !tutti_signatures_match(&record->envelope.signature, signature) || record->size != size ||
        record->bytes != size || record->next)
        return TUTTI_SOCKET_SEES_OTHER;
    net->seen = message;
    *data = message + FIRST_DATA;
    return sight;
}

void tutti_eager_skip(struct tutti_net *net) {
    const struct record *record = (const struct record *)(net->seen + FIRST_RECORD);
    net->last = record->envelope;
    tutti_stream_skip(net->streams, net->seen + FIRST_DATA + record->size);
}

void tutti_eager_refill(struct tutti_net *net) {
    struct tutti_stream *stream = net->streams;
    if (net->is_last_record)
        tutti_stream_retire(stream);
    net->is_last_record = false;
    uint64_t end = stream->retired + TUTTI_EAGER_SLOTS;
    if (net->engine->is_sockets)
        end = tutti_min(end, tutti_max(stream->retired + 1, stream->nudged));
    while (stream->queued < end)
        tutti_stream_queue(
            stream, (struct tutti_message){find_slot(net), tutti_eager_slot_bytes(net->engine), .memory = &net->slots});
    tutti_stream_post(stream);
    tutti_engine_watch(stream);
}
