#include "plugins/net-ofi/closing.h"

#include "plugins/common/clock.h"
#include "plugins/common/host.h"
#include "plugins/net-ofi/receipts.h"

#include <stdlib.h>
#include <unistd.h>

enum { CLOSING_MS = 100, CLOSING_WITH_FAREWELL_MS = 500, CLOSING_POLL_MICROSECONDS = 200 };
/* ofi_rxm can crash on a receive for a large message whose sender has gone. So a close that need not wait delays its
 * farewell, and an endpoint that closes next, as in an abort, sends none. */
enum { FAREWELL_DELAY_MS = 200, FAREWELL_PATIENCE_MS = 5000 };

struct ofi_farewell_receive {
    struct ofi_request request;
    struct ofi_region *region;
    struct ofi_farewell farewell;
};

/* Its buffer fits each of the messages, since some providers disconnect or crash when they truncate one. */
struct ofi_discard {
    struct ofi_discard *next;
    struct ofi_request request;
    struct ofi_region *region;
    struct ofi_farewell farewell;
    char buffer[];
};

static bool is_posted(const struct ofi_endpoint *endpoint, const struct ofi_request *request) {
    return request->state == OFI_POSTED && endpoint->ep;
}

static bool has_posted(const struct ofi_connection *connection) {
    const struct ofi_endpoint *endpoint = connection->endpoint;
    for (int i = 0; i < OFI_REQUESTS; i++)
        if (is_posted(endpoint, &connection->requests[i]))
            return true;
    return is_posted(endpoint, &connection->telling) || is_posted(endpoint, &connection->hearing) ||
           is_posted(endpoint, &connection->parting);
}

static bool uses_callers_buffer(const struct ofi_connection *connection) {
    for (int i = 0; i < OFI_REQUESTS; i++) {
        const struct ofi_request *request = &connection->requests[i];
        if (is_posted(connection->endpoint, request) && request->size && !request->bounce)
            return true;
    }
    return false;
}

/* A hello or a message may be waiting at the peer. After an error it may be one that can no longer be fetched. */
static bool owes_farewell(const struct ofi_connection *connection) {
    bool is_outstanding = connection->telling.state != OFI_FREE && !connection->is_open;
    int error = connection->telling.error;
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++) {
        is_outstanding |= connection->requests[i].state != OFI_FREE;
        error |= connection->requests[i].error;
    }
    return connection->sends && connection->endpoint->device->may_fail_over && is_outstanding && !error;
}

static void send_farewell_if_due(struct ofi_connection *connection) {
    double overdue_ms = connection->owes_farewell ? tutti_plugin_now_ms() - connection->farewell_due_ms : -1;
    if (overdue_ms < 0)
        return;
    connection->farewell.id = connection->peer.id;
    connection->parting = (struct ofi_request){.size = sizeof connection->farewell, .region = connection->own_region};
    connection->owes_farewell = ofi_endpoint_send(connection->endpoint, &connection->parting, &connection->farewell,
                                                  connection->peer_address, OFI_FAREWELL) == -FI_EAGAIN &&
                                overdue_ms < FAREWELL_PATIENCE_MS;
}

static void drop_needless_holds(struct ofi_connection *connection) {
    for (int i = connection->doomed_count - 1; i >= 0; i--) {
        if (ofi_connection_uses(connection, connection->doomed[i]))
            continue;
        ofi_region_drop_hold(connection->endpoint, connection->doomed[i]);
        connection->doomed[i] = connection->doomed[--connection->doomed_count];
    }
}

static void destroy(struct ofi_connection *connection) {
    drop_needless_holds(connection);
    ofi_region_put(connection->endpoint, connection->own_region);
    ofi_region_put(connection->endpoint, connection->heard_region);
    ofi_region_put(connection->endpoint, connection->flushed_region);
    for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++)
        free(connection->requests[i].bounce);
    free(connection);
}

static void advance_lingering(struct ofi_endpoint *endpoint) {
    for (struct ofi_connection **link = &endpoint->lingering, *connection; (connection = *link);) {
        send_farewell_if_due(connection);
        if (has_posted(connection) || (connection->owes_farewell && endpoint->ep)) {
            link = &connection->next;
            continue;
        }
        *link = connection->next;
        destroy(connection);
    }
}

static bool is_open_receiver(const struct ofi_endpoint *endpoint, uint64_t id) {
    const struct ofi_connection *connection = LIST_FIRST(&endpoint->receivers);
    while (connection && connection->own.id != id)
        connection = LIST_NEXT(connection, among_receivers);
    return connection != NULL;
}

/* If this fails, the sender's close falls back on its last resort. */
static void begin_discard(struct ofi_endpoint *endpoint, struct ofi_farewell farewell) {
    if (farewell.largest > endpoint->device->properties.maxP2pBytes || is_open_receiver(endpoint, farewell.id))
        return;
    struct ofi_discard *discard = malloc(sizeof *discard + farewell.largest);
    if (!discard)
        return;
    *discard = (struct ofi_discard){.next = endpoint->discards, .farewell = farewell};
    struct ofi_memory memory = {.start = discard->buffer, .size = farewell.largest, .access = FI_RECV};
    if (ofi_region_get(endpoint, memory, &discard->region))
        free(discard);
    else
        endpoint->discards = discard;
}

/* A farewell comes after its sender's messages, so a receive that can still be cancelled shows that none is left.
 * Returns false then. (FI_DISCARD would not do: with it, ofi_rxm never ends the send of a large message.) */
static bool advance_discard(struct ofi_endpoint *endpoint, struct ofi_discard *discard) {
    struct ofi_request *request = &discard->request;
    if (is_posted(endpoint, request) || request->error)
        return !request->error;
    *request = (struct ofi_request){.size = discard->farewell.largest, .region = discard->region};
    ssize_t error = ofi_endpoint_receive(endpoint, request, discard->buffer, ofi_tag(discard->farewell.id, OFI_HELLO),
                                         OFI_HELLO ^ OFI_DATA);
    ofi_endpoint_cancel(endpoint, request);
    return !error || error == -FI_EAGAIN;
}

static void hear_farewell(struct ofi_endpoint *endpoint) {
    struct ofi_farewell_receive *receive = endpoint->farewell_receive;
    if (!receive || is_posted(endpoint, &receive->request))
        return;
    if (!endpoint->ep) {
        ofi_region_put(endpoint, receive->region);
        free(receive);
        endpoint->farewell_receive = NULL;
        return;
    }
    if (receive->request.state == OFI_ENDED && !receive->request.error)
        begin_discard(endpoint, receive->farewell);
    receive->request = (struct ofi_request){.size = sizeof receive->farewell, .region = receive->region};
    ofi_endpoint_receive(endpoint, &receive->request, &receive->farewell, OFI_FAREWELL, 0);
}

void ofi_closing_advance(struct ofi_endpoint *endpoint) {
    if (endpoint->stuck)
        return;
    hear_farewell(endpoint);
    for (struct ofi_discard **link = &endpoint->discards, *discard; (discard = *link);) {
        if (advance_discard(endpoint, discard)) {
            link = &discard->next;
            continue;
        }
        *link = discard->next;
        ofi_region_put(endpoint, discard->region);
        free(discard);
    }
    advance_lingering(endpoint);
}

ncclResult_t ofi_closing_prepare(struct ofi_endpoint *endpoint) {
    if (endpoint->farewell_receive || !endpoint->device->may_fail_over)
        return ncclSuccess;
    struct ofi_farewell_receive *receive = calloc(1, sizeof *receive);
    if (!receive)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a connection");
    struct ofi_memory memory = {
        .start = (char *)&receive->farewell, .size = sizeof receive->farewell, .access = FI_RECV};
    ncclResult_t result = ofi_region_get(endpoint, memory, &receive->region);
    if (result) {
        free(receive);
        return result;
    }
    endpoint->farewell_receive = receive;
    hear_farewell(endpoint);
    return ncclSuccess;
}

static void take_buffers_back(struct ofi_connection *connection) {
    struct ofi_endpoint *endpoint = connection->endpoint;
    const double now = tutti_plugin_now_ms(),
                 deadline = now + (endpoint->device->may_fail_over ? CLOSING_WITH_FAREWELL_MS : CLOSING_MS);
    connection->farewell_due_ms = now + (uses_callers_buffer(connection) ? 0 : FAREWELL_DELAY_MS);
    while (uses_callers_buffer(connection)) {
        send_farewell_if_due(connection);
        usleep(CLOSING_POLL_MICROSECONDS);
        ofi_endpoint_poll(endpoint);
        if (uses_callers_buffer(connection) && tutti_plugin_now_ms() > deadline)
            ofi_endpoint_break_off(endpoint);
    }
}

ncclResult_t ofi_connection_close(void *comm) {
    struct ofi_connection *connection = comm;
    if (!connection)
        return ncclSuccess;
    struct ofi_endpoint *endpoint = connection->endpoint;
    pthread_mutex_lock(&endpoint->lock);
    ofi_endpoint_cancel(endpoint, &connection->hearing);
    if (!connection->sends) {
        LIST_REMOVE(connection, among_receivers);
        ofi_receipts_drop(connection);
        for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++)
            ofi_endpoint_cancel(endpoint, &connection->requests[i]);
    }
    if (has_posted(connection))
        ofi_endpoint_poll(endpoint);
    connection->owes_farewell = owes_farewell(connection);
    take_buffers_back(connection);
    drop_needless_holds(connection);
    connection->next = endpoint->lingering;
    endpoint->lingering = connection;
    ofi_closing_advance(endpoint);
    bool stuck = endpoint->stuck;
    pthread_mutex_unlock(&endpoint->lock);
    ofi_endpoint_release(endpoint);
    return stuck ? ncclSystemError : ncclSuccess;
}
