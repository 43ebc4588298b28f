/* The control protocol: what ranks and rendezvous roots say to each other. Structs travel as they are, so hosts must
 * be little-endian. Any change here, or to the formats in link/, needs a new TUTTI_WIRE_VERSION. */
#ifndef TUTTI_BOOTSTRAP_PROTOCOL_H
#define TUTTI_BOOTSTRAP_PROTOCOL_H

#include "core/bootstrap/job_id.h"
#include "core/util/log.h"
#include "core/util/terms.h"
#include "plugins/common/tcp.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
               "Tutti needs a 64-bit little-endian host");

enum { TUTTI_WIRE_VERSION = 6, TUTTI_HOST_BYTES = 44 };

struct tutti_secret {
    uint64_t words[2];
};

/* A listener, and the secret that a connection to it must show. Each listener has its own. */
struct tutti_contact {
    struct tutti_secret secret;
    struct tutti_address address;
    uint32_t unused;
};

/* What every rank learns about every other. The peer infos is the array of all peer infos. */
struct tutti_peer_info {
    struct tutti_contact contact;
    uint64_t fd_socket; /* the hash in its Unix socket's name; 0 if it shares no memory */
    uint64_t sharing;   /* ranks try shared memory only if these are equal: NCCL_HOSTID and the user */
    uint64_t domain;    /* ranks are expected to succeed if these are equal too: the kernel and network namespace */
    uint64_t machine;   /* ranks with equal values compete for CPUs */
    uint64_t process;
    uint64_t links_hash;
    uint32_t gpu; /* on one machine, equal for ranks that share one; 0 for none */
    uint16_t gpu_cus, gpu_blocks;
    uint32_t algorithms_hash;
    uint16_t first_cpu, last_cpu, cpu_count;
    uint8_t deterministic, fp8;
    char host[TUTTI_HOST_BYTES];
    char network[32];
};
_Static_assert(sizeof(struct tutti_peer_info) == 184, "the card has padding");

enum tutti_message {
    TUTTI_CHECK_IN,          /* to a root: struct tutti_check_in, then peer infos */
    TUTTI_PLACE,             /* from a root: struct tutti_place */
    TUTTI_ADOPT,             /* to the parent named there: "pass me the peer infos" */
    TUTTI_PEER_INFOS,        /* all peer infos */
    TUTTI_BARRIER,           /* the round, as uint32_t */
    TUTTI_FAILURE,           /* struct tutti_failure */
    TUTTI_GOODBYE,           /* struct tutti_transfer_counts; to a root, empty */
    TUTTI_HELLO,             /* empty: the sender has joined. It also makes sure of a connection, for the goodbye. */
    TUTTI_CONNECTION_OPEN,   /* from a connection's sender: struct tutti_connection_note */
    TUTTI_CONNECTION_SHARED, /* the receiver has mapped the connection's memory: struct tutti_connection_note */
    TUTTI_CONNECTION_HANDLE, /* the receiver listens on the network: struct tutti_connection_note */
    TUTTI_CLAIMS,            /* calls that the sender has made: struct tutti_entry, any number */
    TUTTI_BLAME,             /* the answer: struct tutti_blames */
    TUTTI_GPU_CONNECTION,    /* struct tutti_gpu_connection_note */
    TUTTI_GPU_IPC,           /* struct tutti_ipc_note */
    TUTTI_DEPARTURE,         /* struct tutti_departure_notice */
    TUTTI_SHOW_SENDS,        /* empty */
    TUTTI_SENDS,             /* the answer: struct tutti_sends */
    TUTTI_WENT_ON,           /* empty: the sender has recovered from the communicator's failure without the receiver */
    /* From a RPC client, that is a thread of any rank, on a connection of its own. */
    TUTTI_FETCH,         /* struct tutti_key */
    TUTTI_POST,          /* struct tutti_key, then struct tutti_contact */
    TUTTI_SHOW_CALL_LOG, /* empty */
    TUTTI_ANSWER,        /* to any of those: the notice, or struct tutti_call_log_copy */
    TUTTI_NOT_YET,       /* in its place, empty: too many are waiting, so ask again later */
};

struct tutti_key {
    uint32_t kind, generation;
    int32_t subject;
};

struct tutti_check_in {
    struct tutti_contact first_root;
    int32_t nranks, root_count, root_index;
    int32_t first_rank, info_count;
    int32_t timeout;
    uint32_t from_root; /* another root hands in its share, and wants the peer infos itself */
    uint32_t terms;     /* a hash of whatever else the ranks must agree on */
    struct tutti_job_id job;
};

enum { TUTTI_NO_RANK = -1, TUTTI_RPC_CLIENT = -2 };

/* With TUTTI_NO_RANK, the root itself is the parent. */
struct tutti_place {
    struct tutti_contact parent;
    int64_t parent_rank;
};

struct tutti_failure {
    uint32_t result;
    char message[TUTTI_MESSAGE_BYTES];
};

/* Collectives and point-to-point messages never queue behind each other. */
enum tutti_conn_index { TUTTI_COLLECTIVE_CONN, TUTTI_P2P_CONN, TUTTI_CONN_KINDS };

/* On a network, each channel of the GPU's two connection indices has a connection of its own. */
enum {
    TUTTI_NET_CHANNELS = 8,
    TUTTI_NET_MESSAGE_CHANNELS = 2,
    TUTTI_CONNS_PER_PEER = TUTTI_CONN_KINDS + TUTTI_NET_CHANNELS + TUTTI_NET_MESSAGE_CHANNELS
};

static inline uint32_t tutti_gpu_conn_index(enum tutti_conn_index conn_index, uint32_t channel) {
    return TUTTI_CONN_KINDS + conn_index * TUTTI_NET_CHANNELS + channel;
}

/* How a rank left. One that says no goodbye counts as dead. */
enum tutti_departure { TUTTI_STAYS, TUTTI_DESTROYED, TUTTI_ABORTED, TUTTI_DIED };

/* The transfers that a leaving rank has finished with one peer, by connection index, then received (0) or sent (1). */
struct tutti_transfer_counts {
    uint64_t transfers[TUTTI_CONNS_PER_PEER][2];
    uint64_t aborts;
};

struct tutti_departure_notice {
    int32_t rank;
    uint32_t how;
    uint32_t last_collective; /* that it can have completed */
};

/* The counters of a rank's connections to one peer. */
struct tutti_sends {
    struct {
        uint64_t finished, idle_polls;
    } by_index[TUTTI_CONNS_PER_PEER];
};

/* A connection's connections, each on a device of its own. */
enum { TUTTI_MAX_NICS_PER_CONNECTION = 8 };

struct tutti_connection_note {
    uint32_t conn_index;
    uint32_t offers_memory;
    uint32_t device_count, nic_count; /* what the sender could use, and in the answer what both will */
    char handles[TUTTI_MAX_NICS_PER_CONNECTION]
                [NCCL_NET_HANDLE_MAXSIZE]; /* in a request, the sender's addresses: see link/routes.h */
};

enum { TUTTI_MAX_MESSAGE_BYTES = sizeof(struct tutti_check_in) + TUTTI_MAX_RANKS * sizeof(struct tutti_peer_info) };

/* Takes the same time wherever they differ. */
static inline bool tutti_secrets_match(const struct tutti_secret *a, const struct tutti_secret *b) {
    return !((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]));
}

#endif
