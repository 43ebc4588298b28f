/* The client for out-of-band RPCs to other ranks' control threads or to a root. The calling thread opens its own
 * connections and blocks, so an RPC works on a communicator that has failed, and does not disturb one that has not. */
#ifndef TUTTI_BOOTSTRAP_RPC_H
#define TUTTI_BOOTSTRAP_RPC_H

#include "core/bootstrap/protocol.h"

#include <stdatomic.h>

enum tutti_reply {
    TUTTI_ANSWERED,
    TUTTI_GONE,        /* its host says that it does not listen */
    TUTTI_UNREACHABLE, /* its host says nothing */
    TUTTI_SILENT,      /* it has not answered within the RPC's patience */
};

struct tutti_rpc {
    const struct tutti_peer_info *infos;
    int first, end;    /* the range of ranks to ask */
    const bool *asked; /* by rank; null for all */
    /* This array, by rank, may be null. The RPC marks all ranks of an unreachable host, and waits for no marked
     * rank. */
    bool *unreachable;
    int info_count;     /* the length of `unreachable` */
    bool reaches_hosts; /* one rank of each host is asked, and a connection is answer enough */
    uint32_t type;
    const void *question;
    size_t size;
    int host_timeout;
    int64_t patience;                /* for each rank, or 0 for no limit */
    const atomic_bool *cancelled[2]; /* each may be null */
    /* This callback may be null. It is called once for each rank that is asked. The payload is aligned to 8 bytes. */
    void (*take)(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size);
    void *context;
};

/* Asks the ranks, and waits for their replies. It fails, with a message, only for a cause at this rank. */
ncclResult_t tutti_rpc_run(const struct tutti_rpc *rpc);

/* A rank whose init failed before it could check in tells the root, if it is up, so that the other ranks fail too. */
void tutti_rpc_tell_root(const struct tutti_contact *root, int rank, ncclResult_t result, const char *reason);

#endif
