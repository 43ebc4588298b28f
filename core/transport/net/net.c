#include "core/transport/net/net.h"

#include "core/transport/plugin/network.h"

#include <sys/mman.h>

enum {
    MAX_IN_FLIGHT = 4, /* messages in flight on a NIC */
    EAGER_BYTES = 96 * 1024,
    SMALLEST_PIECE = 32 * 1024,
    USUAL_PIECE = TUTTI_NET_PIECE_BYTES,
    NIC_BUFFER_BYTES = MAX_IN_FLIGHT * USUAL_PIECE,
    SIZE_UNKNOWN = -1, /* some plugins never say */
};

_Static_assert((int)NIC_BUFFER_BYTES == (int)TUTTI_NET_LONG_PIECE_BYTES, "a long piece fills a NIC's buffers");

struct header {
    struct tutti_envelope envelope;
    uint64_t size;
    uint32_t coalesced_end; /* in the message; 0 if it carries no later transfers */
    uint32_t has_long_pieces;
    struct tutti_secret secret;
};

/* This precedes the data of each coalesced transfer, and starts on a multiple of 8 bytes. */
struct coalesced {
    struct tutti_envelope envelope;
    uint64_t size;
};

/* A NIC's handle for a buffer that the program has registered. */
struct registration {
    struct tutti_handle handle;
    void *mhandle;
    bool is_refused;
};

/* A transfer's messages are numbered from its header, and message n is number n / nic_count on NIC n % nic_count. */
struct nic {
    struct tutti_handle_cache registrations; /* first, so that a handle leads to its NIC */
    const struct tutti_plugin *plugin;
    void *comm;
    char *buffers;
    void *buffers_mhandle, *data_mhandle;
    struct registration *registration; /* the one in use */
    bool buffers_registered, owns_data_mhandle;
    size_t posted, completed; /* of this transfer */
    void *requests[MAX_IN_FLIGHT];
    int sizes[MAX_IN_FLIGHT];
};

struct net_transport {
    struct tutti_transport transport;
    const struct tutti_plugin *plugin;
    struct tutti_registry *registry;
    bool sends;
    struct tutti_secret secret;
    size_t eager_bytes, buffer_bytes;
    bool unbuffered, on_device;
    enum { UNFLUSHED, FLUSHING, FLUSHED } flush; /* of a piece that has arrived in GPU memory */
    void *flush_request;

    size_t piece, message_count;
    size_t filled;                        /* messages that a sender has made ready */
    size_t retired;                       /* messages whose memory is free again */
    bool shown;                           /* the receive is viewing the next of those */
    bool direct;                          /* pieces use the transfer's own memory */
    size_t next_coalesced, coalesced_end; /* in the first message, which stays until they have all been taken */
    size_t nic_count;
    struct nic nics[];
};

static bool is_eager(const struct net_transport *net, const struct tutti_transfer *transfer) {
    return transfer->size <= net->eager_bytes;
}

static size_t padded(size_t size) {
    return (size + 7) / 8 * 8;
}

static size_t message_size(const struct net_transport *net, const struct tutti_transfer *transfer, size_t number) {
    if (number)
        return tutti_min(net->piece, transfer->size - (number - 1) * net->piece);
    return sizeof(struct header) + (is_eager(net, transfer) ? transfer->size : 0);
}

static bool is_direct(const struct net_transport *net, size_t number) {
    return number && net->direct;
}

static char *message_memory(const struct net_transport *net, const struct tutti_transfer *transfer, size_t number) {
    if (is_direct(net, number))
        return transfer->data + (number - 1) * net->piece;
    size_t slot = net->piece > USUAL_PIECE ? 0 : number / net->nic_count % MAX_IN_FLIGHT;
    return net->nics[number % net->nic_count].buffers + slot * USUAL_PIECE;
}

static size_t in_flight_end(const struct net_transport *net) {
    size_t depth = net->piece > USUAL_PIECE && !net->direct ? 1 : MAX_IN_FLIGHT;
    return tutti_min(net->message_count, net->retired + depth * net->nic_count);
}

static void release_data(struct net_transport *net) {
    for (struct nic *nic = net->nics; nic < net->nics + net->nic_count; nic++) {
        if (nic->owns_data_mhandle)
            net->plugin->deregMr(nic->comm, nic->data_mhandle);
        if (nic->registration) {
            pthread_mutex_lock(&net->registry->lock);
            tutti_handle_end_use(&nic->registration->handle);
            pthread_mutex_unlock(&net->registry->lock);
        }
        nic->owns_data_mhandle = false;
        nic->registration = NULL;
    }
}

static void deregister(struct tutti_handle *handle) {
    const struct nic *nic = (const struct nic *)handle->cache;
    const struct registration *registration = (const struct registration *)handle;
    if (!registration->is_refused)
        nic->plugin->deregMr(nic->comm, registration->mhandle);
}

/* A region is registered with a NIC when that NIC first carries it. */
static void use_region(struct tutti_registry *registry, struct nic *nic, struct tutti_region *region) {
    struct registration *registration = tutti_handle_find(&nic->registrations, region);
    const struct tutti_region range = *region;
    bool is_new = !registration;
    if (is_new && !(registration = tutti_handle_add(&nic->registrations, region)))
        return;
    registration->handle.in_use = true;
    if (is_new) {
        pthread_mutex_unlock(&registry->lock); /* pinning takes long, and the control thread needs the lock */
        ncclResult_t result =
            nic->plugin->regMr(nic->plugin, nic->comm, range.start, range.size, NCCL_PTR_HOST, &registration->mhandle);
        if ((registration->is_refused = result != ncclSuccess))
            tutti_warn_once("a registered buffer of %zu bytes is copied after all: %s", range.size,
                            tutti_network_take_warning(result));
        pthread_mutex_lock(&registry->lock);
    }
    if (registration->is_refused) {
        tutti_handle_end_use(&registration->handle);
        return;
    }
    nic->registration = registration;
    nic->data_mhandle = registration->mhandle;
}

/* Returns whether the NIC can use the transfer's own memory. If the plugin needed no handle for the transport's
 * buffers, registering costs nothing. Otherwise only memory from ncclCommRegister is used, since the program might free
 * any other and get different pages at the same address. */
static bool cover_data(const struct net_transport *net, struct nic *nic, const struct tutti_transfer *transfer) {
    const struct tutti_plugin *plugin = net->plugin;
    if (plugin->close_ends_requests && !nic->buffers_mhandle)
        return nic->owns_data_mhandle =
                   !plugin->regMr(plugin, nic->comm, transfer->data, transfer->size, NCCL_PTR_HOST, &nic->data_mhandle);
    pthread_mutex_lock(&net->registry->lock);
    struct tutti_region *region = tutti_registry_find(net->registry, transfer->data, transfer->size);
    if (region && plugin->close_ends_requests)
        use_region(net->registry, nic, region);
    else if (region)
        tutti_warn_once("registered host buffers are copied, since the network %s does not promise to leave them "
                        "alone after a call has failed",
                        plugin->name);
    pthread_mutex_unlock(&net->registry->lock);
    return nic->registration;
}

static void cut_up(struct net_transport *net, const struct tutti_transfer *transfer, size_t largest) {
    size_t share = transfer->size / tutti_max(net->nic_count, 1);
    net->piece = tutti_min(largest, (share / SMALLEST_PIECE + (share % SMALLEST_PIECE || !share)) * SMALLEST_PIECE);
    net->message_count = is_eager(net, transfer) ? 1 : 2 + (transfer->size - 1) / net->piece;
}

static void begin(struct net_transport *net, struct tutti_transfer *transfer) {
    transfer->started = true;
    net->filled = net->retired = 0;
    net->flush = UNFLUSHED;
    net->direct = !is_eager(net, transfer) && transfer->data && !transfer->must_copy;
    for (struct nic *nic = net->nics; nic < net->nics + net->nic_count; nic++) {
        nic->posted = nic->completed = 0;
        net->direct = net->direct && (net->unbuffered || cover_data(net, nic, transfer));
    }
    /* Fewer messages cost less, where the data is likely to land in place and so need not stay in the cache. */
    bool is_plain = net->sends && net->direct && !net->unbuffered && !transfer->reduced && !net->nics->buffers_mhandle;
    cut_up(net, transfer, is_plain ? NIC_BUFFER_BYTES : USUAL_PIECE);
}

static ncclResult_t post(const struct net_transport *net, const struct nic *nic, const struct tutti_transfer *transfer,
                         size_t number, void **request) {
    void *memory = message_memory(net, transfer, number);
    void *mhandle = is_direct(net, number) ? nic->data_mhandle : nic->buffers_mhandle;
    size_t size = number       ? message_size(net, transfer, number)
                  : net->sends ? tutti_max(message_size(net, transfer, 0), net->coalesced_end)
                               : sizeof(struct header) + net->eager_bytes;
    return net->sends ? net->plugin->isend(net->plugin, nic->comm, memory, size, 0, mhandle, request)
                      : net->plugin->irecv(net->plugin, nic->comm, 1, &memory, &size, &(int){0}, &mhandle, request);
}

/* Posts the messages before `end`, and tests the oldest request: some plugins allow no other order. */
static ncclResult_t drive_nic(struct net_transport *net, size_t index, const struct tutti_transfer *transfer,
                              size_t end) {
    struct nic *nic = &net->nics[index];
    for (size_t number; (number = nic->posted * net->nic_count + index) < end; nic->posted++) {
        void **request = &nic->requests[nic->posted % MAX_IN_FLIGHT];
        ncclResult_t result = post(net, nic, transfer, number, request);
        if (result)
            return result;
        if (!*request)
            break;
    }
    if (nic->completed == nic->posted)
        return ncclSuccess;
    int done = 0, size = SIZE_UNKNOWN;
    ncclResult_t result = net->plugin->test(nic->requests[nic->completed % MAX_IN_FLIGHT], &done, &size);
    if (!result && done)
        nic->sizes[nic->completed++ % MAX_IN_FLIGHT] = size;
    return result;
}

static bool next_is_complete(const struct net_transport *net) {
    return net->nics[net->retired % net->nic_count].completed > net->retired / net->nic_count;
}

static enum tutti_progress drive(struct net_transport *net, const struct tutti_transfer *transfer, size_t end) {
    size_t index = 0;
    do {
        ncclResult_t result = drive_nic(net, index, transfer, end);
        net->transport.is_remote_error = result == ncclRemoteError;
        if (result)
            return tutti_transport_fail(&net->transport, tutti_network_take_warning(result));
    } while (++index < tutti_min(net->nic_count, end));
    return next_is_complete(net) ? TUTTI_MOVED : TUTTI_IDLE;
}

static enum tutti_progress retire(struct net_transport *net, struct tutti_transfer *transfer) {
    if (++net->retired == net->message_count) {
        if (net->sends)
            net->coalesced_end = 0;
        if (!net->unbuffered)
            release_data(net);
        transfer->done = transfer->size;
        transfer->finished = true;
    }
    return TUTTI_MOVED;
}

static void fill_message(struct net_transport *net, struct tutti_transfer *transfer) {
    size_t number = net->filled++, size = message_size(net, transfer, number);
    char *memory = message_memory(net, transfer, number);
    if (is_direct(net, number))
        return;
    if (!number) {
        *(struct header *)memory = (struct header){transfer->envelope, transfer->size, (uint32_t)net->coalesced_end,
                                                   net->piece > USUAL_PIECE, net->secret};
        memory += sizeof(struct header);
        size -= sizeof(struct header);
    }
    if (size)
        memcpy(memory, transfer->data + transfer->done, size);
    transfer->done += size;
}

bool tutti_net_transport_add_coalesced(struct tutti_transport *transport, const struct tutti_transfer *carrier,
                                       const struct tutti_envelope *envelope, const void *data, size_t size) {
    struct net_transport *net = (struct net_transport *)transport;
    size_t start = net->coalesced_end ? net->coalesced_end : sizeof(struct header) + padded(carrier->size);
    size_t end = start + sizeof(struct coalesced) + padded(size);
    if (end > sizeof(struct header) + net->eager_bytes)
        return false;
    struct coalesced *coalesced = (struct coalesced *)(net->nics->buffers + start);
    *coalesced = (struct coalesced){*envelope, size};
    if (size)
        memcpy(coalesced + 1, data, size);
    net->coalesced_end = end;
    return true;
}

static enum tutti_progress advance_send(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct net_transport *net = (struct net_transport *)transport;
    if (!transfer->started)
        begin(net, transfer);
    bool fills = net->filled < in_flight_end(net);
    if (fills)
        fill_message(net, transfer);
    enum tutti_progress progress = drive(net, transfer, net->filled);
    if (progress == TUTTI_MOVED)
        return retire(net, transfer);
    return progress == TUTTI_IDLE && fills ? TUTTI_MOVED : progress;
}

/* What a network device has written to a GPU may not be there yet when the receive completes. */
static enum tutti_progress flush(struct net_transport *net, struct tutti_transfer *transfer) {
    __auto_type start = net->plugin->iflush;
    ncclResult_t result = ncclSuccess;
    int done = 0;
    if (net->flush == UNFLUSHED) {
        net->flush_request = NULL;
        if (start)
            result = start(net->nics->comm, 1, &(void *){transfer->data}, &(int){(int)transfer->size},
                           &net->nics->data_mhandle, &net->flush_request);
    } else {
        result = net->plugin->test(net->flush_request, &done, &(int){0});
    }
    net->flush = done || !net->flush_request ? FLUSHED : FLUSHING;
    return result ? tutti_transport_fail(&net->transport, tutti_network_take_warning(result)) : TUTTI_IDLE;
}

static const char damaged_header[] = "the plugin delivered a damaged header";

static enum tutti_progress take_message(struct net_transport *net, struct tutti_transfer *transfer) {
    size_t number = net->retired, skipped = number ? 0 : sizeof(struct header),
           size = message_size(net, transfer, number);
    int reported = net->nics[number % net->nic_count].sizes[number / net->nic_count % MAX_IN_FLIGHT];
    char *memory = message_memory(net, transfer, number);
    if (!number) {
        struct header *header = (struct header *)memory;
        if (!tutti_secrets_match(&header->secret, &net->secret))
            return tutti_transport_fail(&net->transport, "the plugin delivered a message that is not from this job");
        header->secret = (struct tutti_secret){0}; /* so that this header cannot pass for the next */
        if (!tutti_transport_accept_envelope(&net->transport, transfer, &header->envelope))
            return TUTTI_FAILED;
        if (header->size != transfer->size || (header->has_long_pieces && net->unbuffered) ||
            (header->coalesced_end &&
             (!is_eager(net, transfer) || header->coalesced_end > sizeof *header + net->eager_bytes)))
            return tutti_transport_fail(&net->transport, damaged_header);
        if (header->has_long_pieces)
            cut_up(net, transfer, NIC_BUFFER_BYTES);
        net->next_coalesced = padded(size);
        net->coalesced_end = header->coalesced_end;
    }
    if (reported != SIZE_UNKNOWN && (size_t)reported != tutti_max(size, net->coalesced_end))
        return tutti_transport_fail(&net->transport, "the plugin delivered a message of another size than was sent");
    if (is_direct(net, number))
        transfer->done += size;
    else
        tutti_transfer_deliver(transfer, memory + skipped, size - skipped);
    net->shown = transfer->viewed != 0;
    return net->shown ? TUTTI_MOVED : retire(net, transfer);
}

static enum tutti_progress take_coalesced(struct net_transport *net, struct tutti_transfer *transfer) {
    const struct coalesced *coalesced = (const struct coalesced *)(net->nics->buffers + net->next_coalesced);
    net->next_coalesced += sizeof *coalesced + padded(transfer->size);
    if (!tutti_transport_accept_envelope(&net->transport, transfer, &coalesced->envelope))
        return TUTTI_FAILED;
    if (coalesced->size != transfer->size || net->next_coalesced > net->coalesced_end || !is_eager(net, transfer))
        return tutti_transport_fail(&net->transport, damaged_header);
    tutti_transfer_deliver(transfer, (const char *)(coalesced + 1), transfer->size);
    net->shown = transfer->viewed != 0;
    return net->shown ? TUTTI_MOVED : retire(net, transfer);
}

static enum tutti_progress advance_receive(struct tutti_transport *transport, struct tutti_transfer *transfer) {
    struct net_transport *net = (struct net_transport *)transport;
    if (!transfer->started)
        begin(net, transfer);
    if (net->shown) {
        net->shown = false;
        return retire(net, transfer);
    }
    if (net->next_coalesced < net->coalesced_end)
        return take_coalesced(net, transfer);
    /* Until the header has been checked, the pieces may be of another size, which some networks do not survive. */
    enum tutti_progress progress = drive(net, transfer, net->retired ? in_flight_end(net) : 1);
    if (progress == TUTTI_MOVED && net->on_device && net->retired && net->flush != FLUSHED)
        return flush(net, transfer);
    return progress == TUTTI_MOVED ? take_message(net, transfer) : progress;
}

void tutti_net_comms_close(struct tutti_net_comms *net_comms, const struct tutti_plugin *plugin, bool sends) {
    for (; net_comms->count; net_comms->count--)
        if (net_comms->comms[net_comms->count - 1])
            tutti_plugin_close(plugin, net_comms->comms[net_comms->count - 1], sends);
}

/* A plugin that goes on with a request must not touch what the program maps there next. So the pages are freed, but the
 * addresses stay reserved. A late send finds nothing to read, rather than zeros that it could deliver. */
static void release_buffers(const struct net_transport *net, const struct nic *nic) {
    if (nic->posted == nic->completed || net->plugin->close_ends_requests) {
        munmap(nic->buffers, net->buffer_bytes);
        return;
    }
    if (net->sends)
        mprotect(nic->buffers, net->buffer_bytes, PROT_NONE);
    madvise(nic->buffers, net->buffer_bytes, MADV_DONTNEED);
}

static void close_transport(struct tutti_transport *transport) {
    struct net_transport *net = (struct net_transport *)transport;
    release_data(net);
    for (struct nic *nic = net->nics; nic < net->nics + net->nic_count; nic++) {
        pthread_mutex_lock(&net->registry->lock);
        tutti_handle_cache_clear(&nic->registrations);
        pthread_mutex_unlock(&net->registry->lock);
        if (nic->buffers_registered)
            net->plugin->deregMr(nic->comm, nic->buffers_mhandle);
        tutti_plugin_close(net->plugin, nic->comm, net->sends);
        if (nic->buffers)
            release_buffers(net, nic);
    }
    free(net);
}

static const char *equip(const struct net_transport *net, struct nic *nic) {
    char *buffers = mmap(NULL, net->buffer_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffers == MAP_FAILED)
        return "out of memory for a connection's buffers";
    nic->buffers = buffers;
    ncclResult_t result =
        net->plugin->regMr(net->plugin, nic->comm, buffers, net->buffer_bytes, NCCL_PTR_HOST, &nic->buffers_mhandle);
    nic->buffers_registered = !result;
    return result ? tutti_network_take_warning(result) : NULL;
}

struct tutti_transport *tutti_net_transport_open(const struct tutti_plugin *plugin, struct tutti_registry *registry,
                                                 struct tutti_net_comms *net_comms, bool sends, size_t unbuffered_above,
                                                 const struct tutti_secret *secret, const char **problem) {
    struct net_transport *net = calloc(1, sizeof *net + (size_t)net_comms->count * sizeof *net->nics);
    *problem = net ? NULL : "out of memory for a connection";
    if (!net)
        return NULL;
    net->transport =
        (struct tutti_transport){.advance = sends ? advance_send : advance_receive, .close = close_transport};
    net->plugin = plugin;
    net->registry = registry;
    net->sends = sends;
    net->secret = *secret;
    net->unbuffered = unbuffered_above;
    net->eager_bytes = unbuffered_above ? unbuffered_above : EAGER_BYTES;
    net->buffer_bytes = unbuffered_above ? sizeof(struct header) + unbuffered_above : NIC_BUFFER_BYTES;
    net->nic_count = (size_t)net_comms->count;
    net_comms->count = 0;
    for (size_t i = 0; i < net->nic_count; i++) {
        net->nics[i] = (struct nic){
            {sizeof(struct registration), deregister, NULL}, .plugin = plugin, .comm = net_comms->comms[i]};
        if (!*problem)
            *problem = equip(net, &net->nics[i]);
    }
    if (!*problem)
        return &net->transport;
    close_transport(&net->transport);
    return NULL;
}

const char *tutti_net_transport_set_memory(struct tutti_transport *transport, const struct tutti_net_memory *memory) {
    struct net_transport *net = (struct net_transport *)transport;
    struct nic *nic = net->nics;
    release_data(net);
    const struct tutti_plugin *plugin = net->plugin;
    ncclResult_t result = ncclSuccess;
    nic->data_mhandle = NULL;
    if (memory->dma_buf < 0 || !plugin->regMrDmaBuf ||
        plugin->regMrDmaBuf(nic->comm, memory->start, memory->size, NCCL_PTR_CUDA, memory->offset, memory->dma_buf,
                            &nic->data_mhandle))
        result = plugin->regMr(plugin, nic->comm, memory->start, memory->size,
                               memory->on_device ? NCCL_PTR_CUDA : NCCL_PTR_HOST, &nic->data_mhandle);
    nic->owns_data_mhandle = !result;
    net->on_device = memory->on_device;
    return result ? tutti_network_take_warning(result) : NULL;
}
