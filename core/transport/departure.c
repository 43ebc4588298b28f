/* Builds the error for a call that needs a rank which has died, aborted or destroyed its communicator. */
#include "core/transport/peers.h"

static const char died[] = "died, or ended without destroying its communicator";

struct tutti_departure_text tutti_departure_describe(const struct tutti_peers *peers, int rank,
                                                     enum tutti_departure how) {
    struct tutti_departure_text out = {""};
    int first_dead = peers->first_dead;
    bool follows_a_death = first_dead != TUTTI_NO_RANK && first_dead != rank;
    if (follows_a_death)
        tutti_append(out.text, sizeof out.text, "%s %s; and ", tutti_oob_name(peers->oob, first_dead).text, died);
    tutti_append(out.text, sizeof out.text, "%s %s", tutti_oob_name(peers->oob, rank).text,
                 how == TUTTI_DIED || rank == first_dead ? died
                 : follows_a_death                       ? "left"
                 : how == TUTTI_ABORTED                  ? "aborted its communicator"
                                                         : "destroyed its communicator or exited");
    return out;
}

void tutti_departure_fail(const struct tutti_peers *peers, int rank, enum tutti_departure how,
                          const struct tutti_signature *call) {
    tutti_health_fail(peers->oob->health, ncclRemoteError, "%s%s%s", tutti_departure_describe(peers, rank, how).text,
                      call ? ", without its part in " : "", call ? tutti_call_describe(peers->oob, call).text : "");
}

void tutti_peer_fail_for_leaving(const struct tutti_peer *peer, const struct tutti_signature *call) {
    tutti_departure_fail(peer->peers, peer->rank, peer->departure, call);
}
