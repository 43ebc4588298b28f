/* The KVS is a key-value store like PMI's, except that each rank keeps its own values. A rank's control thread sends a
 * value to any rank that asks for it, or holds the reply until the value is put. The KVS uses only direct RPCs, so it
 * works after a failure. Callers keep the communicator open. */
#ifndef TUTTI_RAS_KVS_H
#define TUTTI_RAS_KVS_H

#include "core/bootstrap/rpc.h"
#include "core/comm/comm.h"

enum tutti_key_kind {
    TUTTI_KEY_VOTE,       /* the subject is the leader; the value is empty, or the verdict */
    TUTTI_KEY_VERDICT,    /* struct tutti_verdict */
    TUTTI_KEY_SETTLED,    /* empty: every survivor has the verdict */
    TUTTI_KEY_ITEM,       /* a rank's item in an all-gather */
    TUTTI_KEY_ITEMS,      /* at rank 0: the items of all ranks */
    TUTTI_KEY_SPLIT_ROOT, /* at a color's leader: the struct tutti_contact of its root */
    TUTTI_KEY_GROWTH,     /* at rank 0: the struct tutti_contact of a grow's root */
    TUTTI_KEY_SHRINK,     /* the hash of a rank's list of excluded ranks, and the leader's root */
};

enum { TUTTI_ANY_SUBJECT = -1 };

struct tutti_key {
    uint32_t kind, generation;
    int32_t subject;
};

/* This is the payload of the RPC that puts a contact into another rank's store. */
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
/* Puts one value for all readers. A reader's key has its rank as the subject, and generations[rank]. */
ncclResult_t tutti_kvs_put_for_each(ncclComm_t comm, enum tutti_key_kind kind, const uint32_t *generations,
                                    const void *value, size_t size);
/* Makes the ranks that ask for a missing key get one byte at once, until another key is withheld. It cannot fail. */
void tutti_kvs_withhold(ncclComm_t comm, struct tutti_key key);
/* Waits up to a second for so many readers of a key, in case the program is about to destroy the communicator. */
void tutti_kvs_await_readers(ncclComm_t comm, struct tutti_key key, int readers);

/* ---- Other ranks' stores ---- */

/* Returns an RPC that gets a key from the ranks first to end - 1, within TUTTI_TIMEOUT. The caller sets `take`. */
struct tutti_rpc tutti_kvs_request(ncclComm_t comm, const struct tutti_key *key, int first, int end);
/* Gets those ranks' values of `size` bytes, one after the other. Aborting `child`, which may be null, ends the wait. */
ncclResult_t tutti_kvs_get(ncclComm_t comm, ncclComm_t child, const char *function, struct tutti_key key, int first,
                           int end, void *values, size_t size);
/* Reports that a rank gave no answer or a malformed one, and returns the error. */
ncclResult_t tutti_kvs_fail(ncclComm_t comm, const char *function, int rank, enum tutti_reply reply);
/* Pings the ranks that are `asked`, and marks those whose hosts do not answer. */
ncclResult_t tutti_kvs_probe(ncclComm_t comm, const bool *asked, bool *unreachable);
/* These two are entries of struct tutti_ras_table. */
ncclResult_t tutti_kvs_all_gather(ncclComm_t comm, ncclComm_t child, uint32_t generation, int step, void *items,
                                  size_t item_size);
ncclResult_t tutti_kvs_share_root(ncclComm_t comm, ncclComm_t child, uint32_t generation, int leader,
                                  struct tutti_contact *root);

#endif
