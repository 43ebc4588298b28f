#include "core/bootstrap/observer.h"

#include "core/bootstrap/names.h"

#include <string.h>

struct tutti_card tutti_card_of(const struct tutti_peer_info *info) {
    struct tutti_card card = {.process = info->process,
                              .key = info->contact.secret.words[0],
                              .address = info->contact.address,
                              .pid = info->pid,
                              .job_rank = tutti_job_rank(info)};
    memcpy(card.host, info->host, sizeof card.host);
    return card;
}

static size_t cards_bytes(int count) {
    return sizeof(struct tutti_cards) + (size_t)count * sizeof(struct tutti_card);
}

struct tutti_cards *tutti_cards_make(uint64_t comm, const struct tutti_peer_info *infos, int first_rank, int count) {
    struct tutti_cards *cards = malloc(cards_bytes(count));
    if (cards)
        *cards = (struct tutti_cards){comm, first_rank, count};
    for (int i = 0; cards && i < count; i++)
        cards->list[i] = tutti_card_of(&infos[i]);
    return cards;
}

void tutti_cards_send(struct tutti_oob_connection *to, struct tutti_cards *cards) {
    if (cards)
        tutti_loop_send(to, TUTTI_CARDS, cards, cards_bytes(cards->count));
    else
        tutti_loop_cut(to);
    free(cards);
}
