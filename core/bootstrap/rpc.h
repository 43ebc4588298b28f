/* Asking control threads or a root something, over connections of the calling thread's own. It works on a communicator
 * that has failed, and changes nothing in one that has not. */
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
    int first, end;    /* of those to ask */
    const bool *asked; /* by rank; null for all */
    /* By rank; may be null. Those of a host that proves unreachable are marked, and marked ones are not waited for. */
    bool *unreachable;
    int info_count;     /* its length */
    bool reaches_hosts; /* one rank of each host is asked, and a connection is answer enough */
    uint32_t type;
    const void *question;
    size_t size;
    int host_timeout;
    int64_t patience;                /* for each, or 0 for no end */
    const atomic_bool *cancelled[2]; /* each may be null */
    /* May be null. It is called once for each. The payload is aligned to 8 bytes. */
    void (*take)(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size);
    void *context;
};

/* Failures are this rank's own, and are reported. */
ncclResult_t tutti_rpc_run(const struct tutti_rpc *rpc);

/* For a rank whose init failed before it could check in: fails the others' too, if their root is there to be told. */
void tutti_rpc_tell_root(const struct tutti_contact *root, int rank, ncclResult_t result, const char *reason);

#endif
