/* One end of an IB connection. It owns reliable (RC) queue pairs, an inbox on a shared completion queue, and, only
 * while it is being set up, a TCP socket. So it notices a lost peer only if it has something to send.
 *
 * For each irecv, the receiver sends an advert of its buffers (NCCL's clear-to-send). The sender RDMA-writes a message
 * into one of them, in a chunk per queue pair if it is large. Each chunk's immediate data names the request, the buffer
 * and the number of chunks. */
#ifndef TUTTI_NET_IB_CONNECTION_H
#define TUTTI_NET_IB_CONNECTION_H

#include "plugins/common/handshake.h"
#include "plugins/net-ib/completions.h"

enum {
    IB_ADVERTS = NCCL_NET_MAX_REQUESTS,
    IB_REQUESTS = IB_ADVERTS * IB_MAX_RECEIVES,
    IB_ADVERTS_IN_FLIGHT = 2 * IB_ADVERTS, /* their acknowledgements may trail the data that they called for */
    IB_SENDS_IN_FLIGHT = 64,               /* not yet acknowledged; isend takes no more until some are */
    IB_WRITES_PER_CHUNK = 2,               /* at most: one without immediate data, and one with */
    IB_FLUSHES = 2 * IB_ADVERTS,
};

/* A completion's `work` is the index of its request, or one of these. The last is followed by one per queue pair. */
enum { IB_UNSIGNALLED = IB_REQUESTS, IB_ADVERTS_SENT, IB_ADVERT_CAME, IB_CHUNK_CAME };

/* The ends exchange this struct. The receiver follows the sender in the number of queue pairs and the classes. */
struct ib_endpoint {
    union ibv_gid gid;
    uint32_t queue_pair_numbers[IB_MAX_QUEUE_PAIRS];
    uint32_t first_packet;
    uint32_t ece_vendor, ece_options; /* what the sender offers, or the receiver has accepted; vendor 0 for none */
    uint16_t lid;
    uint8_t queue_pairs, mtu, is_roce, needs_routing, service_level, traffic_class, port;
    char device[35];
};

struct ib_advert {
    uint32_t request, count;
    struct {
        uint64_t address;
        uint32_t key, size;
        int32_t tag;
        uint32_t unused;
    } buffers[IB_MAX_RECEIVES];
};

struct ib_request {
    struct ib_connection *connection; /* null while the slot is free */
    int awaited;                      /* completions, or for a receive, messages */
    int count;                        /* of sizes */
    int sizes[IB_MAX_RECEIVES];
    uint8_t chunks[IB_MAX_RECEIVES]; /* that have come */
};

struct ib_connection {
    struct ib_device *device;
    struct ib_settings settings;
    bool sends;
    struct tutti_line line;
    struct ib_endpoint own, peer;
    uint32_t gid_index, max_inline;
    size_t split_above; /* a larger message is sent so that it can be routed adaptively */
    struct ib_inbox *inbox;
    struct ibv_qp *queue_pairs[IB_MAX_QUEUE_PAIRS], *flush_pair;
    int pairs_joined;
    struct tutti_retry join_retry;
    ncclResult_t failure;
    struct ib_completion first_error; /* this and the next become the failure when a call has to fail for them */
    bool has_lost_queue;
    bool is_stopped;        /* a receiver that has failed has put its queue pairs into the error state */
    unsigned flushed_pairs; /* a bit for each queue pair that has given a receive back with an error */
    bool cannot_flush;      /* the flush's queue pair has failed */

    struct ib_mailbox {
        struct ib_advert adverts[IB_ADVERTS];
        uint64_t flushed;
    } * mailbox;
    struct ibv_mr *mailbox_mr;
    uint64_t adverts_come, adverts_used; /* a sender's */
    unsigned buffers_filled;             /* a bit for each of the oldest advert's */
    int sends_in_flight;
    uint64_t adverts_sent, adverts_acknowledged; /* a receiver's */
    unsigned next_request, next_pair;
    struct ib_request requests[IB_REQUESTS];
};

/* Takes over the TCP socket. Returns null, with the cause logged, if memory ran out. */
struct ib_connection *ib_connection_create(struct ib_device *device, const struct ib_settings *settings, bool sends,
                                           struct tutti_line line);
/* Makes the queues, and fills in `own`. A receiver has `peer` by then. */
ncclResult_t ib_connection_prepare(struct ib_connection *connection);
/* Connects the queue pairs, once `own` and `peer` are known. Call it until it returns true or `failure` is set. */
bool ib_connection_join(struct ib_connection *connection);
/* Adds a loopback queue pair on this port, for flushes. */
ncclResult_t ib_connection_add_flush_pair(struct ib_connection *connection);
ncclResult_t ib_connection_close(void *comm);

/* These post a receive for an advert, in the slot of the advert with that number, and for a chunk. */
int ib_expect_advert(struct ib_connection *connection, uint64_t number);
int ib_expect_chunk(struct ib_connection *connection, unsigned pair);

/* Logs the problem with the names of both ends, and makes the result the connection's. */
__attribute__((format(printf, 3, 4))) ncclResult_t ib_connection_fail(struct ib_connection *connection,
                                                                      ncclResult_t result, const char *format, ...);

#endif
