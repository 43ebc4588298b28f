#include "core/transport/net_path.h"

#include "core/transport/network.h"

#include <stdlib.h>
#include <sys/mman.h>

enum {
    WINDOW = 4, /* messages in flight on a rail */
    EAGER_BYTES = 96 * 1024,
    SMALLEST_PIECE = 32 * 1024,
    USUAL_PIECE = TUTTI_NET_PIECE_BYTES,
    RAIL_BYTES = WINDOW * USUAL_PIECE,
    SIZE_UNKNOWN = -1, /* some plugins never say */
};

_Static_assert((int)RAIL_BYTES == (int)TUTTI_NET_LONG_PIECE_BYTES, "a long piece fills a rail's buffers");

struct header {
    struct tutti_label label;
    uint64_t size;
    uint32_t riders_end; /* in the message; 0 if it carries no later transfers */
    uint32_t has_long_pieces;
    struct tutti_secret secret;
};

/* Its data follows. Riders start on multiples of 8 bytes. */
struct rider {
    struct tutti_label label;
    uint64_t size;
};

/* A transfer's messages are numbered from its header, and message n is number n / rail_count on rail n % rail_count. */
struct rail {
    void *connection;
    char *buffers;
    void *buffers_mhandle, *data_mhandle;
    struct tutti_pins pins;
    struct tutti_pin *pin; /* the one in use */
    bool buffers_registered, owns_data_mhandle;
    size_t posted, completed; /* of this transfer */
    void *requests[WINDOW];
    int sizes[WINDOW];
};

struct net_path {
    struct tutti_path path;
    const struct tutti_plugin *plugin;
    struct tutti_registry *registry;
    bool sends;
    struct tutti_secret secret;
    size_t eager_bytes, buffer_bytes;
    bool bare, on_device;
    enum { UNFLUSHED, FLUSHING, FLUSHED } flush; /* of a piece that has arrived in GPU memory */
    void *flush_request;

    size_t piece, message_count;
    size_t filled;                 /* messages that a sender has made ready */
    size_t retired;                /* messages whose memory is free again */
    bool shown;                    /* the receive is viewing the next of those */
    bool direct;                   /* pieces use the transfer's own memory */
    size_t next_rider, riders_end; /* in the first message, which stays until they have all been taken */
    size_t rail_count;
    struct rail rails[];
};

static bool is_eager(const struct net_path *net, const struct tutti_transfer *transfer) {
    return transfer->size <= net->eager_bytes;
}

static size_t padded(size_t size) {
    return (size + 7) / 8 * 8;
}

static size_t message_size(const struct net_path *net, const struct tutti_transfer *transfer, size_t number) {
    if (number)
        return tutti_min(net->piece, transfer->size - (number - 1) * net->piece);
    return sizeof(struct header) + (is_eager(net, transfer) ? transfer->size : 0);
}

static bool is_direct(const struct net_path *net, size_t number) {
    return number && net->direct;
}

static char *message_memory(const struct net_path *net, const struct tutti_transfer *transfer, size_t number) {
    if (is_direct(net, number))
        return transfer->data + (number - 1) * net->piece;
    size_t slot = net->piece > USUAL_PIECE ? 0 : number / net->rail_count % WINDOW;
    return net->rails[number % net->rail_count].buffers + slot * USUAL_PIECE;
}

static size_t window_end(const struct net_path *net) {
    size_t window = net->piece > USUAL_PIECE && !net->direct ? 1 : WINDOW;
    return tutti_min(net->message_count, net->retired + window * net->rail_count);
}

static void release_data(struct net_path *net) {
    for (struct rail *rail = net->rails; rail < net->rails + net->rail_count; rail++) {
        if (rail->owns_data_mhandle)
            TUTTI_PLUGIN_MEMBER(net->plugin, deregMr)(rail->connection, rail->data_mhandle);
        if (rail->pin)
            tutti_registry_release(net->registry, rail->pin);
        rail->owns_data_mhandle = false;
        rail->pin = NULL;
    }
}

/* A plugin that needed no handle for the path's buffers does no work to register memory. Nothing else is registered
 * unasked, since the program might free it and get other pages at the same address. */
static bool cover_data(const struct net_path *net, struct rail *rail, const struct tutti_transfer *transfer) {
    if (!net->plugin->close_ends_requests) {
        if (tutti_registry_holds(net->registry, transfer->data, transfer->size))
            tutti_warn_once("registered host buffers are copied, since the network %s does not promise to leave them "
                            "alone after a call has failed",
                            TUTTI_PLUGIN_MEMBER(net->plugin, name));
        return false;
    }
    if (rail->buffers_mhandle)
        rail->pin = tutti_registry_pin(net->registry, &rail->pins, transfer->data, transfer->size, &rail->data_mhandle);
    else
        rail->owns_data_mhandle =
            !tutti_plugin_register(net->plugin, rail->connection, transfer->data, transfer->size, &rail->data_mhandle);
    return rail->pin || rail->owns_data_mhandle;
}

static void cut_up(struct net_path *net, const struct tutti_transfer *transfer, size_t largest) {
    size_t share = transfer->size / tutti_max(net->rail_count, 1);
    net->piece = tutti_min(largest, (share / SMALLEST_PIECE + (share % SMALLEST_PIECE || !share)) * SMALLEST_PIECE);
    net->message_count = is_eager(net, transfer) ? 1 : 2 + (transfer->size - 1) / net->piece;
}

static void begin(struct net_path *net, struct tutti_transfer *transfer) {
    transfer->started = true;
    net->filled = net->retired = 0;
    net->flush = UNFLUSHED;
    net->direct = !is_eager(net, transfer) && transfer->data && !transfer->must_copy;
    for (struct rail *rail = net->rails; rail < net->rails + net->rail_count; rail++) {
        rail->posted = rail->completed = 0;
        net->direct = net->direct && (net->bare || cover_data(net, rail, transfer));
    }
    /* Fewer messages cost less, where the data is likely to land in place and so need not stay in the cache. */
    bool is_plain = net->sends && net->direct && !net->bare && !transfer->reduced && !net->rails->buffers_mhandle;
    cut_up(net, transfer, is_plain ? RAIL_BYTES : USUAL_PIECE);
}

static ncclResult_t post(const struct net_path *net, const struct rail *rail, const struct tutti_transfer *transfer,
                         size_t number, void **request) {
    void *memory = message_memory(net, transfer, number);
    void *mhandle = is_direct(net, number) ? rail->data_mhandle : rail->buffers_mhandle;
    size_t size = number       ? message_size(net, transfer, number)
                  : net->sends ? tutti_max(message_size(net, transfer, 0), net->riders_end)
                               : sizeof(struct header) + net->eager_bytes;
    return net->sends
               ? tutti_plugin_send(net->plugin, rail->connection, memory, size, 0, mhandle, request)
               : tutti_plugin_receive(net->plugin, rail->connection, 1, &memory, &size, &(int){0}, &mhandle, request);
}

/* Posts the messages before `end`, and tests the oldest request: some plugins allow no other order. */
static ncclResult_t drive_rail(struct net_path *net, size_t index, const struct tutti_transfer *transfer, size_t end) {
    struct rail *rail = &net->rails[index];
    for (size_t number; (number = rail->posted * net->rail_count + index) < end; rail->posted++) {
        void **request = &rail->requests[rail->posted % WINDOW];
        ncclResult_t result = post(net, rail, transfer, number, request);
        if (result)
            return result;
        if (!*request)
            break;
    }
    if (rail->completed == rail->posted)
        return ncclSuccess;
    int done = 0, size = SIZE_UNKNOWN;
    ncclResult_t result =
        TUTTI_PLUGIN_MEMBER(net->plugin, test)(rail->requests[rail->completed % WINDOW], &done, &size);
    if (!result && done)
        rail->sizes[rail->completed++ % WINDOW] = size;
    return result;
}

static bool next_is_complete(const struct net_path *net) {
    return net->rails[net->retired % net->rail_count].completed > net->retired / net->rail_count;
}

static enum tutti_progress drive(struct net_path *net, const struct tutti_transfer *transfer, size_t end) {
    size_t index = 0;
    do {
        ncclResult_t result = drive_rail(net, index, transfer, end);
        net->path.blames_peer = result == ncclRemoteError;
        if (result)
            return tutti_path_fail(&net->path, tutti_network_take_complaint(result));
    } while (++index < tutti_min(net->rail_count, end));
    return next_is_complete(net) ? TUTTI_MOVED : TUTTI_IDLE;
}

static enum tutti_progress retire(struct net_path *net, struct tutti_transfer *transfer) {
    if (++net->retired == net->message_count) {
        if (net->sends)
            net->riders_end = 0;
        if (!net->bare)
            release_data(net);
        transfer->done = transfer->size;
        transfer->finished = true;
    }
    return TUTTI_MOVED;
}

static void fill_message(struct net_path *net, struct tutti_transfer *transfer) {
    size_t number = net->filled++, size = message_size(net, transfer, number);
    char *memory = message_memory(net, transfer, number);
    if (is_direct(net, number))
        return;
    if (!number) {
        *(struct header *)memory = (struct header){transfer->label, transfer->size, (uint32_t)net->riders_end,
                                                   net->piece > USUAL_PIECE, net->secret};
        memory += sizeof(struct header);
        size -= sizeof(struct header);
    }
    if (size)
        memcpy(memory, transfer->data + transfer->done, size);
    transfer->done += size;
}

bool tutti_net_path_add_rider(struct tutti_path *path, const struct tutti_transfer *carrier,
                              const struct tutti_label *label, const void *data, size_t size) {
    struct net_path *net = (struct net_path *)path;
    size_t start = net->riders_end ? net->riders_end : sizeof(struct header) + padded(carrier->size);
    size_t end = start + sizeof(struct rider) + padded(size);
    if (end > sizeof(struct header) + net->eager_bytes)
        return false;
    struct rider *rider = (struct rider *)(net->rails->buffers + start);
    *rider = (struct rider){*label, size};
    if (size)
        memcpy(rider + 1, data, size);
    net->riders_end = end;
    return true;
}

static enum tutti_progress advance_send(struct tutti_path *path, struct tutti_transfer *transfer) {
    struct net_path *net = (struct net_path *)path;
    if (!transfer->started)
        begin(net, transfer);
    bool fills = net->filled < window_end(net);
    if (fills)
        fill_message(net, transfer);
    enum tutti_progress progress = drive(net, transfer, net->filled);
    if (progress == TUTTI_MOVED)
        return retire(net, transfer);
    return progress == TUTTI_IDLE && fills ? TUTTI_MOVED : progress;
}

/* What a network device has written to a GPU may not be there yet when the receive completes. */
static enum tutti_progress flush(struct net_path *net, struct tutti_transfer *transfer) {
    __auto_type start = TUTTI_PLUGIN_MEMBER(net->plugin, iflush);
    ncclResult_t result = ncclSuccess;
    int done = 0;
    if (net->flush == UNFLUSHED) {
        net->flush_request = NULL;
        if (start)
            result = start(net->rails->connection, 1, &(void *){transfer->data}, &(int){(int)transfer->size},
                           &net->rails->data_mhandle, &net->flush_request);
    } else {
        result = TUTTI_PLUGIN_MEMBER(net->plugin, test)(net->flush_request, &done, &(int){0});
    }
    net->flush = done || !net->flush_request ? FLUSHED : FLUSHING;
    return result ? tutti_path_fail(&net->path, tutti_network_take_complaint(result)) : TUTTI_IDLE;
}

static const char damaged_header[] = "the plugin delivered a damaged header";

static enum tutti_progress take_message(struct net_path *net, struct tutti_transfer *transfer) {
    size_t number = net->retired, skipped = number ? 0 : sizeof(struct header),
           size = message_size(net, transfer, number);
    int reported = net->rails[number % net->rail_count].sizes[number / net->rail_count % WINDOW];
    char *memory = message_memory(net, transfer, number);
    if (!number) {
        struct header *header = (struct header *)memory;
        if (!tutti_secrets_match(&header->secret, &net->secret))
            return tutti_path_fail(&net->path, "the plugin delivered a message that is not from this job");
        header->secret = (struct tutti_secret){0}; /* so that this header cannot pass for the next */
        if (!tutti_path_accept_label(&net->path, transfer, &header->label))
            return TUTTI_FAILED;
        if (header->size != transfer->size || (header->has_long_pieces && net->bare) ||
            (header->riders_end &&
             (!is_eager(net, transfer) || header->riders_end > sizeof *header + net->eager_bytes)))
            return tutti_path_fail(&net->path, damaged_header);
        if (header->has_long_pieces)
            cut_up(net, transfer, RAIL_BYTES);
        net->next_rider = padded(size);
        net->riders_end = header->riders_end;
    }
    if (reported != SIZE_UNKNOWN && (size_t)reported != tutti_max(size, net->riders_end))
        return tutti_path_fail(&net->path, "the plugin delivered a message of another size than was sent");
    if (is_direct(net, number))
        transfer->done += size;
    else
        tutti_transfer_deliver(transfer, memory + skipped, size - skipped);
    net->shown = transfer->viewed != 0;
    return net->shown ? TUTTI_MOVED : retire(net, transfer);
}

static enum tutti_progress take_rider(struct net_path *net, struct tutti_transfer *transfer) {
    const struct rider *rider = (const struct rider *)(net->rails->buffers + net->next_rider);
    net->next_rider += sizeof *rider + padded(transfer->size);
    if (!tutti_path_accept_label(&net->path, transfer, &rider->label))
        return TUTTI_FAILED;
    if (rider->size != transfer->size || net->next_rider > net->riders_end || !is_eager(net, transfer))
        return tutti_path_fail(&net->path, damaged_header);
    tutti_transfer_deliver(transfer, (const char *)(rider + 1), transfer->size);
    net->shown = transfer->viewed != 0;
    return net->shown ? TUTTI_MOVED : retire(net, transfer);
}

static enum tutti_progress advance_receive(struct tutti_path *path, struct tutti_transfer *transfer) {
    struct net_path *net = (struct net_path *)path;
    if (!transfer->started)
        begin(net, transfer);
    if (net->shown) {
        net->shown = false;
        return retire(net, transfer);
    }
    if (net->next_rider < net->riders_end)
        return take_rider(net, transfer);
    /* Until the header has been checked, the pieces may be of another size, which some networks do not survive. */
    enum tutti_progress progress = drive(net, transfer, net->retired ? window_end(net) : 1);
    if (progress == TUTTI_MOVED && net->on_device && net->retired && net->flush != FLUSHED)
        return flush(net, transfer);
    return progress == TUTTI_MOVED ? take_message(net, transfer) : progress;
}

void tutti_rails_close(struct tutti_rails *rails, const struct tutti_plugin *plugin, bool sends) {
    for (; rails->count; rails->count--)
        if (rails->connections[rails->count - 1])
            tutti_plugin_close(plugin, rails->connections[rails->count - 1], sends);
}

/* A plugin that goes on with a request must not meet what the program maps there next. So the pages go, but the
 * addresses stay taken. A late send finds nothing to read, rather than zeros that it could deliver. */
static void release_buffers(const struct net_path *net, const struct rail *rail) {
    if (rail->posted == rail->completed || net->plugin->close_ends_requests) {
        munmap(rail->buffers, net->buffer_bytes);
        return;
    }
    if (net->sends)
        mprotect(rail->buffers, net->buffer_bytes, PROT_NONE);
    madvise(rail->buffers, net->buffer_bytes, MADV_DONTNEED);
}

static void close_path(struct tutti_path *path) {
    struct net_path *net = (struct net_path *)path;
    release_data(net);
    for (struct rail *rail = net->rails; rail < net->rails + net->rail_count; rail++) {
        tutti_registry_unpin_all(net->registry, &rail->pins);
        if (rail->buffers_registered)
            TUTTI_PLUGIN_MEMBER(net->plugin, deregMr)(rail->connection, rail->buffers_mhandle);
        tutti_plugin_close(net->plugin, rail->connection, net->sends);
        if (rail->buffers)
            release_buffers(net, rail);
    }
    free(net);
}

static const char *equip(const struct net_path *net, struct rail *rail) {
    char *buffers = mmap(NULL, net->buffer_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return "out of memory for a connection's buffers";
    rail->buffers = buffers;
    ncclResult_t result =
        tutti_plugin_register(net->plugin, rail->connection, buffers, net->buffer_bytes, &rail->buffers_mhandle);
    rail->buffers_registered = !result;
    return result ? tutti_network_take_complaint(result) : NULL;
}

struct tutti_path *tutti_net_path_open(struct tutti_registry *registry, struct tutti_rails *rails, bool sends,
                                       size_t bare_above, const struct tutti_secret *secret, const char **problem) {
    struct net_path *net = calloc(1, sizeof *net + (size_t)rails->count * sizeof *net->rails);
    *problem = net ? NULL : "out of memory for a connection";
    if (!net)
        return NULL;
    net->path = (struct tutti_path){.advance = sends ? advance_send : advance_receive, .close = close_path};
    net->plugin = registry->plugin;
    net->registry = registry;
    net->sends = sends;
    net->secret = *secret;
    net->bare = bare_above;
    net->eager_bytes = bare_above ? bare_above : EAGER_BYTES;
    net->buffer_bytes = bare_above ? sizeof(struct header) + bare_above : RAIL_BYTES;
    net->rail_count = (size_t)rails->count;
    rails->count = 0;
    for (size_t i = 0; i < net->rail_count; i++) {
        net->rails[i].connection = net->rails[i].pins.connection = rails->connections[i];
        if (!*problem)
            *problem = equip(net, &net->rails[i]);
    }
    if (!*problem)
        return &net->path;
    close_path(&net->path);
    return NULL;
}

const char *tutti_net_path_set_memory(struct tutti_path *path, const struct tutti_net_memory *memory) {
    struct net_path *net = (struct net_path *)path;
    struct rail *rail = net->rails;
    release_data(net);
    ncclResult_t result = tutti_plugin_register_memory(net->plugin, rail->connection, memory, &rail->data_mhandle);
    rail->owns_data_mhandle = !result;
    net->on_device = memory->on_device;
    return result ? tutti_network_take_complaint(result) : NULL;
}
