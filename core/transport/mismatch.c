#include "core/transport/mismatch.h"

static bool is_message(const struct tutti_signature *signature) {
    return signature->collective == TUTTI_SEND_RECV;
}

static void show_both(const struct tutti_mesh *mesh, int peer, const struct tutti_signature *own,
                      const struct tutti_signature *other) {
    tutti_health_fail(
        mesh->health, ncclInvalidUsage, "the ranks' calls differ: this rank called %s, but %s called %s%s",
        tutti_signature_describe(own).text, tutti_mesh_name(mesh, peer).text, tutti_signature_describe(other).text,
        own->on_gpu != other->on_gpu                      ? ". One has host buffers, and the other GPU buffers"
        : own->on_gpu && own->sequence != other->sequence ? ". If graphs are replayed, check their order"
                                                          : "");
}

static bool is_counterpart(const struct tutti_entry *own, int peer, const struct tutti_entry *claim) {
    if (own->signature.sequence != claim->signature.sequence ||
        is_message(&own->signature) != is_message(&claim->signature))
        return false;
    return !is_message(&own->signature) || (own->peer == peer && own->sends != claim->sends);
}

static const struct tutti_entry *find_counterpart(const struct tutti_journal_copy *journal, int peer,
                                                  const struct tutti_entry *claim) {
    for (uint64_t number = journal->first; number < journal->end; number++)
        if (is_counterpart(tutti_journal_at(journal, number), peer, claim))
            return tutti_journal_at(journal, number);
    /* A GPU may be stuck in a call that the program made long ago. */
    const struct tutti_waits *waits = &journal->waits[TUTTI_KERNELS];
    for (int i = 0; i < tutti_waits_listed(waits); i++)
        if (is_counterpart(&waits->entries[i], peer, claim))
            return &waits->entries[i];
    return NULL;
}

/* Whether the journal has collectives from both sides of a number. */
static bool surrounds(const struct tutti_journal_copy *journal, uint32_t sequence) {
    bool before = journal->first == 0, after = false;
    for (uint64_t number = journal->first; number < journal->end; number++) {
        const struct tutti_signature *signature = &tutti_journal_at(journal, number)->signature;
        int32_t distance = is_message(signature) ? 0 : (int32_t)(signature->sequence - sequence);
        before |= distance < 0;
        after |= distance > 0;
    }
    return before && after;
}

void tutti_mismatch_check(const struct tutti_mesh *mesh, const struct tutti_journal_copy *journal, int peer,
                          const struct tutti_entry *claim) {
    const struct tutti_entry *own = find_counterpart(journal, peer, claim);
    if (own && !tutti_signatures_match(&own->signature, &claim->signature))
        show_both(mesh, peer, &own->signature, &claim->signature);
    else if (!own && !is_message(&claim->signature) && surrounds(journal, claim->signature.sequence))
        tutti_health_fail(mesh->health, ncclInvalidUsage,
                          "the ranks' calls differ: %s called %s, but this rank's call of that number was rejected",
                          tutti_mesh_name(mesh, peer).text, tutti_signature_describe(&claim->signature).text);
}

void tutti_mismatch_report(struct tutti_peers *peers, int peer, const struct tutti_signature *own,
                           const struct tutti_signature *heard) {
    /* The ranks parted at the earlier of the two calls, which the rank that has passed it can look up. */
    int32_t lead = is_message(own) ? 0 : (int32_t)(own->sequence - heard->sequence);
    struct tutti_entry earlier = {.signature = tutti_signature_of_call(lead > 0 ? *heard : *own)};
    if (lead > 0) {
        struct tutti_journal_copy journal;
        tutti_journal_read(&peers->journal, &journal);
        tutti_mismatch_check(peers->mesh, &journal, peer, &earlier);
    } else if (lead < 0) {
        tutti_mesh_post(peers->mesh, peer, TUTTI_CLAIMS, &earlier, sizeof earlier);
        tutti_peers_await_cause(peers, peer);
    }
    show_both(peers->mesh, peer, own, heard);
}
