#include "plugins/net-ofi/receipts.h"

#include "plugins/common/host.h"

#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>

enum { RXM_BUFFER_BYTES = 16384, RXM_MOST_SEGMENTS = 8 };

/* Smaller messages need no posted receive, and must stay that way. They fit one of the provider's buffers, or go in
 * segments, which it may not use over TCP. */
uint16_t ofi_receipts_wanted_from(const struct fi_info *info) {
    const char *buffer = tutti_plugin_setting("FI_OFI_RXM_BUFFER_SIZE");
    size_t small = buffer ? strtoul(buffer, NULL, 0) : RXM_BUFFER_BYTES;
    if (!strstr(info->fabric_attr->prov_name, "ofi_rxm"))
        return 0;
    if (!ofi_provider_only_copies(info) && !tutti_plugin_setting("FI_OFI_RXM_SAR_LIMIT"))
        small *= RXM_MOST_SEGMENTS;
    return small < UINT16_MAX ? (uint16_t)(small + 1) : UINT16_MAX;
}

static bool needs_receipt(const struct ofi_request *request) {
    const struct ofi_connection *connection = request->connection;
    const size_t from = (connection->sends ? &connection->own : &connection->peer)->receipts_from;
    return from && (request->size >= from || request->error == FI_ETRUNC);
}

static bool is_owing(const struct ofi_connection *connection) {
    return connection->receipted < connection->owed;
}

void ofi_receipts_note(const struct ofi_request *receive) {
    struct ofi_connection *connection = receive->connection;
    if (!connection->is_open || !needs_receipt(receive) || receive->number <= connection->owed)
        return;
    if (!is_owing(connection))
        LIST_INSERT_HEAD(&connection->endpoint->owing, connection, among_owing);
    connection->owed = receive->number;
}

void ofi_receipts_drop(struct ofi_connection *connection) {
    if (is_owing(connection))
        LIST_REMOVE(connection, among_owing);
    connection->owed = 0;
    connection->is_open = false;
}

/* Counts up to the first receive that has not got its message. One that was too small has. */
static uint64_t count_arrivals(const struct ofi_connection *connection) {
    uint64_t count = connection->owed;
    for (const struct ofi_request *each = connection->requests; each < connection->requests + NCCL_NET_MAX_REQUESTS;
         each++)
        if ((each->state == OFI_POSTED || (each->error && each->error != FI_ETRUNC)) && each->number <= count)
            count = each->number - 1;
    return count;
}

void ofi_receipts_send_due(struct ofi_endpoint *endpoint) {
    for (struct ofi_connection *next, *each = LIST_FIRST(&endpoint->owing); each && endpoint->ep; each = next) {
        const uint64_t count = count_arrivals(each);
        next = LIST_NEXT(each, among_owing);
        if (count <= each->receipted)
            continue;
        /* After any other error the sender's connection is broken too. */
        if (fi_tinject(endpoint->ep, &count, sizeof count, each->peer_address, ofi_tag(each->peer.id, OFI_DATA)) !=
            -FI_EAGAIN)
            each->receipted = count;
        if (!is_owing(each))
            LIST_REMOVE(each, among_owing);
    }
}

/* The receive that heard the welcome hears the receipts. */
static ncclResult_t hear(struct ofi_connection *connection, uint64_t wanted) {
    struct ofi_request *hearing = &connection->hearing;
    if (hearing->state == OFI_ENDED && hearing->error)
        return ofi_fail(connection->endpoint, ncclRemoteError, "receive a receipt", hearing->error);
    if (hearing->state == OFI_ENDED && hearing->size == sizeof connection->receipted)
        memcpy(&connection->receipted, &connection->heard, sizeof connection->receipted);
    if (hearing->state == OFI_POSTED || connection->receipted >= wanted)
        return ncclSuccess;
    *hearing =
        (struct ofi_request){.connection = connection, .size = sizeof wanted, .region = connection->heard_region};
    ssize_t error = ofi_endpoint_receive(connection->endpoint, hearing, &connection->heard,
                                         ofi_tag(connection->own.id, OFI_DATA), 0);
    return error && error != -FI_EAGAIN ? ofi_fail(connection->endpoint, ncclSystemError, "post a receive", error)
                                        : ncclSuccess;
}

ncclResult_t ofi_receipts_test(const struct ofi_request *request, int *done) {
    struct ofi_connection *connection = request->connection;
    ncclResult_t result = ncclSuccess;
    *done = request->number <= connection->receipted || !needs_receipt(request);
    if (*done)
        return result;
    ofi_endpoint_poll(connection->endpoint);
    if (connection->sends)
        result = hear(connection, request->number);
    *done = !result && request->number <= connection->receipted;
    return result || *done || connection->endpoint->ep
               ? result
               : ofi_fail(connection->endpoint, ncclRemoteError, "exchange a receipt", FI_ESHUTDOWN);
}
