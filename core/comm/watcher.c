#include "core/comm/watcher.h"

#include "core/bootstrap/survey.h"
#include "core/gpu/proxy.h"
#include "core/run/trace.h"
#include "core/transport/opening.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdlib.h>

/* How long a leaving rank waits for its last words to arrive. The first allows for a packet that is lost three times.
 */
#define GOODBYE_PATIENCE (3 * TUTTI_SECOND)
#define ABORT_PATIENCE (300 * TUTTI_MILLISECOND)

/* A rank that was gone before it answered. It may have left over a failure of which this rank is about to hear. */
struct tutti_absence {
    struct tutti_absence *next;
    int rank, error;
    struct tutti_address address;
    int64_t due;
};

/* Those that are running. Under TUTTI_LOCK_WATCHERS. */
static struct tutti_watcher *watchers;

static bool is_from_peer(const struct tutti_watcher *watcher, const struct tutti_oob_connection *connection) {
    return watcher->mesh.roster && connection->rank >= 0 && connection->rank < watcher->mesh.nranks;
}

static bool on_peer_message(struct tutti_watcher *watcher, struct tutti_oob_connection *from, enum tutti_message type,
                            const char *payload, size_t size) {
    struct tutti_tally tally;
    struct tutti_connection_note note;
    if (type == TUTTI_GOODBYE && size == sizeof tally) {
        memcpy(&tally, payload, size);
        from->said_goodbye = true;
        tutti_peers_note_departure(watcher->executor->peers, from->rank, &tally);
        return true;
    }
    if (type >= TUTTI_CONNECTION_OPEN && type <= TUTTI_CONNECTION_HANDLE && size == sizeof note) {
        memcpy(&note, payload, size);
        return tutti_health_result(watcher->mesh.health) ||
               tutti_peers_on_note(watcher->executor->peers, from->rank, type, &note);
    }
    if (type == TUTTI_CLAIMS || type == TUTTI_BLAME)
        return tutti_auditor_on_message(&watcher->auditor, from, type, payload, size);
    /* A rank that has no GPU lets the audit say so. */
    if (type == TUTTI_GPU_CONNECTION || type == TUTTI_GPU_LOAN)
        return !watcher->executor->gpu || tutti_gpu_on_message(watcher->executor->gpu, from->rank, type, payload, size);
    if (type == TUTTI_SHOW_SENDS || type == TUTTI_SENDS)
        return tutti_link_check_on_message(&watcher->link_check, from, type, payload, size);
    if (type == TUTTI_WENT_ON)
        watcher->successor = from->rank;
    return type == TUTTI_WENT_ON ||
           (type == TUTTI_DEPARTURE && tutti_departures_on_message(&watcher->departures, payload, size));
}

static bool on_visitors_message(struct tutti_watcher *watcher, struct tutti_oob_connection *from,
                                enum tutti_message type, const char *payload, size_t size) {
    struct tutti_journal_copy journal;
    if (type != TUTTI_SHOW_JOURNAL)
        return (type == TUTTI_FETCH || type == TUTTI_POST) &&
               tutti_bulletin_on_message(&watcher->bulletin, from, type, payload, size);
    tutti_journal_read(&watcher->executor->peers->journal, &journal);
    tutti_hub_send(from, TUTTI_ANSWER, &journal, sizeof journal);
    return true;
}

static void on_message(void *owner, struct tutti_oob_connection *from, enum tutti_message type, const char *payload,
                       size_t size) {
    struct tutti_watcher *watcher = owner;
    if (from->rank == TUTTI_VISITOR) {
        if (!on_visitors_message(watcher, from, type, payload, size))
            tutti_hub_cut(from);
    } else if (type == TUTTI_FAILURE) {
        struct tutti_failure failure = tutti_hub_read_failure(from, payload, size);
        tutti_health_adopt(watcher->mesh.health, (ncclResult_t)failure.result, failure.message);
    } else if (type == TUTTI_HELLO) {
        from->has_joined = true;
    } else if (!tutti_join_on_message(&watcher->join, from, type, payload, size) &&
               !(is_from_peer(watcher, from) && on_peer_message(watcher, from, type, payload, size))) {
        tutti_health_fail(watcher->mesh.health, ncclInternalError,
                          "rank %d sent a control message that makes no sense (type %d, %zu bytes)", from->rank,
                          (int)type, size);
    }
}

static bool has_other_connection(const struct tutti_mesh *mesh, const struct tutti_oob_connection *connection) {
    for (const struct tutti_oob_connection *other = mesh->hub.connections; other; other = other->next)
        if (other != connection && other->rank == connection->rank && other->greeted && !other->dropped)
            return true;
    return false;
}

static void settle_absence(struct tutti_watcher *watcher, const struct tutti_absence *absence) {
    if (watcher->joined) /* had it died, its neighbours would say so */
        tutti_peers_note_departure(watcher->executor->peers, absence->rank, &(struct tutti_tally){0});
    else
        tutti_mesh_fail_to_reach(&watcher->mesh, absence->rank, &absence->address, absence->error);
}

static void note_absence(struct tutti_watcher *watcher, const struct tutti_oob_connection *connection, int error) {
    struct tutti_absence absence = {.rank = connection->rank,
                                    .error = error,
                                    .address = connection->contact.address,
                                    .due = tutti_now() + TUTTI_WAIT_FOR_CAUSE};
    struct tutti_absence **end = &watcher->absences;
    while (*end)
        end = &(*end)->next;
    if ((*end = malloc(sizeof absence)))
        **end = absence;
    else
        settle_absence(watcher, &absence);
}

static void settle_absences(struct tutti_watcher *watcher, int64_t due_by) {
    for (struct tutti_absence *first; (first = watcher->absences) && first->due <= due_by; free(first)) {
        watcher->absences = first->next;
        settle_absence(watcher, first);
    }
}

/* Whether it had completed its calls shows only in what they sent. */
static void note_death(struct tutti_watcher *watcher, const struct tutti_oob_connection *connection) {
    const struct tutti_peer *peer = tutti_peers_get(watcher->executor->peers, connection->rank);
    if (!peer || peer->has_left || has_other_connection(&watcher->mesh, connection))
        return;
    tutti_departures_note(&watcher->departures, connection->rank, TUTTI_DIED);
    tutti_peers_note_departure(watcher->executor->peers, connection->rank, NULL);
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct tutti_watcher *watcher = owner;
    struct tutti_mesh *mesh = &watcher->mesh;
    if (error == ENOMEM) /* no fault of the peer's; the hub is about to give up */
        return;
    if (is_from_peer(watcher, connection) && connection->greeted)
        watcher->lost[connection->rank] = true;
    if (connection->rank == TUTTI_VISITOR || tutti_join_on_closed(&watcher->join, connection, error) ||
        connection->said_goodbye)
        return;
    bool was_closed = error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
    if (tutti_error_is_silence(error) || connection->ended_after_silence)
        watcher->saw_silence = true;
    if (was_closed && connection->has_joined && is_from_peer(watcher, connection)) {
        note_death(watcher, connection);
    } else if (connection->greeted) {
        tutti_health_fail(mesh->health, ncclRemoteError, "rank %d (%s) %s: %s", connection->rank, connection->host,
                          was_closed           ? "died during init"
                          : error == ETIMEDOUT ? "went silent for TUTTI_HOST_TIMEOUT, so its host or its link is down"
                                               : "can no longer be reached",
                          tutti_errno_text(error));
    } else if (!was_closed) {
        tutti_mesh_fail_to_reach(mesh, connection->rank, &connection->contact.address, error);
    } else if (!watcher->joined || !has_other_connection(mesh, connection)) {
        note_absence(watcher, connection, error);
    }
}

const struct tutti_hub_handler tutti_watcher_handler = {on_message, on_closed};

static int64_t advance_join(struct tutti_watcher *watcher) {
    watcher->has_roster = watcher->mesh.roster != NULL;
    if (watcher->absences) /* it is about to fail */
        return TUTTI_NEVER;
    int64_t deadline = tutti_join_advance(&watcher->join);
    if (!watcher->join.done)
        return deadline;
    /* Its connection must be free before the program can ask for the next communicator. */
    tutti_root_stop(watcher->root);
    watcher->root = NULL;
    tutti_executor_learn_topology(watcher->executor);
    watcher->mesh.hub.has_joined = true;
    for (struct tutti_oob_connection *to = watcher->mesh.hub.connections; to; to = to->next)
        if (is_from_peer(watcher, to) && tutti_oob_connection_is_live(to))
            tutti_hub_send(to, TUTTI_HELLO, NULL, 0);
    watcher->joined = true;
    return TUTTI_NEVER;
}

static bool spread_any_failure(struct tutti_watcher *watcher) {
    struct tutti_mesh *mesh = &watcher->mesh;
    ncclResult_t result = tutti_health_result(mesh->health);
    if (!result)
        return false;
    if (watcher->joined && !mesh->health->acknowledged) /* the program may never ask, and its stream is held */
        tutti_health_print(mesh->health);
    tutti_join_reach_the_rest(&watcher->join);
    tutti_hub_spread_failure(&mesh->hub, result, mesh->health->message);
    return true;
}

static void say_goodbye(struct tutti_watcher *watcher) {
    tutti_auditor_finish(&watcher->auditor);
    if (watcher->aborts)
        tutti_departures_note(&watcher->departures, watcher->mesh.rank, TUTTI_ABORTED);
    for (struct tutti_oob_connection *to = watcher->mesh.hub.connections; to; to = to->next) {
        if (!is_from_peer(watcher, to) || !tutti_oob_connection_is_live(to))
            continue;
        struct tutti_tally tally = tutti_peers_tally(watcher->executor->peers, to->rank);
        tally.aborts = watcher->aborts;
        tutti_hub_send(to, TUTTI_GOODBYE, &tally, sizeof tally);
    }
}

static void take_leave(struct tutti_watcher *watcher) {
    struct tutti_hub *hub = &watcher->mesh.hub;
    if (watcher->joined)
        tutti_mesh_send_posted(&watcher->mesh);
    bool has_failed = spread_any_failure(watcher);
    if (!has_failed)
        say_goodbye(watcher);
    if (watcher->executor->trace)
        tutti_trace_flush(watcher->executor->trace);
    for (struct tutti_oob_connection *to = hub->connections; to; to = to->next)
        if (is_from_peer(watcher, to) && tutti_oob_connection_is_live(to) && !to->said_goodbye)
            to->ending = TUTTI_LINGERS;
    tutti_hub_hang_up(hub, has_failed || watcher->aborts ? ABORT_PATIENCE : GOODBYE_PATIENCE);
}

static int64_t earlier(int64_t one, int64_t other) {
    return one < other ? one : other;
}

static int64_t advance_checks(struct tutti_watcher *watcher) {
    int64_t deadline = tutti_departures_advance(&watcher->departures);
    deadline = earlier(deadline, tutti_link_check_advance(&watcher->link_check));
    return earlier(deadline, tutti_auditor_advance(&watcher->auditor));
}

static void *watch(void *argument) {
    struct tutti_watcher *watcher = argument;
    struct tutti_mesh *mesh = &watcher->mesh;
    while (!watcher->leaving) {
        int64_t deadline = watcher->joined ? TUTTI_NEVER : advance_join(watcher);
        if (watcher->joined)
            deadline = advance_checks(watcher);
        tutti_mesh_send_posted(mesh);
        spread_any_failure(watcher);
        tutti_bulletin_serve(&watcher->bulletin, &mesh->hub);
        if (watcher->executor->trace)
            tutti_trace_try_flush(watcher->executor->trace);
        if (watcher->absences)
            deadline = earlier(deadline, watcher->absences->due);
        int64_t polled_at = tutti_now(); /* whatever had come by then is read before an absence counts */
        ncclResult_t result = tutti_hub_poll(&mesh->hub, deadline);
        if (result) {
            tutti_health_escalate(mesh->health, result);
            watcher->lost[mesh->rank] = true;
            break;
        }
        settle_absences(watcher, polled_at);
    }
    settle_absences(watcher, TUTTI_NEVER);
    if (!watcher->joined)
        tutti_health_fail(mesh->health, ncclRemoteError, "gave up during init");
    /* It may have failed before it reached the root, whose ranks would then wait for it. */
    if (!watcher->join.placed && tutti_health_result(mesh->health) == ncclSystemError)
        tutti_survey_tell_root(&watcher->join.meeting.root, mesh->rank, ncclSystemError, mesh->health->message);
    take_leave(watcher);
    return NULL;
}

void tutti_watcher_init(struct tutti_watcher *watcher, struct tutti_executor *executor,
                        const _Atomic uint32_t *sequence, const atomic_bool *busy) {
    watcher->executor = executor;
    watcher->auditor.peers = watcher->link_check.peers = executor->peers;
    watcher->departures = (struct tutti_departures){.executor = executor, .sequence = sequence, .busy = busy};
    watcher->successor = TUTTI_NO_RANK;
}

ncclResult_t tutti_watcher_start(struct tutti_watcher *watcher) {
    tutti_lock(TUTTI_LOCK_WATCHERS);
    watcher->fork_depth = tutti_fork_depth;
    ncclResult_t result = tutti_thread_start(&watcher->thread, "tutti-watcher", watch, watcher);
    watcher->running = !result;
    if (watcher->running) {
        watcher->next = watchers;
        if (watchers)
            watchers->link = &watcher->next;
        *(watcher->link = &watchers) = watcher;
    }
    tutti_unlock(TUTTI_LOCK_WATCHERS);
    return result;
}

/* True if it falls to the caller to wait for the thread. */
static bool dismiss(struct tutti_watcher *watcher) {
    if (!watcher->running)
        return false;
    *watcher->link = watcher->next;
    if (watcher->next)
        watcher->next->link = watcher->link;
    watcher->running = false;
    if (watcher->fork_depth != tutti_fork_depth)
        return false;
    watcher->leaving = true;
    tutti_bell_ring(watcher->mesh.hub.bell);
    return true;
}

void tutti_watcher_stop(struct tutti_watcher *watcher) {
    tutti_lock(TUTTI_LOCK_WATCHERS);
    bool dismissed = dismiss(watcher);
    tutti_unlock(TUTTI_LOCK_WATCHERS);
    if (dismissed)
        pthread_join(watcher->thread, NULL);
}

/* A program that exits with its work done has not failed, and its peers may finish theirs. The priority puts this
 * after the program's own destructors. The lock keeps other threads from freeing a watcher meanwhile. */
__attribute__((destructor(101))) static void leave_at_exit(void) {
    tutti_lock(TUTTI_LOCK_WATCHERS);
    for (struct tutti_watcher *watcher; (watcher = watchers);) {
        struct tutti_gpu *gpu = watcher->fork_depth == tutti_fork_depth ? watcher->executor->gpu : NULL;
        if (gpu && gpu->started)
            tutti_proxy_drain(gpu, tutti_deadline(watcher->executor->peers->settings->timeout));
        if (!dismiss(watcher))
            continue;
        pthread_join(watcher->thread, NULL);
        tutti_health_fail(watcher->mesh.health, ncclInvalidUsage, "the process is exiting");
        tutti_health_acknowledge(watcher->mesh.health);
    }
    tutti_unlock(TUTTI_LOCK_WATCHERS);
}
