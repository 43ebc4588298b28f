/* Notices that a rank's control thread hands to any peer that comes for one, or keeps that peer waiting for. This is
 * how ranks agree on something once their connections are gone. Start from zeros. */
#ifndef TUTTI_COMM_KVS_H
#define TUTTI_COMM_KVS_H

#include "core/bootstrap/event_loop.h"

#include <pthread.h>

enum tutti_key_kind {
    TUTTI_KEY_VOTE,       /* for the leader that is its subject: empty, or the verdict */
    TUTTI_KEY_VERDICT,    /* struct tutti_verdict */
    TUTTI_KEY_COLOR,      /* a color and a key */
    TUTTI_KEY_COLORS,     /* those of all ranks */
    TUTTI_KEY_RENDEZVOUS, /* struct tutti_contact: the root of a split */
    TUTTI_KEY_GROWTH,     /* the same for a grow, with rank 0 */
    TUTTI_KEY_SHRINK,     /* a rank's terms, and the leader's root */
    TUTTI_KEY_SETTLED,    /* empty: every survivor has the verdict */
};
enum { TUTTI_ANY_SUBJECT = -1 };

struct tutti_kvs {
    pthread_mutex_t lock;
    struct tutti_kvs_entry *notices; /* newest first */
    bool has_withheld;
    struct tutti_key withheld;
};

/* For any thread, which then rings the control thread's doorbell. */
ncclResult_t tutti_kvs_post(struct tutti_kvs *kvs, struct tutti_key key, const void *data, size_t size);
/* The subject is the reader's rank, and each has its own generation. */
ncclResult_t tutti_kvs_post_to_each(struct tutti_kvs *kvs, enum tutti_key_kind kind, const uint32_t *generations,
                                    int nranks, const void *data, size_t size);
/* Needs no memory. Those who come for the notice get one byte instead, until another is withheld. */
void tutti_kvs_withhold(struct tutti_kvs *kvs, struct tutti_key key);
int tutti_kvs_count_readers(struct tutti_kvs *kvs, struct tutti_key key);

/* For the control thread: a TUTTI_FETCH or a TUTTI_POST; and after every poll, answering those who wait. */
bool tutti_kvs_on_message(struct tutti_kvs *kvs, struct tutti_oob_connection *from, enum tutti_message type,
                          const char *payload, size_t size);
void tutti_kvs_serve(struct tutti_kvs *kvs, struct tutti_event_loop *loop);
void tutti_kvs_free(struct tutti_kvs *kvs);

#endif
