#include "core/transport/credit.h"

static bool on_credit(void *peers, struct tutti_oob_connection *from, const void *bytes, size_t size) {
    struct tutti_peer *peer = tutti_peers_get(peers, from->rank);
    if (peer)
        peer->credit += *(const uint64_t *)bytes;
    return true;
}

static bool on_inquiry(void *peers, struct tutti_oob_connection *from, const void *payload, size_t size) {
    const struct tutti_peer *peer = tutti_peers_get(peers, from->rank);
    const uint64_t freed = peer ? peer->freed : 0;
    tutti_loop_send(from, TUTTI_CREDIT_ANSWER, &freed, sizeof freed);
    return true;
}

static bool on_answer(void *peers, struct tutti_oob_connection *from, const void *freed, size_t size) {
    struct tutti_peer *peer = tutti_peers_get(peers, from->rank);
    if (!peer)
        return true;
    peer->answered_credit = *(const uint64_t *)freed;
    peer->answers++;
    return true;
}

const struct tutti_service tutti_credit_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_CREDIT, false, sizeof(uint64_t), on_credit},
                                               {TUTTI_CREDIT_INQUIRY, false, 0, on_inquiry},
                                               {TUTTI_CREDIT_ANSWER, false, sizeof(uint64_t), on_answer},
                                               {0}}};
