/* A key-value store, like PMI's, in which each rank keeps its own values. A rank's control thread hands a value to any
 * rank that asks for it, or keeps that rank waiting until the value is put. The store needs no connection of the
 * communicator and no rank in between, so it works after a failure. Callers keep the communicator open. */
#ifndef TUTTI_RAS_KVS_H
#define TUTTI_RAS_KVS_H

#include "core/bootstrap/rpc.h"
#include "core/comm/comm.h"

enum tutti_key_kind {
    TUTTI_KEY_VOTE,    /* for the leader that is its subject: empty, or the verdict */
    TUTTI_KEY_VERDICT, /* struct tutti_verdict */
    TUTTI_KEY_SETTLED, /* empty: every survivor has the verdict */
    TUTTI_KEY_ITEM,    /* a rank's item in an all-gather */
    TUTTI_KEY_ITEMS,   /* at rank 0: the items of all ranks */
    TUTTI_KEY_GROWTH,  /* at rank 0: the struct tutti_contact of a grow's root */
    TUTTI_KEY_SHRINK,  /* a rank's terms, and the leader's root */
};

enum { TUTTI_ANY_SUBJECT = -1 };

struct tutti_key {
    uint32_t kind, generation;
    int32_t subject;
};

/* The RPC that puts a contact into another rank's store. */
struct tutti_kvs_put {
    struct tutti_key key;
    struct tutti_contact value;
};

struct tutti_kvs {
    pthread_mutex_t lock;
    TAILQ_HEAD(, tutti_kvs_entry) entries; /* newest first */
    bool has_withheld;
    struct tutti_key withheld;
};

extern const struct tutti_service tutti_kvs_service;
void tutti_kvs_close(struct tutti_kvs *kvs);

/* ---- This rank's store ---- */

ncclResult_t tutti_kvs_put(ncclComm_t comm, struct tutti_key key, const void *value, size_t size);
/* Puts one value under a key for each rank. The subject is the reader's rank, and each reader has its own generation.
 */
ncclResult_t tutti_kvs_put_for_each(ncclComm_t comm, enum tutti_key_kind kind, const uint32_t *generations,
                                    const void *value, size_t size);
/* Needs no memory. Ranks that ask for the key get one byte instead, until another key is withheld. */
void tutti_kvs_withhold(ncclComm_t comm, struct tutti_key key);
/* Waits a moment for so many readers of a key, in case the program is about to destroy the communicator. */
void tutti_kvs_await_readers(ncclComm_t comm, struct tutti_key key, int readers);

/* ---- Other ranks' stores ---- */

/* Describes an RPC that gets a key from the ranks first to end - 1, and waits for TUTTI_TIMEOUT. The caller adds
 * `take`. */
struct tutti_rpc tutti_kvs_request(ncclComm_t comm, const struct tutti_key *key, int first, int end);
/* Gets those ranks' values of `size` bytes, one after the other. Aborting `child`, which may be null, ends the wait. */
ncclResult_t tutti_kvs_get(ncclComm_t comm, ncclComm_t child, const char *function, struct tutti_key key, int first,
                           int end, void *values, size_t size);
/* Reports a reply that is no answer, or is malformed. */
ncclResult_t tutti_kvs_fail(ncclComm_t comm, const char *function, int rank, enum tutti_reply reply);
/* Of the ranks that are `asked`, marks those whose hosts do not answer. */
ncclResult_t tutti_kvs_probe(ncclComm_t comm, const bool *asked, bool *unreachable);
/* An entry of struct tutti_ras_table. */
ncclResult_t tutti_kvs_all_gather(ncclComm_t comm, ncclComm_t child, uint32_t generation, int step, void *items,
                                  size_t item_size);

#endif
