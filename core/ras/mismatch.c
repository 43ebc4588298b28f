#include "core/ras/ras.h"

static bool is_message(const struct tutti_signature *signature) {
    return tutti_has_peer(signature->collective);
}

static void show_both(const struct tutti_oob *oob, int peer, const struct tutti_signature *own,
                      const struct tutti_signature *other) {
    tutti_health_fail(oob->health, ncclInvalidUsage, "the ranks' calls differ: this rank called %s, but %s called %s%s",
                      tutti_call_describe(oob, own).text, tutti_oob_name(oob, peer).text,
                      tutti_call_describe(oob, other).text,
                      own->on_gpu != other->on_gpu ? ". One has host buffers, and the other GPU buffers"
                      : own->on_gpu && own->sequence != other->sequence ? ". If graphs are replayed, check their order"
                                                                        : "");
}

/* Only the matching layer knows which messages with tags belong together. */
static bool is_counterpart(const struct tutti_call_entry *own, int peer, const struct tutti_call_entry *peer_call) {
    if (own->signature.sequence != peer_call->signature.sequence ||
        is_message(&own->signature) != is_message(&peer_call->signature) || tutti_signature_has_tag(&own->signature) ||
        tutti_signature_has_tag(&peer_call->signature))
        return false;
    return !is_message(&own->signature) || (own->peer == peer && own->sends != peer_call->sends);
}

static const struct tutti_call_entry *find_counterpart(const struct tutti_call_log_copy *call_log, int peer,
                                                       const struct tutti_call_entry *peer_call) {
    for (uint64_t number = call_log->first; number < call_log->end; number++)
        if (is_counterpart(tutti_call_log_at(call_log, number), peer, peer_call))
            return tutti_call_log_at(call_log, number);
    /* A GPU may be stuck in a call that the program made long ago. */
    const struct tutti_waits *waits = &call_log->waits[TUTTI_DEVICE];
    for (int i = 0; i < tutti_waits_listed(waits); i++)
        if (is_counterpart(&waits->entries[i], peer, peer_call))
            return &waits->entries[i];
    return NULL;
}

/* Returns true if the call log covers the collectives both before and after a sequence number. */
static bool surrounds(const struct tutti_call_log_copy *call_log, uint32_t sequence) {
    bool before = call_log->first == 0, after = false;
    for (uint64_t number = call_log->first; number < call_log->end; number++) {
        const struct tutti_signature *signature = &tutti_call_log_at(call_log, number)->signature;
        int32_t distance = is_message(signature) ? 0 : (int32_t)(signature->sequence - sequence);
        before |= distance < 0;
        after |= distance > 0;
    }
    return before && after;
}

void tutti_mismatch_check(const struct tutti_oob *oob, const struct tutti_call_log_copy *call_log, int peer,
                          const struct tutti_call_entry *peer_call) {
    if (tutti_is_one_sided(peer_call->signature.collective))
        return;
    const struct tutti_call_entry *own = find_counterpart(call_log, peer, peer_call);
    if (own && !tutti_calls_match(&own->signature, &peer_call->signature))
        show_both(oob, peer, &own->signature, &peer_call->signature);
    else if (!own && !is_message(&peer_call->signature) && surrounds(call_log, peer_call->signature.sequence))
        tutti_health_fail(oob->health, ncclInvalidUsage,
                          "the ranks' calls differ: %s called %s, but this rank's call of that number was rejected",
                          tutti_oob_name(oob, peer).text, tutti_call_describe(oob, &peer_call->signature).text);
}

/* Returns a receive's signature with the program's own count and type, if the call log still has the call. */
static struct tutti_signature as_given(const struct tutti_call_log_copy *call_log, int peer,
                                       const struct tutti_signature *expected) {
    const struct tutti_call_entry *logged =
        find_counterpart(call_log, peer, &(struct tutti_call_entry){*expected, .sends = true});
    return logged ? tutti_signature_with_type(*expected, logged->signature.type) : *expected;
}

/* A GPU's transfers do not say which type the program gave, so the sender can describe the difference better. */
static bool lacks_given_type(const struct tutti_signature *heard) {
    return heard->on_gpu && !tutti_reduces(heard->collective) && heard->collective < TUTTI_ALL_TO_ALL_V;
}

void tutti_mismatch_report(struct tutti_peers *peers, int peer, const struct tutti_signature *own,
                           const struct tutti_signature *heard) {
    /* The ranks diverged at the earlier of the two calls. The rank that is ahead looks that call up in its log. */
    int32_t lead = is_message(own) ? 0 : (int32_t)(own->sequence - heard->sequence);
    struct tutti_call_log_copy call_log;
    ncclComm_t comm = (ncclComm_t)((char *)peers - offsetof(struct ncclComm, peers));
    tutti_call_log_read(&comm->context.call_log, &call_log);
    const struct tutti_signature given = as_given(&call_log, peer, own);
    struct tutti_call_entry earlier = {.signature = tutti_signature_of_call(lead > 0 ? *heard : given)};
    if (lead > 0) {
        tutti_mismatch_check(peers->oob, &call_log, peer, &earlier);
    } else if (lead < 0 || lacks_given_type(heard)) {
        tutti_oob_post(peers->oob, peer, TUTTI_RECENT_CALLS, &earlier, sizeof earlier);
        tutti_peers_await_cause(peers, peer);
    }
    show_both(peers->oob, peer, &given, heard);
}
