/* No rank completes an all-reduce that another has not begun. So a dead rank's last one is no later than the last that
 * any living rank has begun. Each rank floods that number if it is lower than those that it has heard. */
#include "core/ras/ras.h"

/* A framework's watchdog goes on asking for errors for a moment after its last call has completed. */
#define IDLE_TIME (400 * TUTTI_MILLISECOND)
#define IDLE_CHECK_INTERVAL (100 * TUTTI_MILLISECOND)

static void lower_bound(ncclComm_t comm, struct tutti_departure_report report) {
    struct tutti_failure_detector *detector = &tutti_ras_of(comm)->detector;
    struct tutti_departure_report *bound = &detector->bounds[report.how == TUTTI_DIED];
    if (report.how == TUTTI_DIED && !bound->how) {
        uint32_t own = comm->sequence;
        report.last_collective = tutti_is_before(own, report.last_collective) ? own : report.last_collective;
        detector->active_at = tutti_now();
        comm->peers.first_dead = report.rank;
    }
    if (bound->how && !tutti_is_before(report.last_collective, bound->last_collective))
        return;
    *bound = report;
    /* A rank that has sent this one anything has a control connection with it, whose closing gives more detail. */
    if (report.rank != comm->rank && !tutti_oob_find(&comm->control.oob, report.rank))
        tutti_peers_note_departure(&comm->peers, report.rank,
                                   report.how == TUTTI_DIED ? NULL : &(struct tutti_transfer_counts){.aborts = true});
    TUTTI_FOR_EACH (to, &comm->control.oob.loop.connections, node)
        if (tutti_oob_is_live_peer(&comm->control.oob, to) && !to->said_goodbye)
            tutti_loop_send(to, TUTTI_DEPARTURE, &report, sizeof report);
}

static void on_peer_gone(void *owner, int rank, bool died) {
    ncclComm_t comm = owner;
    const struct tutti_peer *peer = tutti_peers_get(&comm->peers, rank);
    if (died && peer && !peer->has_left)
        lower_bound(comm, (struct tutti_departure_report){rank, TUTTI_DIED, comm->sequence});
}

static void on_leave(void *owner, enum tutti_leave how) {
    ncclComm_t comm = owner;
    if (how == TUTTI_LEAVES_ABORTED)
        lower_bound(comm, (struct tutti_departure_report){comm->rank, TUTTI_ABORTED, comm->sequence});
}

static bool on_report(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    ncclComm_t comm = owner;
    const struct tutti_departure_report *report = payload;
    if (report->rank < 0 || report->rank >= comm->nranks || (report->how != TUTTI_ABORTED && report->how != TUTTI_DIED))
        return false;
    lower_bound(comm, *report);
    return true;
}

/* An aborting rank reports its own last sequence number, so its bound holds for every kind of collective. */
static bool was_missed(const struct tutti_departure_report *bound, const struct tutti_signature *call) {
    return bound->how && tutti_is_before(bound->last_collective, call->sequence) &&
           (bound->how == TUTTI_DIED ? tutti_needs_all_ranks(call) : !tutti_has_peer(call->collective));
}

static bool is_at_work(ncclComm_t comm) {
    return comm->context.busy || TUTTI_ON_GPU(comm, has_unfinished_work);
}

static int64_t advance(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_failure_detector *detector = &tutti_ras_of(comm)->detector;
    const struct tutti_departure_report *bounds = detector->bounds;
    struct tutti_call_log_copy log;
    if ((!bounds[0].how && !bounds[1].how) || tutti_health_result(&comm->health))
        return TUTTI_NEVER;
    tutti_call_log_read(&comm->context.call_log, &log);
    for (int kind = 1; kind >= 0; kind--)
        TUTTI_FOR_EACH_WAIT (wait, &log)
            if (was_missed(&bounds[kind], &wait->signature))
                tutti_departure_fail(&comm->peers, bounds[kind].rank, (enum tutti_departure)bounds[kind].how,
                                     &wait->signature);
    if (!bounds[1].how)
        return TUTTI_NEVER;
    int64_t now = tutti_now();
    if (log.end != detector->calls || is_at_work(comm))
        detector->active_at = now;
    detector->calls = log.end;
    detector->idle_mark = now - detector->active_at >= IDLE_TIME ? log.end + 1 : 0;
    return now + IDLE_CHECK_INTERVAL;
}

const struct tutti_service tutti_failure_detector_service = {
    .handlers =
        (const struct tutti_handler[]){{TUTTI_DEPARTURE, false, sizeof(struct tutti_departure_report), on_report}, {0}},
    .advance = advance,
    .on_peer_gone = on_peer_gone,
    .on_leave = on_leave,
};

static ncclResult_t report_death_if_idle(ncclComm_t comm) {
    if (!comm->death_reported &&
        (tutti_ras_of(comm)->detector.idle_mark != comm->context.call_log.length + 1 || is_at_work(comm)))
        return ncclSuccess;
    char message[TUTTI_MESSAGE_BYTES] = "";
    tutti_append(message, sizeof message, "%s: %s", tutti_health_speaker(&comm->health).text,
                 tutti_departure_describe(&comm->peers, comm->peers.first_dead, TUTTI_DIED).text);
    tutti_set_last_error(message);
    comm->death_reported = true;
    if (!atomic_exchange(&comm->health.printed, true))
        tutti_log(NCCL_LOG_WARN, "%s", message);
    tutti_health_acknowledge(&comm->health);
    return ncclRemoteError;
}

/* A new communicator that has failed since its commit must not look like a failed shrink, or this rank would try again
 * on the old one while the others recover on the new. */
ncclResult_t tutti_async_error(ncclComm_t comm) {
    const bool is_unconfirmed = comm->commit_state && !tutti_deferral_is_running(&comm->deferral);
    if (is_unconfirmed && tutti_comm_is_pending(comm))
        return ncclInProgress;
    if (is_unconfirmed && atomic_exchange(&comm->commit_state, TUTTI_COMMIT_KNOWN) == TUTTI_COMMITTED &&
        !comm->sequence && !comm->context.call_log.length && !comm->health.acknowledged)
        return ncclSuccess;
    ncclResult_t state = tutti_deferral_poll(comm);
    if (state && state != ncclInProgress)
        return tutti_health_report(&comm->health);
    return state || comm->revoked ? state : report_death_if_idle(comm);
}
