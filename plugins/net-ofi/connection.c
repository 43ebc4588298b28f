#include "plugins/net-ofi/connection.h"

#include "plugins/common/host.h"

#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#define PROTOCOL "TuttiO1"
enum kind { GREETING, DATA };
enum { CLOSING_POLLS = 500, CLOSING_POLL_MICROSECONDS = 200 };

/* A message goes to the id of the end that receives it. */
static ncclResult_t post(struct ofi_connection *connection, struct ofi_request *request, bool sends, enum kind kind,
                         void *data, size_t size, struct fid_mr *mr) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    void *descriptor = mr ? fi_mr_desc(mr) : NULL;
    uint64_t tag = (sends ? connection->peer.id : connection->own.id) << 1 | kind;
    *request = (struct ofi_request){.connection = connection, .state = OFI_POSTED, .size = size, .mr = mr};
    ssize_t error = !endpoint->ep ? -FI_ESHUTDOWN
                    : sends ? fi_tsend(endpoint->ep, data, size, descriptor, connection->peer_address, tag, request)
                            : fi_trecv(endpoint->ep, data, size, descriptor, FI_ADDR_UNSPEC, tag, 0, request);
    if (!error)
        return ncclSuccess;
    request->state = OFI_FREE;
    if (error != -FI_EAGAIN)
        return ofi_fail(endpoint, ncclSystemError, sends ? "post a send" : "post a receive", error);
    ofi_endpoint_poll(endpoint);
    return ncclSuccess;
}

static ncclResult_t judge(const struct ofi_request *request, bool sends) {
    const struct ofi_connection *connection = request->connection;
    int error = request->state == OFI_POSTED && !connection->endpoint->ep ? FI_ESHUTDOWN : request->error;
    if (!error)
        return ncclSuccess;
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

static ncclResult_t prepare(struct ofi_connection *connection, const struct ofi_greeting *handle) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    connection->own = (struct ofi_greeting){PROTOCOL, handle ? handle->ticket : 0, ++endpoint->last_id, endpoint->name};
    if (handle && memcmp(handle->protocol, PROTOCOL, sizeof handle->protocol) != 0)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "the peer's handle is not from this version of this plugin");
    if (!handle && getentropy(&connection->own.ticket, sizeof connection->own.ticket) != 0)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot get random bytes");
    ncclResult_t result = ofi_endpoint_register(endpoint, &connection->own, sizeof connection->own, NCCL_PTR_HOST, true,
                                                &connection->own_mr);
    if (!result)
        result = ofi_endpoint_register(endpoint, &connection->heard, sizeof connection->heard, NCCL_PTR_HOST, false,
                                       &connection->heard_mr);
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
                      connection->heard_mr);
    else if (!(result = judge(hearing, false)) && hearing->state == OFI_ENDED && !connection->knows_peer)
        result = meet_peer(connection, &connection->heard);
    if (result || !connection->knows_peer)
        return result;
    return telling->state == OFI_FREE
               ? post(connection, telling, true, GREETING, &connection->own, sizeof connection->own, connection->own_mr)
               : judge(telling, true);
}

ncclResult_t ofi_connection_greet(struct ofi_connection *connection, bool *open) {
    pthread_mutex_lock(&connection->endpoint->lock);
    ncclResult_t result = greet(connection);
    *open = !result && connection->hearing.state == OFI_ENDED && connection->telling.state == OFI_ENDED;
    pthread_mutex_unlock(&connection->endpoint->lock);
    return result;
}

ncclResult_t ofi_register(void *comm, void *data, size_t size, int type, void **mhandle) {
    struct ofi_connection *connection = comm;
    struct fid_mr *mr;
    pthread_mutex_lock(&connection->endpoint->lock);
    ncclResult_t result = ofi_endpoint_register(connection->endpoint, data, size, type, connection->sends, &mr);
    pthread_mutex_unlock(&connection->endpoint->lock);
    *mhandle = mr;
    return result;
}

static bool is_in_use(const struct ofi_connection *connection, const struct fid_mr *mr) {
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS && connection->endpoint->ep; i++)
        if (connection->requests[i].state == OFI_POSTED && connection->requests[i].mr == mr)
            return true;
    return false;
}

ncclResult_t ofi_deregister(void *comm, void *mhandle) {
    struct ofi_connection *connection = comm;
    struct ofi_endpoint *endpoint = connection->endpoint;
    struct fid_mr *mr = mhandle;
    int error = 0;
    pthread_mutex_lock(&endpoint->lock);
    if (mr && is_in_use(connection, mr) && connection->doomed_count < NCCL_NET_MAX_REQUESTS)
        connection->doomed[connection->doomed_count++] = mr;
    else if (mr)
        error = fi_close(&mr->fid);
    pthread_mutex_unlock(&endpoint->lock);
    return error ? ofi_fail(endpoint, ncclSystemError, "deregister memory", error) : ncclSuccess;
}

static ncclResult_t post_data(struct ofi_connection *connection, void *data, size_t size, void *mhandle,
                              void **handle) {
    ncclResult_t result = ncclSuccess;
    struct ofi_request *request = connection->requests, *end = request + NCCL_NET_MAX_REQUESTS;
    pthread_mutex_lock(&connection->endpoint->lock);
    while (request < end && request->state != OFI_FREE)
        request++;
    if (request < end)
        result = post(connection, request, connection->sends, DATA, data, size, mhandle);
    *handle = request < end && request->state != OFI_FREE ? request : NULL;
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

ncclResult_t ofi_test(void *handle, int *done, int *size) {
    struct ofi_request *request = handle;
    struct ofi_endpoint *endpoint = request->connection->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    if (request->state == OFI_POSTED)
        ofi_endpoint_poll(endpoint);
    ncclResult_t result = judge(request, request->connection->sends);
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
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++)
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
    pthread_mutex_unlock(&endpoint->lock);
    while (connection->doomed_count)
        ofi_deregister(connection, connection->doomed[--connection->doomed_count]);
    ofi_deregister(connection, connection->own_mr);
    ofi_deregister(connection, connection->heard_mr);
    ofi_endpoint_release(endpoint);
    free(connection);
    return ncclSuccess;
}
