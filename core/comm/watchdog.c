#include "core/comm/watchdog.h"

#include "core/transport/mismatch.h"
#include "core/util/system.h"

#define AUDIT_INTERVAL TUTTI_SECOND
#define INQUIRY_INTERVAL (200 * TUTTI_MILLISECOND)
#define SILENCE (500 * TUTTI_MILLISECOND)
enum { MAX_CLAIMS = TUTTI_CALL_LOG_LENGTH + TUTTI_WAITER_COUNT * TUTTI_MAX_WAITS, PEERS_NAMED = 4 };

struct claims {
    size_t count;
    struct tutti_entry entries[MAX_CLAIMS];
};

static bool are_neighbours(const struct tutti_oob *oob, int rank) {
    unsigned ahead = (unsigned)((rank - oob->rank + oob->nranks) % oob->nranks), behind = oob->nranks - ahead;
    return !(ahead & (ahead - 1)) || !(behind & (behind - 1));
}

static void offer(struct claims *claims, const struct tutti_entry *entry, int rank, bool with_collectives) {
    if (entry->signature.collective == TUTTI_SEND_RECV ? entry->peer == rank : with_collectives)
        claims->entries[claims->count++] = *entry;
}

static bool awaits(const struct tutti_call_log_copy *call_log, int rank) {
    for (const struct tutti_waits *waits = call_log->waits; waits < call_log->waits + TUTTI_WAITER_COUNT; waits++)
        for (int i = 0; i < tutti_waits_listed(waits); i++)
            if (waits->entries[i].peer == rank)
                return true;
    return false;
}

static void send_claims(struct tutti_peers *peers, const struct tutti_call_log_copy *call_log,
                        struct tutti_oob_connection *to, bool awaited) {
    struct tutti_peer *peer = tutti_peers_get(peers, to->rank);
    if (!peer || peer->audit.asked_at || peer->has_left)
        return;
    struct claims claims;
    bool with_collectives = awaited || are_neighbours(peers->oob, to->rank);
    claims.count = 0;
    for (uint64_t number = tutti_max(call_log->first, peer->audit.claimed); number < call_log->end; number++)
        offer(&claims, tutti_call_log_at(call_log, number), to->rank, with_collectives);
    for (const struct tutti_waits *waits = call_log->waits; waits < call_log->waits + TUTTI_WAITER_COUNT; waits++)
        for (int i = 0; i < tutti_waits_listed(waits); i++)
            offer(&claims, &waits->entries[i], to->rank, with_collectives);
    peer->audit.claimed = call_log->end;
    if (!claims.count)
        return;
    peer->audit.asked_at = tutti_now();
    tutti_loop_send(to, TUTTI_CLAIMS, claims.entries, claims.count * sizeof *claims.entries);
}

static void send_all_claims(struct tutti_peers *peers, const struct tutti_call_log_copy *call_log, bool to_all) {
    for (struct tutti_oob_connection *to = peers->oob->loop.connections; to; to = to->next) {
        if (to->rank < 0 || to->rank >= peers->oob->nranks || !tutti_oob_connection_is_live(to))
            continue;
        bool awaited = awaits(call_log, to->rank);
        if (awaited || to_all)
            send_claims(peers, call_log, to, awaited);
    }
}

/* Keeps the account that has come the shortest way. One that goes round a circle of waiting ranks dies out. */
static void add_blame(struct tutti_blames *blames, struct tutti_blame blame, int nranks) {
    struct tutti_blame *place = blames->list;
    while (place < blames->list + blames->count && place->rank != blame.rank)
        place++;
    bool is_new = place == blames->list + blames->count;
    if (++blame.hops > (uint32_t)nranks || (is_new ? blames->count == TUTTI_MAX_BLAMES : place->hops <= blame.hops))
        return;
    *place = blame;
    blames->count += is_new;
}

static void gather_blames(const struct tutti_peers *peers, const struct tutti_waits *waits,
                          struct tutti_blames *blames) {
    for (int i = 0; i < tutti_waits_listed(waits); i++) {
        const struct tutti_peer *peer = peers->by_rank[waits->entries[i].peer];
        if (peer && peer->audit.asked_at && tutti_now() - peer->audit.asked_at > SILENCE)
            add_blame(blames, (struct tutti_blame){.rank = peer->rank, .silent = true}, peers->oob->nranks);
        else if (peer && peer->audit.answered_at >= waits->since)
            for (uint64_t j = 0; j < peer->audit.blames.count; j++)
                add_blame(blames, peer->audit.blames.list[j], peers->oob->nranks);
    }
}

static void answer(struct tutti_peers *peers, const struct tutti_call_log_copy *call_log,
                   struct tutti_oob_connection *to) {
    struct tutti_blames blames = {0};
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++)
        gather_blames(peers, &call_log->waits[waiter], &blames);
    if (!call_log->waits[TUTTI_CALLER].count && !call_log->waits[TUTTI_KERNELS].count) {
        struct tutti_blame *own = &blames.list[blames.count++];
        own->rank = peers->oob->rank;
        if (call_log->first < call_log->end)
            own->last_call = tutti_call_log_at(call_log, call_log->end - 1)->signature;
    }
    tutti_loop_send(to, TUTTI_BLAME, &blames, sizeof blames);
}

static void describe_blames(const struct tutti_peers *peers, const struct tutti_waits *waits, char *text, size_t size) {
    struct tutti_blames blames = {0};
    gather_blames(peers, waits, &blames);
    if (!blames.count)
        tutti_append(text, size, ". Those ranks are waiting too, perhaps in a circle: check the order of the calls");
    for (const struct tutti_blame *blame = blames.list; blame < blames.list + blames.count; blame++) {
        tutti_append(text, size, "%s %s, ", blame == blames.list ? ". It is held up by" : "; and by",
                     tutti_oob_name(peers->oob, blame->rank).text);
        if (blame->silent)
            tutti_append(text, size, "which does not answer, and may be stopped");
        else if (!blame->last_call.sequence)
            tutti_append(text, size, "which has made no call");
        else
            tutti_append(text, size, "whose last call was %s", tutti_signature_describe(&blame->last_call).text);
    }
}

static void describe_stall(const struct tutti_peers *peers, const struct tutti_waits *waits, int seconds,
                           const char *setting, char text[TUTTI_MESSAGE_BYTES]) {
    const size_t size = TUTTI_MESSAGE_BYTES;
    *text = '\0';
    tutti_append(text, size, "%s made no progress for %d s (%s), waiting",
                 tutti_signature_describe(&waits->entries->signature).text, seconds, setting);
    for (int i = 0; i < waits->count && i < PEERS_NAMED; i++)
        tutti_append(text, size, "%s %s %s", i ? "," : "", waits->entries[i].sends ? "to send to" : "to receive from",
                     tutti_oob_name(peers->oob, waits->entries[i].peer).text);
    if (waits->count > PEERS_NAMED)
        tutti_append(text, size, ", and more");
    describe_blames(peers, waits, text, size);
}

static bool is_timed(const struct tutti_watchdog *watchdog, const struct tutti_waits *waits) {
    bool is_any_on_host = false;
    for (int i = 0; i < tutti_waits_listed(waits); i++)
        is_any_on_host |= !waits->entries[i].signature.on_gpu;
    return is_any_on_host || watchdog->times_gpu_calls;
}

static void judge(struct tutti_watchdog *watchdog, const struct tutti_waits *waits, int64_t *warned_of) {
    const struct tutti_settings *settings = watchdog->peers->settings;
    struct tutti_health *health = watchdog->peers->oob->health;
    int64_t seconds = (tutti_now() - waits->since) / TUTTI_SECOND;
    char text[TUTTI_MESSAGE_BYTES];
    if (settings->timeout && seconds >= settings->timeout && is_timed(watchdog, waits)) {
        describe_stall(watchdog->peers, waits, settings->timeout, "TUTTI_TIMEOUT", text);
        tutti_health_fail(health, ncclTimeout, "%s", text);
    } else if (settings->stall_warning && seconds >= settings->stall_warning && *warned_of != waits->since) {
        *warned_of = waits->since;
        describe_stall(watchdog->peers, waits, settings->stall_warning, "TUTTI_STALL_WARNING", text);
        tutti_log(NCCL_LOG_WARN, "%s: %s", health->who, text);
    }
}

int64_t tutti_watchdog_advance(struct tutti_watchdog *watchdog) {
    struct tutti_call_log_copy call_log;
    int64_t now = tutti_now();
    if (tutti_health_result(watchdog->peers->oob->health))
        return TUTTI_NEVER;
    if (!watchdog->last_audit)
        watchdog->last_audit = now;
    if (now < watchdog->last_inquiry + INQUIRY_INTERVAL)
        return watchdog->last_inquiry + INQUIRY_INTERVAL;
    tutti_call_log_read(&watchdog->peers->call_log, &call_log);
    bool audits = now >= watchdog->last_audit + AUDIT_INTERVAL, waiting = false;
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++) {
        waiting |= call_log.waits[waiter].count > 0;
        if (call_log.waits[waiter].count)
            judge(watchdog, &call_log.waits[waiter], &watchdog->warned_of[waiter]);
    }
    if (audits || waiting)
        send_all_claims(watchdog->peers, &call_log, audits);
    if (audits)
        watchdog->last_audit = now;
    if (waiting)
        watchdog->last_inquiry = now;
    return waiting ? now + INQUIRY_INTERVAL : watchdog->last_audit + AUDIT_INTERVAL;
}

void tutti_watchdog_finish(struct tutti_watchdog *watchdog) {
    struct tutti_call_log_copy call_log;
    tutti_call_log_read(&watchdog->peers->call_log, &call_log);
    send_all_claims(watchdog->peers, &call_log, true);
}

static bool take_claims(struct tutti_peers *peers, struct tutti_oob_connection *from, const char *payload,
                        size_t size) {
    struct tutti_call_log_copy call_log;
    struct tutti_entry claim;
    if (size % sizeof claim || size / sizeof claim > MAX_CLAIMS)
        return false;
    tutti_call_log_read(&peers->call_log, &call_log);
    for (const char *at = payload; at < payload + size; at += sizeof claim) {
        memcpy(&claim, at, sizeof claim);
        tutti_mismatch_check(peers->oob, &call_log, from->rank, &claim);
    }
    answer(peers, &call_log, from);
    return true;
}

static bool take_blames(struct tutti_peers *peers, int from, const char *payload, size_t size) {
    struct tutti_peer *peer = tutti_peers_get(peers, from);
    struct tutti_blames blames;
    if (!peer || size != sizeof blames)
        return false;
    memcpy(&blames, payload, size);
    for (uint64_t i = 0; i < blames.count; i++)
        if (i == TUTTI_MAX_BLAMES || blames.list[i].rank < 0 || blames.list[i].rank >= peers->oob->nranks)
            return false;
    peer->audit.blames = blames;
    peer->audit.asked_at = 0;
    peer->audit.answered_at = tutti_now();
    return true;
}

bool tutti_watchdog_on_message(struct tutti_watchdog *watchdog, struct tutti_oob_connection *from,
                               enum tutti_message type, const char *payload, size_t size) {
    return type == TUTTI_CLAIMS ? take_claims(watchdog->peers, from, payload, size)
                                : take_blames(watchdog->peers, from->rank, payload, size);
}
