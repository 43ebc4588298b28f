#include "core/bootstrap/control.h"

#include "core/bootstrap/rpc.h"
#include "plugins/common/descriptor.h"

#include <errno.h>

/* How long a leaving rank waits for its last messages to arrive. A goodbye allows for a packet lost three times. */
#define GOODBYE_PATIENCE (3 * TUTTI_SECOND)
#define ABORT_PATIENCE (300 * TUTTI_MILLISECOND)

#define NOTIFY_NEWEST_FIRST(control, hook, ...)                                                                        \
    for (int i = (control)->service_count; i--;)                                                                       \
        if ((control)->services[i].table->hook)                                                                        \
    (control)->services[i].table->hook((control)->services[i].owner, ##__VA_ARGS__)

/* A rank that was gone before it answered. It may have left because of a failure that this rank will soon hear of. */
struct tutti_absence {
    TAILQ_ENTRY(tutti_absence) node;
    int rank, error;
    struct tutti_address address;
    int64_t due;
};

/* Under TUTTI_LOCK_CONTROLS. */
static TAILQ_HEAD(, tutti_control) running = TAILQ_HEAD_INITIALIZER(running);

void tutti_control_add_service(struct tutti_control *control, const struct tutti_service *service, void *owner) {
    control->services[control->service_count].table = service;
    control->services[control->service_count++].owner = owner;
}

/* The messages of a layer that this rank lacks are ignored. The watchdog then finds that the ranks' calls differ. */
static bool dispatch(struct tutti_control *control, struct tutti_oob_connection *from, uint32_t type,
                     const void *payload, size_t size) {
    bool is_rpc = from->rank == TUTTI_RPC_CLIENT;
    bool is_ignored = !is_rpc && type >= TUTTI_MESSAGES_PER_LAYER && type < TUTTI_MESSAGE_TYPES;
    for (int i = 0; i < control->service_count; i++) {
        for (const struct tutti_handler *handler = control->services[i].table->handlers; handler && handler->handle;
             handler++) {
            if (handler->type == type)
                return handler->is_rpc == is_rpc && (handler->size == size || handler->size == TUTTI_ANY_SIZE) &&
                       handler->handle(control->services[i].owner, from, payload, size);
            is_ignored &= handler->type / TUTTI_MESSAGES_PER_LAYER != type / TUTTI_MESSAGES_PER_LAYER;
        }
    }
    return is_ignored;
}

static struct tutti_rank_name name_sender(const struct tutti_oob *oob, const struct tutti_oob_connection *connection) {
    struct tutti_rank_name name = {""};
    if (tutti_oob_is_peer(oob, connection))
        return tutti_oob_name(oob, connection->rank);
    tutti_append(name.text, sizeof name.text, "the new communicator's rank %d (%s)", connection->rank,
                 connection->host);
    return name;
}

static void on_message(void *owner, struct tutti_oob_connection *from, uint32_t type, const void *payload,
                       size_t size) {
    struct tutti_control *control = owner;
    if (from->rank == TUTTI_RPC_CLIENT) {
        if (type == TUTTI_PING)
            tutti_loop_send(from, TUTTI_ANSWER, NULL, 0);
        else if (!dispatch(control, from, type, payload, size))
            tutti_loop_cut(from);
    } else if (type == TUTTI_FAILURE) {
        struct tutti_failure failure = tutti_loop_read_failure(from, payload, size);
        if (from == control->join.root && failure.result == ncclTimeout) /* a root does not know what it is making */
            tutti_health_fail(control->oob.health, ncclTimeout, "%s", failure.message);
        else
            tutti_health_adopt(control->oob.health, (ncclResult_t)failure.result, failure.message);
    } else if (type == TUTTI_HELLO) {
        from->has_joined = true;
    } else if (!tutti_join_on_message(&control->join, from, type, payload, size) &&
               !(control->has_peer_infos && tutti_oob_is_peer(&control->oob, from) &&
                 dispatch(control, from, type, payload, size))) {
        tutti_health_fail(control->oob.health, ncclInternalError,
                          "%s sent a control message that makes no sense (type %d, %zu bytes)",
                          name_sender(&control->oob, from).text, (int)type, size);
    }
}

static bool has_other_connection(const struct tutti_oob *oob, const struct tutti_oob_connection *connection) {
    TUTTI_FOR_EACH (other, &oob->loop.connections, node)
        if (other != connection && other->rank == connection->rank && other->greeted && !other->dropped)
            return true;
    return false;
}

/* If a rank had died after init, its neighbours would say so. */
static void settle_absence(struct tutti_control *control, const struct tutti_absence *absence) {
    if (!control->joined)
        tutti_oob_fail_to_reach(&control->oob, absence->rank, &absence->address, absence->error);
    else
        NOTIFY_NEWEST_FIRST(control, on_peer_gone, absence->rank, false);
}

static void note_absence(struct tutti_control *control, const struct tutti_oob_connection *connection, int error) {
    struct tutti_absence absence = {.rank = connection->rank,
                                    .error = error,
                                    .address = connection->contact.address,
                                    .due = tutti_now() + TUTTI_WAIT_FOR_CAUSE};
    struct tutti_absence *kept = malloc(sizeof *kept);
    if (!kept) {
        settle_absence(control, &absence);
        return;
    }
    *kept = absence;
    TAILQ_INSERT_TAIL(&control->absences, kept, node);
}

static void settle_absences(struct tutti_control *control, int64_t due_by) {
    for (struct tutti_absence *first; (first = TAILQ_FIRST(&control->absences)) && first->due <= due_by;) {
        settle_absence(control, first);
        free(TUTTI_POP(&control->absences, node));
    }
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct tutti_control *control = owner;
    struct tutti_oob *oob = &control->oob;
    if (error == ENOMEM) /* no fault of the peer's; the event loop is about to give up */
        return;
    if (tutti_oob_is_peer(oob, connection) && connection->greeted)
        control->lost[connection->rank] = true;
    if (connection->rank == TUTTI_RPC_CLIENT || tutti_join_on_closed(&control->join, connection, error) ||
        connection->said_goodbye)
        return;
    bool was_closed = error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
    if (tutti_error_is_silence(error) || connection->ended_after_silence)
        control->saw_silence = true;
    if (was_closed && connection->has_joined && tutti_oob_is_peer(oob, connection)) {
        if (!has_other_connection(oob, connection))
            NOTIFY_NEWEST_FIRST(control, on_peer_gone, connection->rank, true);
    } else if (connection->greeted) {
        tutti_health_fail(oob->health, ncclRemoteError, "%s %s: %s", name_sender(oob, connection).text,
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

/* The services see the peer infos before this rank enters the barrier, and so before any peer can have joined. */
static int64_t advance_join(struct tutti_control *control) {
    if (control->oob.peer_infos && !control->has_peer_infos) {
        for (int i = 0; i < control->service_count; i++)
            if (control->services[i].table->on_peer_infos)
                control->services[i].table->on_peer_infos(control->services[i].owner);
        control->has_peer_infos = true;
    }
    if (!TAILQ_EMPTY(&control->absences)) /* the join is about to fail */
        return TUTTI_NEVER;
    int64_t deadline = tutti_join_advance(&control->join);
    if (!control->join.done)
        return deadline;
    /* The root's port must be free before the program can ask for the next communicator. */
    tutti_root_stop(control->root);
    control->root = NULL;
    control->oob.loop.has_joined = true;
    TUTTI_FOR_EACH (to, &control->oob.loop.connections, node)
        if (tutti_oob_is_live_peer(&control->oob, to))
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

static void leave(struct tutti_control *control) {
    if (control->joined)
        tutti_oob_send_posted(&control->oob);
    enum tutti_leave how = spread_any_failure(control) ? TUTTI_LEAVES_FAILED
                           : control->aborts           ? TUTTI_LEAVES_ABORTED
                                                       : TUTTI_LEAVES_DONE;
    NOTIFY_NEWEST_FIRST(control, on_leave, how);
    TUTTI_FOR_EACH (to, &control->oob.loop.connections, node)
        if (tutti_oob_is_live_peer(&control->oob, to) && !to->said_goodbye)
            to->ending = TUTTI_LINGERS;
    tutti_loop_hang_up(&control->oob.loop, how == TUTTI_LEAVES_DONE ? GOODBYE_PATIENCE : ABORT_PATIENCE);
}

static void *serve(void *argument) {
    struct tutti_control *control = argument;
    struct tutti_oob *oob = &control->oob;
    while (!control->leaving) {
        int64_t deadline = control->joined ? TUTTI_NEVER : advance_join(control);
        for (int i = 0; i < control->service_count; i++) {
            const struct tutti_service *service = control->services[i].table;
            if (service->advance && (control->joined || service->runs_in_init))
                deadline = tutti_earlier(deadline, service->advance(control->services[i].owner));
        }
        tutti_oob_send_posted(oob);
        spread_any_failure(control);
        if (!TAILQ_EMPTY(&control->absences))
            deadline = tutti_earlier(deadline, TAILQ_FIRST(&control->absences)->due);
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
    /* This rank may have failed before it reached the root, whose ranks would then wait for it. */
    if (!control->join.placed && tutti_health_result(oob->health) == ncclSystemError)
        tutti_rpc_tell_root(&control->join.rendezvous.root, tutti_health_rank(oob->health), ncclSystemError,
                            oob->health->message);
    leave(control);
    return NULL;
}

ncclResult_t tutti_control_open(struct tutti_control *control, const struct tutti_contact *contact, int rank,
                                int nranks, struct tutti_health *health) {
    static const struct tutti_loop_handler handler = {on_message, on_closed};
    TAILQ_INIT(&control->absences);
    control->lost = calloc((size_t)nranks, sizeof *control->lost);
    ncclResult_t result = control->lost
                              ? tutti_oob_open(&control->oob, contact, rank, nranks, health, &handler, control)
                              : TUTTI_OUT_OF_MEMORY("the list of ranks");
    control->is_open = !result;
    return result;
}

ncclResult_t tutti_control_start(struct tutti_control *control) {
    tutti_health_set_doorbell(control->oob.health, control->oob.loop.doorbell);
    tutti_lock(TUTTI_LOCK_CONTROLS);
    control->fork_depth = tutti_fork_depth;
    ncclResult_t result = tutti_thread_start(&control->thread, "tutti-control", serve, control);
    control->running = !result;
    if (control->running)
        TAILQ_INSERT_HEAD(&running, control, node);
    tutti_unlock(TUTTI_LOCK_CONTROLS);
    return result;
}

/* Returns true if the caller must wait for the thread. */
static bool request_stop(struct tutti_control *control) {
    if (!control->running)
        return false;
    TAILQ_REMOVE(&running, control, node);
    control->running = false;
    if (control->fork_depth != tutti_fork_depth)
        return false;
    control->leaving = true;
    tutti_doorbell_ring(control->oob.loop.doorbell);
    return true;
}

void tutti_control_stop(struct tutti_control *control) {
    tutti_lock(TUTTI_LOCK_CONTROLS);
    bool must_wait = request_stop(control);
    tutti_unlock(TUTTI_LOCK_CONTROLS);
    if (must_wait)
        pthread_join(control->thread, NULL);
}

void tutti_control_close(struct tutti_control *control) {
    if (!control->is_open)
        return;
    tutti_health_set_doorbell(control->oob.health, -1);
    tutti_oob_close(&control->oob);
}

/* A program that exits with its work done has not failed, and its peers may finish theirs. The priority puts this
 * after the program's own destructors. The lock keeps other threads from freeing a communicator meanwhile. */
__attribute__((destructor(101))) static void leave_at_exit(void) {
    tutti_lock(TUTTI_LOCK_CONTROLS);
    for (struct tutti_control *control; (control = TAILQ_FIRST(&running));) {
        if (control->fork_depth == tutti_fork_depth)
            NOTIFY_NEWEST_FIRST(control, at_exit);
        if (!request_stop(control))
            continue;
        pthread_join(control->thread, NULL);
        tutti_health_fail(control->oob.health, ncclInvalidUsage, "the process is exiting");
        tutti_health_acknowledge(control->oob.health);
    }
    tutti_unlock(TUTTI_LOCK_CONTROLS);
}
