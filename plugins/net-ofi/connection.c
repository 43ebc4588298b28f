#include "plugins/net-ofi/connection.h"

#include "plugins/common/clock.h"
#include "plugins/common/host.h"
#include "plugins/net-ofi/closing.h"
#include "plugins/net-ofi/receipts.h"

#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#define PROTOCOL "TuttiO2"
enum { SMALLEST_PIECE = 64 * 1024 }; /* of a large transfer, whose receives are not left idle */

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

/* The request has its size and region. It stays free if the provider is busy. */
static ncclResult_t post(struct ofi_connection *connection, struct ofi_request *request, bool sends, enum ofi_kind kind,
                         void *data) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    request->connection = connection;
    ssize_t error =
        sends ? ofi_endpoint_send(endpoint, request, data, connection->peer_address, ofi_tag(connection->peer.id, kind))
              : ofi_endpoint_receive(endpoint, request, data, ofi_tag(connection->own.id, kind), 0);
    if (!error && sends && request->size > connection->farewell.largest)
        connection->farewell.largest = request->size;
    if (!error)
        return ncclSuccess;
    if (error != -FI_EAGAIN)
        return ofi_fail(endpoint, ncclSystemError, sends ? "post a send" : "post a receive", error);
    ofi_endpoint_poll(endpoint);
    return sends ? ncclSuccess : judge_refused_receive(connection);
}

static ncclResult_t post_greeting(struct ofi_connection *connection, bool tells) {
    struct ofi_request *request = tells ? &connection->telling : &connection->hearing;
    *request = (struct ofi_request){.size = sizeof(struct ofi_greeting),
                                    .region = tells ? connection->own_region : connection->heard_region};
    return post(connection, request, tells, tells == connection->sends ? OFI_HELLO : OFI_WELCOME,
                tells ? &connection->own : &connection->heard);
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
    /* A sender's id follows from the handle, so that the welcome for a withdrawn connection reaches its successor. */
    uint64_t id = (handle ? handle->ticket : ++endpoint->last_id) & OFI_ID_MASK;
    connection->own = (struct ofi_greeting){PROTOCOL, handle ? handle->ticket : 0, id, endpoint->name,
                                            endpoint->device->receipts_from};
    if (handle && memcmp(handle->protocol, PROTOCOL, sizeof handle->protocol) != 0)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "the peer's handle is not from this version of this plugin");
    if (!handle && getentropy(&connection->own.ticket, sizeof connection->own.ticket) != 0)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot get random bytes");
    ncclResult_t result = register_own(endpoint, &connection->own, sizeof connection->own + sizeof connection->farewell,
                                       FI_SEND, &connection->own_region);
    if (!result)
        result =
            register_own(endpoint, &connection->heard, sizeof connection->heard, FI_RECV, &connection->heard_region);
    return result ? result : handle ? meet_peer(connection, handle) : ofi_closing_prepare(endpoint);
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
    if (!connection->sends)
        LIST_INSERT_HEAD(&endpoint->receivers, connection, among_receivers);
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
    /* A stranger is passed over, and a withdrawn connection goes on. */
    if (hearing->state == OFI_ENDED && (hearing->error == FI_ETRUNC || hearing->error == FI_ECANCELED ||
                                        (!hearing->error && connection->heard.ticket != connection->own.ticket)))
        hearing->state = OFI_FREE;
    if (hearing->state == OFI_FREE)
        result = post_greeting(connection, false);
    else if (!(result = judge(hearing, false)) && hearing->state == OFI_ENDED && !connection->knows_peer)
        result = meet_peer(connection, &connection->heard);
    if (result || !connection->knows_peer)
        return result;
    return telling->state == OFI_FREE ? post_greeting(connection, true) : judge(telling, true);
}

ncclResult_t ofi_connection_greet(struct ofi_connection *connection, bool *open) {
    const struct ofi_request *hearing = &connection->hearing, *telling = &connection->telling;
    pthread_mutex_lock(&connection->endpoint->lock);
    ncclResult_t result = greet(connection);
    *open = connection->is_open = !result && hearing->state == OFI_ENDED && telling->state == OFI_ENDED;
    connection->greeted_ms = tutti_plugin_now_ms();
    pthread_mutex_unlock(&connection->endpoint->lock);
    return result;
}

bool ofi_connection_await_hello(struct ofi_connection *connection) {
    pthread_mutex_lock(&connection->endpoint->lock);
    if (connection->hearing.state == OFI_FREE && connection->endpoint->ep)
        post_greeting(connection, false);
    const bool is_waiting = connection->hearing.state == OFI_POSTED && connection->endpoint->ep;
    connection->greeted_ms = tutti_plugin_now_ms();
    pthread_mutex_unlock(&connection->endpoint->lock);
    return is_waiting;
}

bool ofi_connection_withdraw(struct ofi_connection *connection) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    struct ofi_request *hearing = &connection->hearing;
    pthread_mutex_lock(&endpoint->lock);
    if (hearing->state == OFI_POSTED) {
        ofi_endpoint_cancel(endpoint, hearing);
        ofi_endpoint_poll(endpoint);
    }
    bool is_withdrawn = !endpoint->ep || hearing->state == OFI_FREE || hearing->error;
    pthread_mutex_unlock(&endpoint->lock);
    return is_withdrawn;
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

bool ofi_connection_uses(const struct ofi_connection *connection, const struct ofi_region *region) {
    for (int i = 0; i < OFI_REQUESTS && connection->endpoint->ep; i++)
        if (connection->requests[i].state == OFI_POSTED && connection->requests[i].region == region)
            return true;
    return false;
}

ncclResult_t ofi_deregister(void *comm, void *mhandle) {
    struct ofi_connection *connection = comm;
    struct ofi_endpoint *endpoint = connection->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    if (mhandle && ofi_connection_uses(connection, mhandle) && connection->doomed_count < OFI_REQUESTS) {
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

static void free_bounce(struct ofi_request *request) {
    free(request->bounce);
    request->bounce = NULL;
}

static ncclResult_t begin_transfer(struct ofi_connection *connection, struct ofi_request *request, void *data,
                                   size_t size, struct ofi_region *region) {
    *request = (struct ofi_request){.size = size, .number = connection->messages + 1, .region = region, .data = data};
    if (size && !region && connection->endpoint->device->bounces && !(request->bounce = malloc(size)))
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a message of %zu bytes", size);
    if (request->bounce && connection->sends)
        memcpy(request->bounce, data, size);
    ncclResult_t result =
        post(connection, request, connection->sends, OFI_DATA, request->bounce ? request->bounce : data);
    if (request->state == OFI_FREE)
        free_bounce(request);
    else
        connection->messages++;
    return result;
}

static ncclResult_t post_data(struct ofi_connection *connection, void *data, size_t size, void *mhandle,
                              void **handle) {
    pthread_mutex_lock(&connection->endpoint->lock);
    struct ofi_request *request =
        !connection->sends && must_leave_room(connection, size) ? NULL : find_request(connection->requests);
    ncclResult_t result = request ? begin_transfer(connection, request, data, size, mhandle) : ncclSuccess;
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
                                            ofi_region_descriptor(connection->flushed_region), connection->own_address,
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
                                    .size = sizeof connection->flushed,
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
    *done = 0;
    if (!result && request->state == OFI_ENDED)
        result = ofi_receipts_test(request, done);
    if (*done && size)
        *size = is_flush(request) ? 0 : (int)request->size;
    if (*done && request->bounce && request->is_receive)
        memcpy(request->data, request->bounce, request->size);
    if (*done) {
        free_bounce(request);
        request->state = OFI_FREE;
    }
    pthread_mutex_unlock(&endpoint->lock);
    return result;
}
