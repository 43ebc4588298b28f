#include "core/link/net_path.h"

#include "core/link/network.h"

#include <stdlib.h>
#include <sys/mman.h>

enum { WINDOW = 4, EAGER_BYTES = 96 * 1024, PIECE = TUTTI_NET_PIECE_BYTES, BUFFER_BYTES = WINDOW * PIECE };

struct header {
    struct tutti_label label;
    uint64_t size;
    struct tutti_secret secret;
};

/* Messages are numbered within their transfer, and the header is number 0. */
struct net_path {
    struct tutti_path path;
    const ncclNet_v12_t *plugin;
    struct tutti_registry *registry;
    void *connection;
    bool sends;
    struct tutti_secret secret;
    char *buffers;
    void *buffers_mhandle;
    bool buffers_registered;

    size_t message_count, posted, completed;
    size_t filled; /* messages that a sender has made ready */
    bool shown;    /* the receive is viewing the oldest message */
    void *requests[WINDOW];
    bool direct, owns_mhandle; /* pieces use the transfer's own memory */
    void *data_mhandle;
};

static bool is_eager(const struct tutti_transfer *transfer) {
    return transfer->size <= EAGER_BYTES;
}

static size_t message_size(const struct tutti_transfer *transfer, size_t number) {
    if (number)
        return tutti_min(PIECE, transfer->size - (number - 1) * PIECE);
    return sizeof(struct header) + (is_eager(transfer) ? transfer->size : 0);
}

static bool is_direct(const struct net_path *net, size_t number) {
    return number && net->direct;
}

static char *message_memory(const struct net_path *net, const struct tutti_transfer *transfer, size_t number) {
    return is_direct(net, number) ? transfer->data + (number - 1) * PIECE : net->buffers + number % WINDOW * PIECE;
}

static void *message_mhandle(const struct net_path *net, size_t number) {
    return is_direct(net, number) ? net->data_mhandle : net->buffers_mhandle;
}

/* A plugin that needed no handle for the path's buffers does no work to register memory. */
static void begin(struct net_path *net, struct tutti_transfer *transfer) {
    transfer->started = true;
    net->message_count = is_eager(transfer) ? 1 : 2 + (transfer->size - 1) / PIECE;
    net->posted = net->completed = net->filled = 0;
    net->direct = false;
    if (is_eager(transfer) || !transfer->data || transfer->must_copy)
        return;
    if (net->buffers_mhandle)
        net->direct =
            tutti_registry_pin(net->registry, net->connection, transfer->data, transfer->size, &net->data_mhandle);
    else
        net->direct = net->owns_mhandle = net->plugin->regMr(net->connection, transfer->data, transfer->size,
                                                             NCCL_PTR_HOST, &net->data_mhandle) == ncclSuccess;
}

static void release_data(struct net_path *net) {
    if (net->owns_mhandle)
        net->plugin->deregMr(net->connection, net->data_mhandle);
    net->owns_mhandle = false;
}

static enum tutti_progress complete_message(struct net_path *net, struct tutti_transfer *transfer) {
    if (++net->completed == net->message_count) {
        release_data(net);
        transfer->done = transfer->size;
        transfer->finished = true;
    }
    return TUTTI_MOVED;
}

static enum tutti_progress fail(struct net_path *net, ncclResult_t result) {
    return tutti_path_fail(&net->path, tutti_network_take_complaint(result));
}

static void fill_message(struct net_path *net, struct tutti_transfer *transfer) {
    size_t number = net->filled++, size = message_size(transfer, number);
    char *memory = message_memory(net, transfer, number);
    if (is_direct(net, number))
        return;
    if (!number) {
        *(struct header *)memory = (struct header){transfer->label, transfer->size, net->secret};
        memory += sizeof(struct header);
        size -= sizeof(struct header);
    }
    if (size)
        memcpy(memory, transfer->data + transfer->done, size);
    transfer->done += size;
}

static enum tutti_progress advance_send(struct tutti_path *path, struct tutti_transfer *transfer) {
    struct net_path *net = (struct net_path *)path;
    enum tutti_progress progress = TUTTI_IDLE;
    ncclResult_t result = ncclSuccess;
    if (!transfer->started)
        begin(net, transfer);
    if (net->filled < tutti_min(net->message_count, net->completed + WINDOW)) {
        fill_message(net, transfer);
        progress = TUTTI_MOVED;
    }
    if (net->posted < net->filled) {
        size_t number = net->posted;
        void *request = NULL;
        result = net->plugin->isend(net->connection, message_memory(net, transfer, number),
                                    message_size(transfer, number), 0, message_mhandle(net, number), NULL, &request);
        if (request)
            net->requests[net->posted++ % WINDOW] = request;
    }
    int done = 0, size = 0;
    if (!result && net->completed < net->posted)
        result = net->plugin->test(net->requests[net->completed % WINDOW], &done, &size);
    return result ? fail(net, result) : done ? complete_message(net, transfer) : progress;
}

/* Until the header has been checked, nothing is known of what follows it. */
static ncclResult_t post_receives(struct net_path *net, const struct tutti_transfer *transfer) {
    size_t end = net->completed ? tutti_min(net->message_count, net->completed + WINDOW) : 1;
    while (net->posted < end) {
        size_t number = net->posted;
        size_t size = number ? message_size(transfer, number) : sizeof(struct header) + EAGER_BYTES;
        void *memory = message_memory(net, transfer, number), *mhandle = message_mhandle(net, number);
        void *request = NULL, *profiler_handle = NULL;
        int tag = 0;
        ncclResult_t result =
            net->plugin->irecv(net->connection, 1, &memory, &size, &tag, &mhandle, &profiler_handle, &request);
        if (result || !request)
            return result;
        net->requests[net->posted++ % WINDOW] = request;
    }
    return ncclSuccess;
}

static enum tutti_progress take_message(struct net_path *net, struct tutti_transfer *transfer, size_t size) {
    size_t number = net->completed, skipped = number ? 0 : sizeof(struct header);
    const char *memory = message_memory(net, transfer, number);
    if (!number) {
        const struct header *header = (const struct header *)memory;
        if (size < sizeof *header || !tutti_secrets_match(&header->secret, &net->secret))
            return tutti_path_fail(&net->path, "the plugin delivered a message that is not from this job");
        if (!tutti_path_accept_label(&net->path, transfer, &header->label))
            return TUTTI_FAILED;
        if (header->size != transfer->size)
            return tutti_path_fail(&net->path, "the plugin delivered a damaged header");
    }
    if (size != message_size(transfer, number))
        return tutti_path_fail(&net->path, "the plugin delivered a message of another size than was sent");
    if (is_direct(net, number))
        transfer->done += size;
    else
        tutti_transfer_deliver(transfer, memory + skipped, size - skipped);
    net->shown = transfer->viewed != 0;
    return net->shown ? TUTTI_MOVED : complete_message(net, transfer);
}

static enum tutti_progress advance_receive(struct tutti_path *path, struct tutti_transfer *transfer) {
    struct net_path *net = (struct net_path *)path;
    if (!transfer->started)
        begin(net, transfer);
    if (net->shown) {
        net->shown = false;
        return complete_message(net, transfer);
    }
    int done = 0, size = 0;
    ncclResult_t result = post_receives(net, transfer);
    if (!result && net->completed < net->posted)
        result = net->plugin->test(net->requests[net->completed % WINDOW], &done, &size);
    return result ? fail(net, result) : done ? take_message(net, transfer, (size_t)size) : TUTTI_IDLE;
}

static void close_connection(const ncclNet_v12_t *plugin, void *connection, bool sends) {
    (sends ? plugin->closeSend : plugin->closeRecv)(connection);
}

static void close_path(struct tutti_path *path) {
    struct net_path *net = (struct net_path *)path;
    release_data(net);
    tutti_registry_unpin_all(net->registry, net->connection);
    if (net->buffers_registered)
        net->plugin->deregMr(net->connection, net->buffers_mhandle);
    close_connection(net->plugin, net->connection, net->sends);
    munmap(net->buffers, BUFFER_BYTES);
    free(net);
}

struct tutti_path *tutti_net_path_open(struct tutti_registry *registry, void *connection, bool sends,
                                       const struct tutti_secret *secret, const char **problem) {
    struct net_path *net = malloc(sizeof *net);
    char *buffers = net ? mmap(NULL, BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : NULL;
    if (!net || buffers == MAP_FAILED) {
        free(net);
        close_connection(registry->plugin, connection, sends);
        *problem = "out of memory for a connection's buffers";
        return NULL;
    }
    *net = (struct net_path){
        .path = {.advance = sends ? advance_send : advance_receive, .close = close_path},
        .plugin = registry->plugin,
        .registry = registry,
        .connection = connection,
        .sends = sends,
        .secret = *secret,
        .buffers = buffers,
    };
    ncclResult_t result = net->plugin->regMr(connection, buffers, BUFFER_BYTES, NCCL_PTR_HOST, &net->buffers_mhandle);
    net->buffers_registered = !result;
    if (!result)
        return &net->path;
    *problem = tutti_network_take_complaint(result);
    close_path(&net->path);
    return NULL;
}
