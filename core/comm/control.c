#include "core/comm/control.h"

#include "core/bootstrap/rpc.h"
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

/* Those that are running. Under TUTTI_LOCK_CONTROLS. */
static struct tutti_control *controls;

static bool is_from_peer(const struct tutti_control *control, const struct tutti_oob_connection *connection) {
    return control->oob.peer_infos && connection->rank >= 0 && connection->rank < control->oob.nranks;
}

static bool on_peer_message(struct tutti_control *control, struct tutti_oob_connection *from, enum tutti_message type,
                            const char *payload, size_t size) {
    struct tutti_transfer_counts counts;
    struct tutti_connection_note note;
    if (type == TUTTI_GOODBYE && size == sizeof counts) {
        memcpy(&counts, payload, size);
        from->said_goodbye = true;
        tutti_peers_note_departure(control->executor->peers, from->rank, &counts);
        return true;
    }
    if (type >= TUTTI_CONNECTION_OPEN && type <= TUTTI_CONNECTION_HANDLE && size == sizeof note) {
        memcpy(&note, payload, size);
        return tutti_health_result(control->oob.health) ||
               tutti_peers_on_note(control->executor->peers, from->rank, type, &note);
    }
    if (type == TUTTI_CLAIMS || type == TUTTI_BLAME)
        return tutti_watchdog_on_message(&control->watchdog, from, type, payload, size);
    /* A rank that has no GPU lets the audit say so. */
    if (type == TUTTI_GPU_CONNECTION || type == TUTTI_GPU_IPC)
        return !control->executor->gpu || tutti_gpu_on_message(control->executor->gpu, from->rank, type, payload, size);
    if (type == TUTTI_SHOW_SENDS || type == TUTTI_SENDS)
        return tutti_link_check_on_message(&control->link_check, from, type, payload, size);
    if (type == TUTTI_WENT_ON)
        control->successor = from->rank;
    return type == TUTTI_WENT_ON ||
           (type == TUTTI_DEPARTURE && tutti_departures_on_message(&control->departures, payload, size));
}

static bool on_clients_message(struct tutti_control *control, struct tutti_oob_connection *from,
                               enum tutti_message type, const char *payload, size_t size) {
    struct tutti_call_log_copy call_log;
    if (type != TUTTI_SHOW_CALL_LOG)
        return (type == TUTTI_FETCH || type == TUTTI_POST) &&
               tutti_kvs_on_message(&control->kvs, from, type, payload, size);
    tutti_call_log_read(&control->executor->peers->call_log, &call_log);
    tutti_loop_send(from, TUTTI_ANSWER, &call_log, sizeof call_log);
    return true;
}

static void on_message(void *owner, struct tutti_oob_connection *from, enum tutti_message type, const char *payload,
                       size_t size) {
    struct tutti_control *control = owner;
    if (from->rank == TUTTI_RPC_CLIENT) {
        if (!on_clients_message(control, from, type, payload, size))
            tutti_loop_cut(from);
    } else if (type == TUTTI_FAILURE) {
        struct tutti_failure failure = tutti_loop_read_failure(from, payload, size);
        tutti_health_adopt(control->oob.health, (ncclResult_t)failure.result, failure.message);
    } else if (type == TUTTI_HELLO) {
        from->has_joined = true;
    } else if (!tutti_join_on_message(&control->join, from, type, payload, size) &&
               !(is_from_peer(control, from) && on_peer_message(control, from, type, payload, size))) {
        tutti_health_fail(control->oob.health, ncclInternalError,
                          "rank %d sent a control message that makes no sense (type %d, %zu bytes)", from->rank,
                          (int)type, size);
    }
}

static bool has_other_connection(const struct tutti_oob *oob, const struct tutti_oob_connection *connection) {
    for (const struct tutti_oob_connection *other = oob->loop.connections; other; other = other->next)
        if (other != connection && other->rank == connection->rank && other->greeted && !other->dropped)
            return true;
    return false;
}

static void settle_absence(struct tutti_control *control, const struct tutti_absence *absence) {
    if (control->joined) /* had it died, its neighbours would say so */
        tutti_peers_note_departure(control->executor->peers, absence->rank, &(struct tutti_transfer_counts){0});
    else
        tutti_oob_fail_to_reach(&control->oob, absence->rank, &absence->address, absence->error);
}

static void note_absence(struct tutti_control *control, const struct tutti_oob_connection *connection, int error) {
    struct tutti_absence absence = {.rank = connection->rank,
                                    .error = error,
                                    .address = connection->contact.address,
                                    .due = tutti_now() + TUTTI_WAIT_FOR_CAUSE};
    struct tutti_absence **end = &control->absences;
    while (*end)
        end = &(*end)->next;
    if ((*end = malloc(sizeof absence)))
        **end = absence;
    else
        settle_absence(control, &absence);
}

static void settle_absences(struct tutti_control *control, int64_t due_by) {
    for (struct tutti_absence *first; (first = control->absences) && first->due <= due_by; free(first)) {
        control->absences = first->next;
        settle_absence(control, first);
    }
}

/* Whether it had completed its calls shows only in what they sent. */
static void note_death(struct tutti_control *control, const struct tutti_oob_connection *connection) {
    const struct tutti_peer *peer = tutti_peers_get(control->executor->peers, connection->rank);
    if (!peer || peer->has_left || has_other_connection(&control->oob, connection))
        return;
    tutti_departures_note(&control->departures, connection->rank, TUTTI_DIED);
    tutti_peers_note_departure(control->executor->peers, connection->rank, NULL);
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct tutti_control *control = owner;
    struct tutti_oob *oob = &control->oob;
    if (error == ENOMEM) /* no fault of the peer's; the event loop is about to give up */
        return;
    if (is_from_peer(control, connection) && connection->greeted)
        control->lost[connection->rank] = true;
    if (connection->rank == TUTTI_RPC_CLIENT || tutti_join_on_closed(&control->join, connection, error) ||
        connection->said_goodbye)
        return;
    bool was_closed = error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
    if (tutti_error_is_silence(error) || connection->ended_after_silence)
        control->saw_silence = true;
    if (was_closed && connection->has_joined && is_from_peer(control, connection)) {
        note_death(control, connection);
    } else if (connection->greeted) {
        tutti_health_fail(oob->health, ncclRemoteError, "rank %d (%s) %s: %s", connection->rank, connection->host,
                          was_closed           ? "died during init"
                          : error == ETIMEDOUT ? "went silent for TUTTI_HOST_TIMEOUT, so its host or its link is down"
                                               : "can no longer be reached",
                          tutti_errno_text(error));
    } else if (!was_closed) {
        tutti_oob_fail_to_reach(oob, connection->rank, &connection->contact.address, error);
    } else if (!control->joined || !has_other_connection(oob, connection)) {
        note_absence(control, connection, error);
    }
}

const struct tutti_loop_handler tutti_control_handler = {on_message, on_closed};

static int64_t advance_join(struct tutti_control *control) {
    control->has_peer_infos = control->oob.peer_infos != NULL;
    if (control->absences) /* it is about to fail */
        return TUTTI_NEVER;
    int64_t deadline = tutti_join_advance(&control->join);
    if (!control->join.done)
        return deadline;
    /* Its connection must be free before the program can ask for the next communicator. */
    tutti_root_stop(control->root);
    control->root = NULL;
    tutti_executor_learn_topology(control->executor);
    control->oob.loop.has_joined = true;
    for (struct tutti_oob_connection *to = control->oob.loop.connections; to; to = to->next)
        if (is_from_peer(control, to) && tutti_oob_connection_is_live(to))
            tutti_loop_send(to, TUTTI_HELLO, NULL, 0);
    control->joined = true;
    return TUTTI_NEVER;
}

static bool spread_any_failure(struct tutti_control *control) {
    struct tutti_oob *oob = &control->oob;
    ncclResult_t result = tutti_health_result(oob->health);
    if (!result)
        return false;
    if (control->joined && !oob->health->acknowledged) /* the program may never ask, and its stream is held */
        tutti_health_print(oob->health);
    tutti_join_reach_the_rest(&control->join);
    tutti_loop_spread_failure(&oob->loop, result, oob->health->message);
    return true;
}

static void say_goodbye(struct tutti_control *control) {
    tutti_watchdog_finish(&control->watchdog);
    if (control->aborts)
        tutti_departures_note(&control->departures, control->oob.rank, TUTTI_ABORTED);
    for (struct tutti_oob_connection *to = control->oob.loop.connections; to; to = to->next) {
        if (!is_from_peer(control, to) || !tutti_oob_connection_is_live(to))
            continue;
        struct tutti_transfer_counts counts = tutti_peers_count_transfers(control->executor->peers, to->rank);
        counts.aborts = control->aborts;
        tutti_loop_send(to, TUTTI_GOODBYE, &counts, sizeof counts);
    }
}

static void take_leave(struct tutti_control *control) {
    struct tutti_event_loop *loop = &control->oob.loop;
    if (control->joined)
        tutti_oob_send_posted(&control->oob);
    bool has_failed = spread_any_failure(control);
    if (!has_failed)
        say_goodbye(control);
    if (control->executor->trace)
        tutti_trace_flush(control->executor->trace);
    for (struct tutti_oob_connection *to = loop->connections; to; to = to->next)
        if (is_from_peer(control, to) && tutti_oob_connection_is_live(to) && !to->said_goodbye)
            to->ending = TUTTI_LINGERS;
    tutti_loop_hang_up(loop, has_failed || control->aborts ? ABORT_PATIENCE : GOODBYE_PATIENCE);
}

static int64_t earlier(int64_t one, int64_t other) {
    return one < other ? one : other;
}

static int64_t advance_checks(struct tutti_control *control) {
    int64_t deadline = tutti_departures_advance(&control->departures);
    deadline = earlier(deadline, tutti_link_check_advance(&control->link_check));
    return earlier(deadline, tutti_watchdog_advance(&control->watchdog));
}

static void *watch(void *argument) {
    struct tutti_control *control = argument;
    struct tutti_oob *oob = &control->oob;
    while (!control->leaving) {
        int64_t deadline = control->joined ? TUTTI_NEVER : advance_join(control);
        if (control->joined)
            deadline = advance_checks(control);
        tutti_oob_send_posted(oob);
        spread_any_failure(control);
        tutti_kvs_serve(&control->kvs, &oob->loop);
        if (control->executor->trace)
            tutti_trace_try_flush(control->executor->trace);
        if (control->absences)
            deadline = earlier(deadline, control->absences->due);
        int64_t polled_at = tutti_now(); /* whatever had come by then is read before an absence counts */
        ncclResult_t result = tutti_loop_poll(&oob->loop, deadline);
        if (result) {
            tutti_health_escalate(oob->health, result);
            control->lost[oob->rank] = true;
            break;
        }
        settle_absences(control, polled_at);
    }
    settle_absences(control, TUTTI_NEVER);
    if (!control->joined)
        tutti_health_fail(oob->health, ncclRemoteError, "gave up during init");
    /* It may have failed before it reached the root, whose ranks would then wait for it. */
    if (!control->join.placed && tutti_health_result(oob->health) == ncclSystemError)
        tutti_rpc_tell_root(&control->join.rendezvous.root, oob->rank, ncclSystemError, oob->health->message);
    take_leave(control);
    return NULL;
}

void tutti_control_init(struct tutti_control *control, struct tutti_executor *executor,
                        const _Atomic uint32_t *sequence, const atomic_bool *busy) {
    control->executor = executor;
    control->watchdog.peers = control->link_check.peers = executor->peers;
    control->departures = (struct tutti_departures){.executor = executor, .sequence = sequence, .busy = busy};
    control->successor = TUTTI_NO_RANK;
}

ncclResult_t tutti_control_start(struct tutti_control *control) {
    tutti_lock(TUTTI_LOCK_CONTROLS);
    control->fork_depth = tutti_fork_depth;
    ncclResult_t result = tutti_thread_start(&control->thread, "tutti-control", watch, control);
    control->running = !result;
    if (control->running) {
        control->next = controls;
        if (controls)
            controls->link = &control->next;
        *(control->link = &controls) = control;
    }
    tutti_unlock(TUTTI_LOCK_CONTROLS);
    return result;
}

/* True if it falls to the caller to wait for the thread. */
static bool dismiss(struct tutti_control *control) {
    if (!control->running)
        return false;
    *control->link = control->next;
    if (control->next)
        control->next->link = control->link;
    control->running = false;
    if (control->fork_depth != tutti_fork_depth)
        return false;
    control->leaving = true;
    tutti_doorbell_ring(control->oob.loop.doorbell);
    return true;
}

void tutti_control_stop(struct tutti_control *control) {
    tutti_lock(TUTTI_LOCK_CONTROLS);
    bool dismissed = dismiss(control);
    tutti_unlock(TUTTI_LOCK_CONTROLS);
    if (dismissed)
        pthread_join(control->thread, NULL);
}

/* A program that exits with its work done has not failed, and its peers may finish theirs. The priority puts this
 * after the program's own destructors. The lock keeps other threads from freeing a control thread meanwhile. */
__attribute__((destructor(101))) static void leave_at_exit(void) {
    tutti_lock(TUTTI_LOCK_CONTROLS);
    for (struct tutti_control *control; (control = controls);) {
        struct tutti_gpu *gpu = control->fork_depth == tutti_fork_depth ? control->executor->gpu : NULL;
        if (gpu && gpu->started)
            tutti_proxy_drain(gpu, tutti_deadline(control->executor->peers->settings->timeout));
        if (!dismiss(control))
            continue;
        pthread_join(control->thread, NULL);
        tutti_health_fail(control->oob.health, ncclInvalidUsage, "the process is exiting");
        tutti_health_acknowledge(control->oob.health);
    }
    tutti_unlock(TUTTI_LOCK_CONTROLS);
}
