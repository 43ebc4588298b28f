/* An observer, such as `tutti status`, is an RPC client that may only ask about a job. It greets with the first half of
 * a listener's secret, so it cannot join, fail or change a communicator. A card tells it where one rank listens. */
#ifndef TUTTI_BOOTSTRAP_OBSERVER_H
#define TUTTI_BOOTSTRAP_OBSERVER_H

#include "core/bootstrap/event_loop.h"

struct tutti_card {
    uint64_t process; /* as in the peer info; 0 if the rank has not come */
    uint64_t key;     /* the half of the secret */
    struct tutti_address address;
    int32_t pid, job_rank;
    char host[TUTTI_HOST_BYTES];
};

/* The payload of TUTTI_CARDS. */
struct tutti_cards {
    uint64_t comm;             /* as in the question */
    int32_t first_rank, count; /* the second is 0 if the answerer has none */
    struct tutti_card list[];
};

struct tutti_card tutti_card_of(const struct tutti_peer_info *info);
/* Makes the payload of TUTTI_CARDS from the peer infos of consecutive ranks. Returns null if memory ran out. */
struct tutti_cards *tutti_cards_make(uint64_t comm, const struct tutti_peer_info *infos, int first_rank, int count);
/* Sends the cards and frees them. For null, it cuts the observer off. */
void tutti_cards_send(struct tutti_oob_connection *to, struct tutti_cards *cards);

static inline struct tutti_contact tutti_card_contact(const struct tutti_card *card) {
    return (struct tutti_contact){{{card->key, 0}}, card->address, 0};
}

#endif
