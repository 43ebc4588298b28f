/* The bootstrap protocol: what ranks and rendezvous roots say to each other over the control connections.
 *
 * Structs travel as they are, so hosts must be little-endian. Higher layers define their own messages. Any change to a
 * message or to a transport's format needs a new TUTTI_WIRE_VERSION. */
#ifndef TUTTI_BOOTSTRAP_PROTOCOL_H
#define TUTTI_BOOTSTRAP_PROTOCOL_H

#include "core/bootstrap/job_id.h"
#include "core/util/log.h"
#include "core/util/terms.h"
#include "plugins/common/tcp.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == 8,
               "Tutti needs a 64-bit little-endian host");

enum { TUTTI_WIRE_VERSION = 11, TUTTI_HOST_BYTES = 44, TUTTI_CPU_WORDS = 16 };

struct tutti_secret {
    uint64_t words[2];
};

/* A contact is a listener's address and the secret that a connection to it must show. Each listener has its own. */
struct tutti_contact {
    struct tutti_secret secret;
    struct tutti_address address;
    uint32_t unused;
};

/* This describes a rank's network devices. A set of them is a mask with a bit for each rail. */
struct tutti_nic_info {
    uint32_t all, near[2];        /* the second is for host buffers and for the GPU; 0 if all are equally near */
    uint32_t megabits_per_second; /* of the slowest; 0 for sockets, whose speed the wire does not decide */
    uint32_t latency_us;
    uint16_t most_devices, keeps_to_rails; /* TUTTI_NET_DEVICES, and whether NCCL_CROSS_NIC is 0 */
};

/* Every rank learns this about every other rank at init, as with NCCL's ncclPeerInfo. Only the job rank changes. */
struct tutti_peer_info {
    struct tutti_contact contact;
    uint64_t fd_socket; /* the hash in its Unix socket's name; 0 if it shares no memory */
    uint64_t sharing;   /* a hash of NCCL_HOSTID and the user. Ranks try shared memory only if theirs are equal. */
    uint64_t domain;    /* a hash of the kernel and the network namespace. If it is equal too, the try should work. */
    uint64_t machine;   /* a hash of the kernel. Ranks with equal values compete for CPUs. */
    uint64_t process;
    uint64_t links_hash;            /* of the cost model's figures */
    uint64_t device;                /* its accelerator, as that back end encodes it; 0 for none */
    uint64_t cpus[TUTTI_CPU_WORDS]; /* its CPU mask, with higher CPUs folded in */
    struct tutti_nic_info nics;
    uint32_t algorithms_hash;
    int16_t numa_node, cache; /* from topo/; each is -1 if it is not known */
    uint8_t deterministic, fp8;
    uint16_t has_parent; /* its job rank comes from the communicator that this one was made from */
    int32_t job_rank;    /* see names.h; -1 if it claims none */
    int32_t pid;
    char host[TUTTI_HOST_BYTES];
    char network[32];
};
_Static_assert(sizeof(struct tutti_peer_info) == 344, "the peer info has padding");

/* Each layer that has messages numbers them from its own multiple of TUTTI_MESSAGES_PER_LAYER. */
enum { TUTTI_MESSAGES_PER_LAYER = 16, TUTTI_MESSAGE_TYPES = 4 * TUTTI_MESSAGES_PER_LAYER };

enum tutti_bootstrap_message {
    TUTTI_CHECK_IN,   /* to a root: struct tutti_check_in, then peer infos */
    TUTTI_PLACE,      /* from a root: struct tutti_place */
    TUTTI_ADOPT,      /* empty, to the parent that the root named: "pass me the peer infos" */
    TUTTI_PEER_INFOS, /* those of all ranks */
    TUTTI_BARRIER,    /* the round, as uint32_t */
    TUTTI_FAILURE,    /* struct tutti_failure */
    TUTTI_CHECK_OUT,  /* empty, to a root: from now on the parent watches this rank */
    TUTTI_HELLO,      /* empty: the sender has joined. It also opens a connection, over which the goodbye can come. */
    TUTTI_PING,       /* an empty RPC, which any control thread answers */
    TUTTI_ANSWER,     /* the reply to an RPC */
    TUTTI_NOT_YET,    /* empty, in place of the reply: too many clients are waiting, so ask again later */
    /* An observer may send only the first two of these. */
    TUTTI_SHOW_STATUS, /* empty */
    TUTTI_SHOW_CARDS,  /* the communicator, as uint64_t. A root answers it too. */
    TUTTI_STATUS,      /* the reply to the first, which ras/ defines */
    TUTTI_CARDS,       /* struct tutti_cards */
};

struct tutti_check_in {
    struct tutti_contact first_root;
    int32_t nranks, root_count, root_index;
    int32_t first_rank, info_count;
    int32_t timeout;
    uint32_t from_root; /* another root hands in its ranks' peer infos, and wants all of them back */
    uint32_t terms;     /* a hash of whatever else the ranks must agree on */
    struct tutti_job_id job;
};

enum { TUTTI_NO_RANK = -1, TUTTI_RPC_CLIENT = -2 };

/* The root tells each rank its parent in the tree that broadcasts the peer infos. TUTTI_NO_RANK means the root. */
struct tutti_place {
    struct tutti_contact parent;
    int64_t parent_rank;
};

struct tutti_failure {
    uint64_t result;
    char message[TUTTI_MESSAGE_BYTES];
};

enum { TUTTI_MAX_MESSAGE_BYTES = sizeof(struct tutti_check_in) + TUTTI_MAX_RANKS * sizeof(struct tutti_peer_info) };

/* The comparison takes constant time. */
static inline bool tutti_secrets_match(const struct tutti_secret *a, const struct tutti_secret *b) {
    return !((a->words[0] ^ b->words[0]) | (a->words[1] ^ b->words[1]));
}

#endif
