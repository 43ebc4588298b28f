/* Notices that a rank's watcher hands to any peer that comes for one, or keeps that peer waiting for. This is how ranks
 * agree on something once their connections are gone. Start from zeros. */
#ifndef TUTTI_COMM_BULLETIN_H
#define TUTTI_COMM_BULLETIN_H

#include "core/bootstrap/hub.h"

#include <pthread.h>

enum tutti_notice_kind {
    TUTTI_NOTICE_VOTE,    /* for the leader that is its subject: empty, or the verdict */
    TUTTI_NOTICE_VERDICT, /* struct tutti_verdict */
    TUTTI_NOTICE_WISH,    /* a color and a key */
    TUTTI_NOTICE_WISHES,  /* those of all ranks */
    TUTTI_NOTICE_MEETING, /* struct tutti_contact: the root of a split */
    TUTTI_NOTICE_GROWTH,  /* the same for a grow, with rank 0 */
    TUTTI_NOTICE_SHRINK,  /* a rank's terms, and the leader's root */
    TUTTI_NOTICE_SETTLED, /* empty: every survivor has the verdict */
};
enum { TUTTI_ANY_SUBJECT = -1 };

struct tutti_bulletin {
    pthread_mutex_t lock;
    struct tutti_notice *notices; /* newest first */
    bool has_withheld;
    struct tutti_topic withheld;
};

/* For any thread, which then rings the watcher's bell. */
ncclResult_t tutti_bulletin_post(struct tutti_bulletin *bulletin, struct tutti_topic topic, const void *data,
                                 size_t size);
/* The subject is the reader's rank, and each has its own generation. */
ncclResult_t tutti_bulletin_post_to_each(struct tutti_bulletin *bulletin, enum tutti_notice_kind kind,
                                         const uint32_t *generations, int nranks, const void *data, size_t size);
/* Needs no memory. Those who come for the notice get one byte instead, until another is withheld. */
void tutti_bulletin_withhold(struct tutti_bulletin *bulletin, struct tutti_topic topic);
int tutti_bulletin_count_readers(struct tutti_bulletin *bulletin, struct tutti_topic topic);

/* For the watcher: a TUTTI_FETCH or a TUTTI_POST; and after every poll, answering those who wait. */
bool tutti_bulletin_on_message(struct tutti_bulletin *bulletin, struct tutti_oob_connection *from,
                               enum tutti_message type, const char *payload, size_t size);
void tutti_bulletin_serve(struct tutti_bulletin *bulletin, struct tutti_hub *hub);
void tutti_bulletin_free(struct tutti_bulletin *bulletin);

#endif
