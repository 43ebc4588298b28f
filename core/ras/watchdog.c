#include "core/ras/ras.h"

#define COMPARISON_INTERVAL TUTTI_SECOND
#define INQUIRY_INTERVAL (200 * TUTTI_MILLISECOND)
#define SILENCE (500 * TUTTI_MILLISECOND)
enum { MAX_CALLS = TUTTI_CALL_LOG_LENGTH + TUTTI_WAITER_COUNT * TUTTI_MAX_WAITS, PEERS_NAMED = 4 };

static struct tutti_watched_peer *watched(ncclComm_t comm, int rank) {
    return &tutti_ras_of(comm)->watchdog.peers[rank];
}

static bool is_neighbour(ncclComm_t comm, int rank) {
    unsigned ahead = (unsigned)((rank - comm->rank + comm->nranks) % comm->nranks), behind = comm->nranks - ahead;
    return !(ahead & (ahead - 1)) || !(behind & (behind - 1));
}

static bool concerns(const struct tutti_call_entry *entry, int rank, bool with_collectives) {
    return tutti_has_peer(entry->signature.collective) ? entry->peer == rank : with_collectives;
}

static void send_calls(ncclComm_t comm, const struct tutti_call_log_copy *log, struct tutti_oob_connection *to,
                       bool even_if_not_awaited) {
    struct tutti_watched_peer *peer = watched(comm, to->rank);
    struct tutti_call_entry calls[MAX_CALLS];
    size_t count = 0;
    bool awaited = false;
    TUTTI_FOR_EACH_WAIT (wait, log)
        awaited |= wait->peer == to->rank;
    const struct tutti_peer *known = comm->peers.by_rank[to->rank];
    if (!(awaited || even_if_not_awaited) || peer->asked_at || (known && known->has_left))
        return;
    bool with_collectives = awaited || is_neighbour(comm, to->rank);
    for (uint64_t number = tutti_max(log->first, peer->calls_sent); number < log->end; number++)
        if (concerns(tutti_call_log_at(log, number), to->rank, with_collectives))
            calls[count++] = *tutti_call_log_at(log, number);
    TUTTI_FOR_EACH_WAIT (wait, log)
        if (concerns(wait, to->rank, with_collectives))
            calls[count++] = *wait;
    peer->calls_sent = log->end;
    if (!count)
        return;
    peer->asked_at = tutti_now();
    tutti_loop_send(to, TUTTI_RECENT_CALLS, calls, count * sizeof *calls);
}

static void send_calls_around(ncclComm_t comm, const struct tutti_call_log_copy *log, bool to_all) {
    TUTTI_FOR_EACH (to, &comm->control.oob.loop.connections, node)
        if (tutti_oob_is_live_peer(&comm->control.oob, to))
            send_calls(comm, log, to, to_all);
}

/* Keeps the report of a blocker with the fewest hops. One that goes round a cycle of waiting ranks dies out. */
static void add_blocker(struct tutti_blockers *blockers, struct tutti_blocker blocker, int nranks) {
    struct tutti_blocker *place = blockers->list;
    while (place < blockers->list + blockers->count && place->rank != blocker.rank)
        place++;
    bool is_new = place == blockers->list + blockers->count;
    if (++blocker.hops > (uint32_t)nranks ||
        (is_new ? blockers->count == TUTTI_MAX_BLOCKERS : place->hops <= blocker.hops))
        return;
    *place = blocker;
    blockers->count += is_new;
}

static void gather_blockers(ncclComm_t comm, const struct tutti_waits *waits, struct tutti_blockers *blockers) {
    for (int i = 0; i < tutti_waits_listed(waits); i++) {
        const struct tutti_watched_peer *peer = watched(comm, waits->entries[i].peer);
        if (peer->asked_at && tutti_now() - peer->asked_at > SILENCE)
            add_blocker(blockers, (struct tutti_blocker){.rank = waits->entries[i].peer, .silent = true}, comm->nranks);
        else if (peer->answered_at >= waits->since)
            for (uint64_t j = 0; j < peer->blockers.count; j++)
                add_blocker(blockers, peer->blockers.list[j], comm->nranks);
    }
}

static void describe_stall(ncclComm_t comm, const struct tutti_waits *waits, int seconds, const char *setting,
                           char text[TUTTI_MESSAGE_BYTES]) {
    const struct tutti_oob *oob = &comm->control.oob;
    const size_t size = TUTTI_MESSAGE_BYTES;
    struct tutti_blockers blockers = {0};
    *text = '\0';
    tutti_append(text, size, "%s made no progress for %d s (%s), waiting",
                 tutti_call_describe(oob, &waits->entries->signature).text, seconds, setting);
    for (int i = 0; i < waits->count && i < PEERS_NAMED; i++)
        tutti_append(text, size, "%s %s %s", i ? "," : "", waits->entries[i].sends ? "to send to" : "to receive from",
                     tutti_oob_name(oob, waits->entries[i].peer).text);
    if (waits->count > PEERS_NAMED)
        tutti_append(text, size, ", and more");
    gather_blockers(comm, waits, &blockers);
    if (!blockers.count)
        tutti_append(text, size, ". Those ranks are waiting too, perhaps in a circle: check the order of the calls");
    for (const struct tutti_blocker *blocker = blockers.list; blocker < blockers.list + blockers.count; blocker++) {
        tutti_append(text, size, "%s %s, ", blocker == blockers.list ? ". It is held up by" : "; and by",
                     tutti_oob_name(oob, blocker->rank).text);
        if (blocker->silent)
            tutti_append(text, size, "which does not answer, and may be stopped");
        else if (!blocker->last_call.sequence)
            tutti_append(text, size, "which has made no call");
        else
            tutti_append(text, size, "whose last call was %s", tutti_call_describe(oob, &blocker->last_call).text);
    }
}

/* RCCL lets a kernel wait for ever, so calls on a GPU are timed only if a timeout was asked for. */
static bool is_timed(ncclComm_t comm, const struct tutti_waits *waits) {
    bool is_any_on_host = false;
    for (int i = 0; i < tutti_waits_listed(waits); i++)
        is_any_on_host |= !waits->entries[i].signature.on_gpu;
    return is_any_on_host || comm->options.timeout >= 0 || tutti_settings_find(&comm->settings, "TUTTI_TIMEOUT");
}

static void judge(ncclComm_t comm, const struct tutti_waits *waits, int64_t *warned_of) {
    const struct tutti_settings *settings = &comm->settings;
    int64_t seconds = (tutti_now() - waits->since) / TUTTI_SECOND;
    char text[TUTTI_MESSAGE_BYTES];
    const int later_timeout = comm->later_timeout; /* read first, so that it is never newer than its time */
    const int64_t set_at = later_timeout >= 0 ? comm->timeout_set_at : 0;
    const int timeout = set_at ? later_timeout : is_timed(comm, waits) ? settings->timeout : 0;
    if (timeout && seconds >= timeout && (!set_at || (tutti_now() - set_at) / TUTTI_SECOND >= timeout)) {
        const bool is_own = set_at || comm->options.timeout >= 0;
        describe_stall(comm, waits, timeout, is_own ? "the timeout that the program set" : "TUTTI_TIMEOUT", text);
        tutti_health_fail(&comm->health, ncclTimeout, "%s", text);
    } else if (settings->stall_warning && seconds >= settings->stall_warning && *warned_of != waits->since) {
        *warned_of = waits->since;
        describe_stall(comm, waits, settings->stall_warning, "TUTTI_STALL_WARNING", text);
        tutti_log(NCCL_LOG_WARN, "%s: %s", tutti_health_speaker(&comm->health).text, text);
    }
}

static int64_t advance(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_watchdog *watchdog = &tutti_ras_of(comm)->watchdog;
    struct tutti_call_log_copy log;
    int64_t now = tutti_now();
    if (tutti_health_result(&comm->health))
        return TUTTI_NEVER;
    if (!watchdog->last_comparison)
        watchdog->last_comparison = now;
    if (now < watchdog->last_inquiry + INQUIRY_INTERVAL)
        return watchdog->last_inquiry + INQUIRY_INTERVAL;
    tutti_call_log_read(&comm->context.call_log, &log);
    bool compares = now >= watchdog->last_comparison + COMPARISON_INTERVAL, waiting = false;
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++) {
        waiting |= log.waits[waiter].count > 0;
        if (log.waits[waiter].count)
            judge(comm, &log.waits[waiter], &watchdog->warned_of[waiter]);
    }
    if (compares || waiting)
        send_calls_around(comm, &log, compares);
    if (compares)
        watchdog->last_comparison = now;
    if (waiting)
        watchdog->last_inquiry = now;
    return waiting ? now + INQUIRY_INTERVAL : watchdog->last_comparison + COMPARISON_INTERVAL;
}

static void send_last_calls(void *owner, enum tutti_leave how) {
    ncclComm_t comm = owner;
    struct tutti_call_log_copy log;
    tutti_call_log_read(&comm->context.call_log, &log);
    if (how != TUTTI_LEAVES_FAILED)
        send_calls_around(comm, &log, true);
}

static bool on_calls(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    ncclComm_t comm = owner;
    const struct tutti_call_entry *calls = payload;
    struct tutti_call_log_copy log;
    struct tutti_blockers reply = {0};
    if (size % sizeof *calls || size / sizeof *calls > MAX_CALLS)
        return false;
    tutti_call_log_read(&comm->context.call_log, &log);
    for (size_t i = 0; i < size / sizeof *calls; i++)
        tutti_mismatch_check(&comm->control.oob, &log, from->rank, &calls[i]);
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++)
        gather_blockers(comm, &log.waits[waiter], &reply);
    if (!log.waits[TUTTI_CALLER].count && !log.waits[TUTTI_DEVICE].count) {
        reply.list[reply.count++].rank = comm->rank;
        if (log.first < log.end)
            reply.list->last_call = tutti_call_log_at(&log, log.end - 1)->signature;
    }
    tutti_loop_send(from, TUTTI_BLOCKERS, &reply, sizeof reply);
    return true;
}

static bool on_blockers(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    ncclComm_t comm = owner;
    const struct tutti_blockers *blockers = payload;
    struct tutti_watched_peer *peer = watched(comm, from->rank);
    for (uint64_t i = 0; i < blockers->count; i++)
        if (i == TUTTI_MAX_BLOCKERS || blockers->list[i].rank < 0 || blockers->list[i].rank >= comm->nranks)
            return false;
    *peer = (struct tutti_watched_peer){peer->calls_sent, .answered_at = tutti_now(), .blockers = *blockers};
    return true;
}

static void allocate_peers(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_watchdog *watchdog = &tutti_ras_of(comm)->watchdog;
    if (!(watchdog->peers = calloc((size_t)comm->nranks, sizeof *watchdog->peers)))
        tutti_health_fail(&comm->health, ncclSystemError, "out of memory for the watchdog");
}

const struct tutti_service tutti_watchdog_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_RECENT_CALLS, false, TUTTI_ANY_SIZE, on_calls},
                                               {TUTTI_BLOCKERS, false, sizeof(struct tutti_blockers), on_blockers},
                                               {0}},
    .on_peer_infos = allocate_peers,
    .advance = advance,
    .on_leave = send_last_calls,
};
