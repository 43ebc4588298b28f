/* Filling in a rank's card, and what the roster of all cards tells. */
#ifndef TUTTI_BOOTSTRAP_CARD_H
#define TUTTI_BOOTSTRAP_CARD_H

#include "core/bootstrap/protocol.h"
#include "core/util/health.h"
#include "core/util/settings.h"

/* Describes the calling thread and its host. The contact and the inbox are left to the caller. */
void tutti_card_fill(struct tutti_card *card, const struct tutti_settings *settings, const char *network);

/* Fails `health` if two ranks differ in something that all must agree on. */
void tutti_roster_check(const struct tutti_card *roster, int nranks, struct tutti_health *health);

static inline bool tutti_cards_may_share(const struct tutti_card *a, const struct tutti_card *b) {
    return a->inbox && b->inbox && a->sharing == b->sharing;
}

/* How many other ranks this one is expected to share memory with. */
int tutti_roster_neighbours(const struct tutti_card *roster, int nranks, int rank);
/* How many ranks each node has, if they are consecutive and the same number; otherwise 0. */
int tutti_roster_node_size(const struct tutti_card *roster, int nranks);
/* How many ranks may run on each of this one's CPUs. */
double tutti_roster_ranks_per_cpu(const struct tutti_card *roster, int nranks, int rank);

#endif
