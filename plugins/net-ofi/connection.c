#include "plugins/net-ofi/connection.h"

#include "plugins/common/host.h"

#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#define PROTOCOL "TuttiO1"
enum kind { GREETING, DATA };
enum { SMALLEST_PIECE = 64 * 1024 }; /* of a large transfer, whose receives are not left idle */
enum { CLOSING_POLLS = 500, CLOSING_POLL_MICROSECONDS = 200 };

#define ID_MASK (((uint64_t)1 << 39) - 1) /* with the kind, a tag has the 40 bits that cxi has at least */

static void *descriptor_of(const struct ofi_region *region) {
    return region && region->mr ? fi_mr_desc(region->mr) : NULL;
}

static bool has_posted_transfer(const struct ofi_connection *connection) {
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++)
        if (connection->requests[i].state == OFI_POSTED)
            return true;
    return false;
}

/* All connections share the endpoint's receive queue, and an idle one never gives its entries back. One posted receive
 * keeps a connection moving, so further ones may take only a part of the queue. */
static bool must_leave_room(const struct ofi_connection *connection, size_t size) {
    const struct ofi_endpoint *endpoint = connection->endpoint;
    size_t entries = endpoint->device->info->rx_attr->size;
    return entries && endpoint->receives >= entries / 4 * (size < SMALLEST_PIECE ? 2 : 3) &&
           has_posted_transfer(connection);
}

/* Some providers take more receives than they say, so only a refusal shows that the queue is full. */
static ncclResult_t judge_refused_receive(const struct ofi_connection *connection) {
    const struct fi_info *info = connection->endpoint->device->info;
    if (!info->rx_attr->size || connection->endpoint->receives < info->rx_attr->size || has_posted_transfer(connection))
        return ncclSuccess;
    return TUTTI_PLUGIN_FAIL(
        ncclInvalidUsage, "%s on %s has too many connections for its receive queue of %zu entries. Raise %s",
        info->fabric_attr->prov_name, info->domain_attr->name, info->rx_attr->size, ofi_receive_queue_setting(info));
}

/* A message goes to the id of the end that receives it. */
static ncclResult_t post(struct ofi_connection *connection, struct ofi_request *request, bool sends, enum kind kind,
                         void *data, size_t size, struct ofi_region *region) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    void *descriptor = descriptor_of(region);
    uint64_t tag = (sends ? connection->peer.id : connection->own.id) << 1 | kind;
    *request = (struct ofi_request){
        .connection = connection, .state = OFI_POSTED, .is_receive = !sends, .size = size, .region = region};
    ssize_t error = !endpoint->ep ? -FI_ESHUTDOWN
                    : sends ? fi_tsend(endpoint->ep, data, size, descriptor, connection->peer_address, tag, request)
                            : fi_trecv(endpoint->ep, data, size, descriptor, FI_ADDR_UNSPEC, tag, 0, request);
    endpoint->receives += !error && !sends;
    if (!error)
        return ncclSuccess;
    request->state = OFI_FREE;
    if (error != -FI_EAGAIN)
        return ofi_fail(endpoint, ncclSystemError, sends ? "post a send" : "post a receive", error);
    ofi_endpoint_poll(endpoint);
    return sends ? ncclSuccess : judge_refused_receive(connection);
}

static bool is_flush(const struct ofi_request *request) {
    const struct ofi_request *requests = request->connection->requests;
    return request >= requests + NCCL_NET_MAX_REQUESTS && request < requests + OFI_REQUESTS;
}

static ncclResult_t judge(const struct ofi_request *request, bool sends) {
    const struct ofi_connection *connection = request->connection;
    int error = request->state == OFI_POSTED && !connection->endpoint->ep ? FI_ESHUTDOWN : request->error;
    if (!error)
        return ncclSuccess;
    if (is_flush(request))
        return ofi_fail(connection->endpoint, ncclSystemError, "flush GPU memory", error);
    char peer[128] = "its peer", action[256];
    if (connection->knows_peer)
        fi_av_straddr(connection->endpoint->addresses, connection->peer.name.bytes, peer, &(size_t){sizeof peer});
    if (error == FI_ETRUNC)
        snprintf(action, sizeof action, "fit a message from %s into its receive of %zu bytes", peer, request->size);
    else
        snprintf(action, sizeof action, "%s %s (provider's error %d)", sends ? "send to" : "receive from", peer,
                 request->provider_error);
    return ofi_fail(connection->endpoint, error == FI_ETRUNC ? ncclInvalidUsage : ncclRemoteError, action, error);
}

static ncclResult_t meet_peer(struct ofi_connection *connection, const struct ofi_greeting *peer) {
    connection->peer = *peer;
    ncclResult_t result = ofi_endpoint_resolve(connection->endpoint, &peer->name, &connection->peer_address);
    connection->knows_peer = !result;
    return result;
}

static ncclResult_t register_own(struct ofi_endpoint *endpoint, void *start, size_t size, uint64_t access,
                                 struct ofi_region **region) {
    return ofi_region_get(endpoint, (struct ofi_memory){.start = start, .size = size, .access = access}, region);
}

static ncclResult_t prepare(struct ofi_connection *connection, const struct ofi_greeting *handle) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    connection->own =
        (struct ofi_greeting){PROTOCOL, handle ? handle->ticket : 0, ++endpoint->last_id & ID_MASK, endpoint->name};
    if (handle && memcmp(handle->protocol, PROTOCOL, sizeof handle->protocol) != 0)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "the peer's handle is not from this version of this plugin");
    if (!handle && getentropy(&connection->own.ticket, sizeof connection->own.ticket) != 0)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot get random bytes");
    ncclResult_t result =
        register_own(endpoint, &connection->own, sizeof connection->own, FI_SEND, &connection->own_region);
    if (!result)
        result =
            register_own(endpoint, &connection->heard, sizeof connection->heard, FI_RECV, &connection->heard_region);
    return result || !handle ? result : meet_peer(connection, handle);
}

ncclResult_t ofi_connection_create(struct ofi_endpoint *endpoint, const struct ofi_greeting *handle,
                                   struct ofi_connection **created) {
    struct ofi_connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a connection");
    connection->endpoint = endpoint;
    connection->sends = handle != NULL;
    endpoint->references++;
    pthread_mutex_lock(&endpoint->lock);
    ncclResult_t result = prepare(connection, handle);
    pthread_mutex_unlock(&endpoint->lock);
    if (result)
        ofi_connection_close(connection);
    else
        *created = connection;
    return result;
}

static ncclResult_t greet(struct ofi_connection *connection) {
    struct ofi_request *hearing = &connection->hearing, *telling = &connection->telling;
    ncclResult_t result = ncclSuccess;
    ofi_endpoint_poll(connection->endpoint);
    /* A stranger is passed over. */
    if (hearing->state == OFI_ENDED &&
        (hearing->error == FI_ETRUNC || (!hearing->error && connection->heard.ticket != connection->own.ticket)))
        hearing->state = OFI_FREE;
    if (hearing->state == OFI_FREE)
        result = post(connection, hearing, false, GREETING, &connection->heard, sizeof connection->heard,
                      connection->heard_region);
    else if (!(result = judge(hearing, false)) && hearing->state == OFI_ENDED && !connection->knows_peer)
        result = meet_peer(connection, &connection->heard);
    if (result || !connection->knows_peer)
        return result;
    return telling->state == OFI_FREE ? post(connection, telling, true, GREETING, &connection->own,
                                             sizeof connection->own, connection->own_region)
                                      : judge(telling, true);
}

ncclResult_t ofi_connection_greet(struct ofi_connection *connection, bool *open) {
    pthread_mutex_lock(&connection->endpoint->lock);
    ncclResult_t result = greet(connection);
    *open = !result && connection->hearing.state == OFI_ENDED && connection->telling.state == OFI_ENDED;
    pthread_mutex_unlock(&connection->endpoint->lock);
    return result;
}

ncclResult_t ofi_register_dma_buf(void *comm, void *data, size_t size, int type, uint64_t offset, int fd,
                                  void **mhandle) {
    struct ofi_connection *connection = comm;
    struct ofi_region *region;
    bool on_gpu = type != NCCL_PTR_HOST, is_flushed = on_gpu && connection->endpoint->device->flushes;
    uint64_t access = connection->sends ? FI_SEND : FI_RECV | (is_flushed ? FI_REMOTE_READ : 0);
    pthread_mutex_lock(&connection->endpoint->lock);
    ncclResult_t result = ofi_region_get(connection->endpoint,
                                         (struct ofi_memory){data, size, access, on_gpu, fd >= 0, fd, offset}, &region);
    pthread_mutex_unlock(&connection->endpoint->lock);
    *mhandle = region;
    return result;
}

ncclResult_t ofi_register(void *comm, void *data, size_t size, int type, void **mhandle) {
    return ofi_register_dma_buf(comm, data, size, type, 0, -1, mhandle);
}

static bool is_in_use(const struct ofi_connection *connection, const struct ofi_region *region) {
    for (int i = 0; i < OFI_REQUESTS && connection->endpoint->ep; i++)
        if (connection->requests[i].state == OFI_POSTED && connection->requests[i].region == region)
            return true;
    return false;
}

ncclResult_t ofi_deregister(void *comm, void *mhandle) {
    struct ofi_connection *connection = comm;
    struct ofi_endpoint *endpoint = connection->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    if (mhandle && is_in_use(connection, mhandle) && connection->doomed_count < OFI_REQUESTS) {
        connection->doomed[connection->doomed_count++] = mhandle;
        ofi_region_hold(mhandle);
    }
    ncclResult_t result = ofi_region_put(endpoint, mhandle);
    pthread_mutex_unlock(&endpoint->lock);
    return result;
}

/* Null if that half is all taken. */
static struct ofi_request *find_request(struct ofi_request *half) {
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++)
        if (half[i].state == OFI_FREE)
            return &half[i];
    return NULL;
}

static ncclResult_t post_data(struct ofi_connection *connection, void *data, size_t size, void *mhandle,
                              void **handle) {
    pthread_mutex_lock(&connection->endpoint->lock);
    struct ofi_request *request =
        !connection->sends && must_leave_room(connection, size) ? NULL : find_request(connection->requests);
    ncclResult_t result =
        request ? post(connection, request, connection->sends, DATA, data, size, mhandle) : ncclSuccess;
    *handle = request && request->state != OFI_FREE ? request : NULL;
    pthread_mutex_unlock(&connection->endpoint->lock);
    return result;
}

ncclResult_t ofi_send(void *comm, void *data, size_t size, int tag, void *mhandle, void *profile, void **handle) {
    return post_data(comm, data, size, mhandle, handle);
}

ncclResult_t ofi_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **mhandles, void **profiles,
                         void **handle) {
    if (count != 1)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "a receive takes 1 buffer, not %d", count);
    return post_data(comm, *data, *sizes, *mhandles, handle);
}

/* The ABI has no "not yet" for a flush, so one that finds the provider busy stays deferred until a test. */
static ncclResult_t post_flush(struct ofi_request *request) {
    struct ofi_connection *connection = request->connection;
    struct ofi_endpoint *endpoint = connection->endpoint;
    ssize_t error = !endpoint->ep ? -FI_ESHUTDOWN
                                  : fi_read(endpoint->ep, &connection->flushed, sizeof connection->flushed,
                                            descriptor_of(connection->flushed_region), connection->own_address,
                                            request->address, request->key, request);
    if (!error)
        request->state = OFI_POSTED;
    return error && error != -FI_EAGAIN ? ofi_fail(endpoint, ncclSystemError, "post a flush", error) : ncclSuccess;
}

static ncclResult_t prepare_to_flush(struct ofi_connection *connection) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    ncclResult_t result = ofi_endpoint_resolve(endpoint, &endpoint->name, &connection->own_address);
    if (!result)
        result = register_own(endpoint, &connection->flushed, sizeof connection->flushed, FI_READ,
                              &connection->flushed_region);
    connection->can_flush = !result;
    return result;
}

static ncclResult_t begin_flush(struct ofi_connection *connection, const char *data, struct ofi_region *region,
                                void **handle) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    struct ofi_request *request = find_request(connection->requests + NCCL_NET_MAX_REQUESTS);
    if (!request)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "more than %d flushes are in flight", NCCL_NET_MAX_REQUESTS);
    ncclResult_t result = !endpoint->ep           ? ofi_fail(endpoint, ncclSystemError, "post a flush", FI_ESHUTDOWN)
                          : connection->can_flush ? ncclSuccess
                                                  : prepare_to_flush(connection);
    if (result)
        return result;
    bool by_address = endpoint->device->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    *request = (struct ofi_request){.connection = connection,
                                    .state = OFI_DEFERRED,
                                    .region = region,
                                    .address = by_address ? (uintptr_t)data : (uint64_t)(data - region->memory.start),
                                    .key = fi_mr_key(region->mr)};
    result = post_flush(request);
    if (result)
        request->state = OFI_FREE;
    else
        *handle = request;
    return result;
}

/* A completion reaches host memory by another way than data reaches a GPU. So the card reads that data back from its
 * own endpoint, which pushes its writes ahead. */
ncclResult_t ofi_flush(void *comm, int count, void **data, int *sizes, void **mhandles, void **handle) {
    struct ofi_connection *connection = comm;
    struct ofi_region *region = count > 0 && *sizes > 0 ? *mhandles : NULL;
    *handle = NULL;
    if (!region || !region->memory.on_gpu || !connection->endpoint->device->flushes)
        return ncclSuccess;
    pthread_mutex_lock(&connection->endpoint->lock);
    ncclResult_t result = begin_flush(connection, *data, region, handle);
    pthread_mutex_unlock(&connection->endpoint->lock);
    return result;
}

ncclResult_t ofi_test(void *handle, int *done, int *size) {
    struct ofi_request *request = handle;
    struct ofi_endpoint *endpoint = request->connection->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    ncclResult_t result = request->state == OFI_DEFERRED ? post_flush(request) : ncclSuccess;
    if (request->state != OFI_ENDED)
        ofi_endpoint_poll(endpoint);
    if (!result)
        result = judge(request, request->connection->sends);
    *done = !result && request->state == OFI_ENDED;
    if (*done && size)
        *size = (int)request->size;
    if (*done)
        request->state = OFI_FREE;
    pthread_mutex_unlock(&endpoint->lock);
    return result;
}

static bool has_posted(const struct ofi_connection *connection) {
    bool posted = connection->telling.state == OFI_POSTED || connection->hearing.state == OFI_POSTED;
    for (int i = 0; i < OFI_REQUESTS; i++)
        posted |= connection->requests[i].state == OFI_POSTED;
    return posted && connection->endpoint->ep;
}

static void cancel(const struct ofi_endpoint *endpoint, struct ofi_request *request) {
    if (request->state == OFI_POSTED && endpoint->ep)
        fi_cancel(&endpoint->ep->fid, request);
}

/* The provider must be done with the caller's buffers, and with the requests, before this returns. */
ncclResult_t ofi_connection_close(void *comm) {
    struct ofi_connection *connection = comm;
    if (!connection)
        return ncclSuccess;
    struct ofi_endpoint *endpoint = connection->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    cancel(endpoint, &connection->hearing);
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS && !connection->sends; i++)
        cancel(endpoint, &connection->requests[i]);
    for (int polls = 0; has_posted(connection); polls++) {
        if (polls)
            usleep(CLOSING_POLL_MICROSECONDS);
        if (polls == CLOSING_POLLS)
            ofi_endpoint_break_off(endpoint);
        ofi_endpoint_poll(endpoint);
    }
    bool stuck = endpoint->stuck;
    while (connection->doomed_count)
        ofi_region_drop_hold(endpoint, connection->doomed[--connection->doomed_count]);
    pthread_mutex_unlock(&endpoint->lock);
    ofi_deregister(connection, connection->own_region);
    ofi_deregister(connection, connection->heard_region);
    ofi_deregister(connection, connection->flushed_region);
    ofi_endpoint_release(endpoint);
    if (stuck)
        return ncclSystemError;
    free(connection);
    return ncclSuccess;
}
