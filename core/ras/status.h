/* What a process tells `tutti status`, which does all the reasoning.
 *
 * Each rank keeps a memfd with its own card and a few of its peers'. The kernel lets only the process's user open it
 * through /proc, and that works while the process is stopped. Any of a process's control threads answers for all its
 * communicators, so an observer can follow waits from one to another. */
#ifndef TUTTI_RAS_STATUS_H
#define TUTTI_RAS_STATUS_H

#include "core/bootstrap/observer.h"
#include "core/bootstrap/rpc.h"
#include "core/comm/comm.h"

#define TUTTI_STATUS_FILE "tutti-status"

enum { TUTTI_CARDS_ON_FILE = 24 };

/* The first member must stay in every version. */
struct tutti_status_file {
    uint32_t wire_version, link_local_interface;
    uint64_t init;                                /* the communicator, until the rank has joined it; then 0 */
    struct tutti_card cards[TUTTI_CARDS_ON_FILE]; /* its own first; the unused ones are zeros */
};

/* A recovery waits out of band, for some of the ranks from `first` to before `end`. */
struct tutti_rpc_wait {
    char function[32]; /* empty if there is none */
    int32_t first, end;
    int64_t since;
};

/* A reply has this for each communicator. Each `since` in it says how long ago that was. */
struct tutti_comm_status {
    uint64_t comm; /* the same on all ranks in its init, and on all that have joined. It must not be shown. */
    struct tutti_card own;
    struct tutti_card root; /* only its address and key, and only until the peer infos have arrived */
    struct tutti_comm_name name;
    int32_t rank, nranks;
    int32_t thread, device; /* as in the communicator */
    uint32_t sequence;      /* of the last collective that it has called */
    uint8_t has_joined, has_failed, is_in_call;
    uint8_t has_queued_calls;           /* or is non-blocking, so that the program need not be waiting when a call is */
    int64_t active_since;               /* its last call, to within a second, or else the start of its init */
    struct tutti_call_entry last_call;  /* numbered 0 if there is none */
    struct tutti_signature made_by_all; /* the last call that it knows all ranks to have made, or numbered 0 */
    struct tutti_waits waits[TUTTI_WAITER_COUNT];
    struct tutti_rpc_wait rpc_wait;
    char failure[TUTTI_MESSAGE_BYTES];
};

/* The payload of TUTTI_STATUS. */
struct tutti_process_status {
    int32_t main_thread; /* its state, as a letter from /proc; or 0 */
    int32_t comm_count;
    struct tutti_comm_status comms[];
};

/* Other control threads read this, under TUTTI_LOCK_STATUS. */
struct tutti_status {
    TAILQ_ENTRY(tutti_status) node;
    ncclComm_t comm;                  /* null until it is listed */
    bool wants_file, has_filed_peers; /* these two belong to its own thread */
    uint64_t calls_seen;
    int64_t active_since;
    struct tutti_rpc_wait rpc_wait;
};

extern const struct tutti_service tutti_status_service;

/* Runs an RPC that waits for its whole range of ranks to make a call, and shows observers that wait. */
ncclResult_t tutti_status_run_rpc(ncclComm_t comm, const char *function, const struct tutti_rpc *rpc);

#endif
