/* One end of a libfabric connection, which is a tag on the receiver's endpoint. Messages of one tag match in order.
 *
 * The sender opens the connection with a hello that carries the handle's secret ticket, and the receiver replies with a
 * welcome. By then each end knows the other's address, and has been reached. */
#ifndef TUTTI_NET_OFI_CONNECTION_H
#define TUTTI_NET_OFI_CONNECTION_H

#include "plugins/net-ofi/memory.h"

/* A greeting describes the receiver in a handle, and the sender in a hello. */
struct ofi_greeting {
    char protocol[8];
    uint64_t ticket, id;
    struct ofi_name name;
    uint16_t receipts_from; /* a sender's wish; see receipts.h */
};
_Static_assert(sizeof(struct ofi_greeting) == NCCL_NET_HANDLE_MAXSIZE, "the greeting has padding");

/* A tag has the 40 bits that cxi has at least: a kind, and the id of the end that receives it. A farewell has no id.
 * A receipt is data for the sender. */
enum ofi_kind { OFI_HELLO, OFI_DATA, OFI_WELCOME, OFI_FAREWELL };
#define OFI_ID_MASK (((uint64_t)1 << 38) - 1)

static inline uint64_t ofi_tag(uint64_t id, enum ofi_kind kind) {
    return id << 2 | kind;
}

struct ofi_farewell {
    uint64_t id, largest; /* the receiver's id, and the size of the largest message that was sent to it */
};

/* Transfers take the first half of a connection's requests, and flushes the second. */
enum { OFI_REQUESTS = 2 * NCCL_NET_MAX_REQUESTS };

struct ofi_connection {
    struct ofi_connection *next; /* among those that are being made, or that linger */
    LIST_ENTRY(ofi_connection) among_receivers, among_owing;
    struct ofi_endpoint *endpoint;
    bool sends;
    bool knows_peer, is_open, owes_farewell;
    double greeted_ms, farewell_due_ms;
    uint64_t messages, receipted, owed; /* how many have been posted, are covered by receipts, and should be */
    fi_addr_t peer_address;
    struct ofi_greeting peer, heard, own;
    struct ofi_farewell farewell; /* follows `own`, and is in its region */
    struct ofi_region *own_region, *heard_region, *flushed_region;
    bool can_flush;
    fi_addr_t own_address;
    char flushed; /* where flushes put what they read */
    struct ofi_request telling, hearing, parting, requests[OFI_REQUESTS];
    struct ofi_region *doomed[OFI_REQUESTS]; /* held, since they were deregistered while in use */
    int doomed_count;
};

/* A sender has the receiver's handle. A receiver has none, and its `own` is the handle. */
ncclResult_t ofi_connection_create(struct ofi_endpoint *endpoint, const struct ofi_greeting *handle,
                                   struct ofi_connection **created);
/* Call it until *open is set, or it fails. */
ncclResult_t ofi_connection_greet(struct ofi_connection *connection, bool *open);
/* Stops waiting for a sender's welcome. Returns true if none has been taken, so that the connection can be closed and a
 * new one for the same handle would still open. Otherwise greeting may go on. */
bool ofi_connection_withdraw(struct ofi_connection *connection);
/* Keeps a receiver's receive for a hello posted, and answers nothing. Returns false if no hello can still come. */
bool ofi_connection_await_hello(struct ofi_connection *connection);
/* Returns whether a posted request has the region. The caller holds the endpoint's lock. */
bool ofi_connection_uses(const struct ofi_connection *connection, const struct ofi_region *region);

/* These have the ABI's signatures. */
ncclResult_t ofi_register_dma_buf(void *comm, void *data, size_t size, int type, uint64_t offset, int fd,
                                  void **mhandle);
ncclResult_t ofi_register(void *comm, void *data, size_t size, int type, void **mhandle);
ncclResult_t ofi_deregister(void *comm, void *mhandle);
ncclResult_t ofi_send(void *comm, void *data, size_t size, int tag, void *mhandle, void *profile, void **handle);
ncclResult_t ofi_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **mhandles, void **profiles,
                         void **handle);
ncclResult_t ofi_flush(void *comm, int count, void **data, int *sizes, void **mhandles, void **handle);
ncclResult_t ofi_test(void *handle, int *done, int *size);

#endif
