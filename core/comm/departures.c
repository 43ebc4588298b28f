/* No rank completes an all-reduce that another has not begun. So a dead rank's last one is no later than the last that
 * any living rank has begun. Each rank floods that number if it is lower than those that it has heard. */
#include "core/comm/departures.h"

#include "core/gpu/gpu.h"
#include "core/transport/departure.h"

/* A framework's watchdog goes on asking for errors for a moment after its last call has completed. */
#define IDLE_TIME (400 * TUTTI_MILLISECOND)
#define IDLE_CHECK_INTERVAL (100 * TUTTI_MILLISECOND)

static bool is_after(uint32_t sequence, uint32_t other) {
    return (int32_t)(sequence - other) > 0;
}

static void lower_bound(struct tutti_departures *departures, struct tutti_departure_notice notice) {
    struct tutti_peers *peers = departures->executor->peers;
    struct tutti_departure_notice *bound = &departures->bounds[notice.how == TUTTI_DIED];
    if (notice.how == TUTTI_DIED && !bound->how) {
        uint32_t own = *departures->sequence;
        notice.last_collective = is_after(notice.last_collective, own) ? own : notice.last_collective;
        departures->active_at = tutti_now();
        peers->first_dead = notice.rank;
    }
    if (bound->how && !is_after(bound->last_collective, notice.last_collective))
        return;
    *bound = notice;
    /* A rank that has sent this one anything has a connection with it, whose end says more. */
    if (notice.rank != peers->oob->rank && !tutti_oob_find(peers->oob, notice.rank))
        tutti_peers_note_departure(peers, notice.rank,
                                   notice.how == TUTTI_DIED ? NULL : &(struct tutti_transfer_counts){.aborts = true});
    for (struct tutti_oob_connection *to = peers->oob->loop.connections; to; to = to->next)
        if (to->rank >= 0 && tutti_oob_connection_is_live(to) && !to->said_goodbye)
            tutti_loop_send(to, TUTTI_DEPARTURE, &notice, sizeof notice);
}

void tutti_departures_note(struct tutti_departures *departures, int rank, enum tutti_departure how) {
    lower_bound(departures, (struct tutti_departure_notice){rank, how, *departures->sequence});
}

bool tutti_departures_on_message(struct tutti_departures *departures, const char *payload, size_t size) {
    struct tutti_departure_notice notice;
    if (size != sizeof notice)
        return false;
    memcpy(&notice, payload, size);
    if (notice.rank < 0 || notice.rank >= departures->executor->peers->oob->nranks ||
        (notice.how != TUTTI_ABORTED && notice.how != TUTTI_DIED))
        return false;
    lower_bound(departures, notice);
    return true;
}

/* An aborting rank gives its own number, which holds for every kind of collective. */
static bool was_missed(const struct tutti_departure_notice *bound, const struct tutti_signature *call) {
    bool needs_all =
        call->count && !tutti_has_root((enum tutti_collective)call->collective) && call->collective <= TUTTI_ALL_TO_ALL;
    return bound->how && is_after(call->sequence, bound->last_collective) &&
           (bound->how == TUTTI_DIED ? needs_all : call->collective != TUTTI_SEND_RECV);
}

static void end_hopeless_waits(const struct tutti_departures *departures, const struct tutti_waits *waits) {
    for (int kind = 1; kind >= 0; kind--) {
        const struct tutti_departure_notice *bound = &departures->bounds[kind];
        for (int i = 0; i < tutti_waits_listed(waits); i++)
            if (was_missed(bound, &waits->entries[i].signature))
                tutti_departure_fail(departures->executor->peers, bound->rank, (enum tutti_departure)bound->how,
                                     &waits->entries[i].signature);
    }
}

static bool is_at_work(const struct tutti_departures *departures) {
    return *departures->busy || tutti_gpu_has_unfinished_work(departures->executor->gpu);
}

int64_t tutti_departures_advance(struct tutti_departures *departures) {
    struct tutti_peers *peers = departures->executor->peers;
    struct tutti_call_log_copy call_log;
    if ((!departures->bounds[0].how && !departures->bounds[1].how) || tutti_health_result(peers->oob->health))
        return TUTTI_NEVER;
    tutti_call_log_read(&peers->call_log, &call_log);
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++)
        end_hopeless_waits(departures, &call_log.waits[waiter]);
    if (!departures->bounds[1].how)
        return TUTTI_NEVER;
    int64_t now = tutti_now();
    if (call_log.end != departures->calls || is_at_work(departures))
        departures->active_at = now;
    departures->calls = call_log.end;
    departures->idle_mark = now - departures->active_at >= IDLE_TIME ? call_log.end + 1 : 0;
    return now + IDLE_CHECK_INTERVAL;
}

ncclResult_t tutti_departures_report(struct tutti_departures *departures) {
    const struct tutti_peers *peers = departures->executor->peers;
    struct tutti_health *health = departures->executor->health;
    if (!departures->reported && (departures->idle_mark != peers->call_log.length + 1 || is_at_work(departures)))
        return ncclSuccess;
    char message[TUTTI_MESSAGE_BYTES] = "";
    tutti_append(message, sizeof message, "%s: %s", health->who,
                 tutti_departure_describe(peers, peers->first_dead, TUTTI_DIED).text);
    tutti_set_last_error(message);
    departures->reported = true;
    if (!atomic_exchange(&health->printed, true))
        tutti_log(NCCL_LOG_WARN, "%s", message);
    tutti_health_acknowledge(health);
    return ncclRemoteError;
}

void tutti_departures_escalate(const struct tutti_departures *departures) {
    const struct tutti_peers *peers = departures->executor->peers;
    if (peers->first_dead != TUTTI_NO_RANK)
        tutti_departure_fail(peers, peers->first_dead, TUTTI_DIED, NULL);
}
