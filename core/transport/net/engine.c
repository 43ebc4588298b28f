#include "core/transport/net/engine.h"

#include "core/transport/net/connector.h"
#include "core/util/backoff.h"

#include <time.h>

/* A sender nudges its receiver after waiting this long. In a collective, the receiver is most likely just late. */
#define NUDGE_AFTER (200 * TUTTI_MICROSECOND)
#define NUDGE_COLLECTIVE_AFTER (50 * TUTTI_MILLISECOND)
/* The engine's thread sweeps at this interval. It goes on for a while with no work, so that calls need not wake it. */
#define TICK TUTTI_MILLISECOND
enum { IDLE_TICKS = 100 };

static _Thread_local const struct tutti_engine *entered;

struct tutti_mail {
    TAILQ_ENTRY(tutti_mail) node;
    struct tutti_connection *conn;
    struct tutti_note note;
};

struct tutti_engine *tutti_engine_create(struct tutti_peers *peers, const struct tutti_topology *topology,
                                         bool is_for_gpu) {
    struct tutti_engine *engine = malloc(sizeof *engine);
    bool is_sockets = tutti_network_is_sockets(peers->network);
    bool completes_locally = is_sockets && peers->network->device_count == 1;
    if (engine)
        *engine =
            (struct tutti_engine){.peers = peers,
                                  .topology = topology,
                                  .is_for_gpu = is_for_gpu,
                                  .is_sockets = is_sockets,
                                  .completes_locally = completes_locally,
                                  .can_bypass = completes_locally && peers->network->plugin.table == &tutti_net_socket,
                                  .lock = PTHREAD_MUTEX_INITIALIZER,
                                  .nets = TAILQ_HEAD_INITIALIZER(engine->nets),
                                  .busy = TAILQ_HEAD_INITIALIZER(engine->busy),
                                  .stuck = TAILQ_HEAD_INITIALIZER(engine->stuck),
                                  .mail_lock = PTHREAD_MUTEX_INITIALIZER,
                                  .woken = PTHREAD_COND_INITIALIZER,
                                  .mail = TAILQ_HEAD_INITIALIZER(engine->mail)};
    return engine;
}

static bool has_work(const struct tutti_stream *stream) {
    if (!stream->conn->sends)
        return !stream->has_failed &&
               (stream->next || (stream->lane_count && stream->completed < stream->queued &&
                                 (stream->posted < stream->queued || stream->completed < stream->nudged)));
    return (stream->completed < stream->queued && !tutti_stream_is_forsaken(stream)) ||
           (stream->next && !stream->has_failed);
}

void tutti_engine_watch(struct tutti_stream *stream) {
    struct tutti_engine *engine = tutti_engine_of(stream->conn);
    bool is_busy = has_work(stream);
    if (is_busy && !stream->is_busy)
        TAILQ_INSERT_TAIL(&engine->busy, stream, node);
    else if (!is_busy && stream->is_busy)
        TAILQ_REMOVE(&engine->busy, stream, node);
    stream->is_busy = is_busy;
}

static struct tutti_mail *take_mail(struct tutti_engine *engine) {
    pthread_mutex_lock(&engine->mail_lock);
    struct tutti_mail *mail = TUTTI_POP(&engine->mail, node);
    engine->has_mail = mail != NULL;
    pthread_mutex_unlock(&engine->mail_lock);
    return mail;
}

static void drop_note(const struct tutti_connection *conn, struct tutti_note *note) {
    if (note->kind == TUTTI_NOTE_CONNECTED)
        tutti_note_close_comms(note, &conn->peer->peers->network->plugin, conn->sends);
}

static void heed(struct tutti_connection *conn, struct tutti_note *note) {
    struct tutti_net *net = tutti_net_get(conn);
    struct tutti_stream *stream = !net                               ? NULL
                                  : note->kind == TUTTI_NOTE_STALLED ? net->awaited
                                                                     : &net->streams[note->is_bulk];
    if (stream) {
        tutti_stream_heed(stream, note);
        if (!conn->sends && !net->shown)
            tutti_eager_refill(net);
        tutti_stream_steer(stream);
        tutti_stream_post(stream);
        tutti_engine_watch(stream);
    }
    if (stream && stream->is_bulk && note->kind == TUTTI_NOTE_NUDGE && !net->is_stuck) {
        TAILQ_INSERT_TAIL(&net->engine->stuck, net, in_stuck);
        net->engine->has_stuck = net->is_stuck = true;
    }
    drop_note(conn, note);
}

static void heed_mail(struct tutti_engine *engine) {
    for (struct tutti_mail *mail; (mail = take_mail(engine)); free(mail))
        heed(mail->conn, &mail->note);
}

/* A plugin warns of a failure that a failover may yet mend, so its warnings are held back. */
static inline void settle_in(struct tutti_engine *engine) {
    if (!engine->completes_locally)
        tutti_network_hold_warnings(engine->peers->network, true);
    if (engine->has_mail)
        heed_mail(engine);
}

void tutti_engine_lock(struct tutti_engine *engine) {
    entered = engine;
    pthread_mutex_lock(&engine->lock);
}

void tutti_engine_unlock(struct tutti_engine *engine) {
    pthread_mutex_unlock(&engine->lock);
    entered = NULL;
}

void tutti_engine_enter(struct tutti_engine *engine) {
    tutti_engine_lock(engine);
    settle_in(engine);
}

void tutti_engine_leave(struct tutti_engine *engine) {
    const struct tutti_stream *first = TAILQ_FIRST(&engine->busy);
    bool wakes =
        first && !engine->is_awake && !engine->is_for_gpu && !(engine->completes_locally && first->conn->sends);
    if (engine->has_work != (first != NULL))
        engine->has_work = first != NULL;
    if (engine->has_mail) /* it came meanwhile, and the store above may have undone its poster's */
        engine->has_work = true;
    engine->is_awake |= wakes;
    if (!engine->completes_locally)
        tutti_network_hold_warnings(engine->peers->network, false);
    tutti_engine_unlock(engine);
    if (wakes)
        tutti_engine_wake(engine);
}

/* Ranks may all send messages before they receive. The receiver then takes what fits without its program's help. */
static void nudge_if_stuck(struct tutti_stream *stream, bool moved, int64_t patience) {
    int64_t now = moved || stream->nudged >= stream->queued || !stream->lane_count ? 0 : tutti_now();
    if (!now || !stream->idle_since)
        stream->idle_since = now;
    else if (now - stream->idle_since >= patience)
        tutti_note_send(stream->conn, &(struct tutti_note){TUTTI_NOTE_NUDGE, .is_bulk = stream->is_bulk,
                                                           .count = stream->nudged = stream->queued});
}

/* No call may be waiting for the send any more. If the peer has left, that is the cause, and others report it. */
static void report_if_due(const struct tutti_stream *stream) {
    const struct tutti_peer *peer = stream->conn->peer;
    if (stream->completed < stream->queued && !peer->has_left &&
        tutti_now() - stream->idle_since > 2 * TUTTI_WAIT_FOR_CAUSE)
        tutti_health_fail(peer->peers->oob->health,
                          stream->error == ncclRemoteError ? ncclRemoteError : ncclSystemError, "cannot send to %s: %s",
                          tutti_oob_name(peer->peers->oob, peer->rank).text,
                          stream->cause ? stream->cause : "out of memory");
}

static bool sweep(struct tutti_engine *engine, bool drains) {
    bool any_moved = false;
    if (tutti_health_result(engine->peers->oob->health))
        return false;
    TUTTI_FOR_EACH_SAFE (stream, &engine->busy, node) {
        const struct tutti_connection *conn = stream->conn;
        if (stream->sleep > engine->sleeps)
            continue;
        bool moved = tutti_stream_drive(stream);
        bool is_message = conn->conn_index % TUTTI_CONN_KINDS == TUTTI_SEND_RECV_CONN;
        if (conn->sends && stream->has_failed)
            report_if_due(stream);
        else if (conn->sends && (!stream->is_bulk || engine->is_for_gpu))
            nudge_if_stuck(stream, moved, is_message || drains ? NUDGE_AFTER : NUDGE_COLLECTIVE_AFTER);
        if (conn->sends && !engine->completes_locally)
            tutti_stream_watch_sends(stream);
        if (conn->sends && !stream->lane_count)
            tutti_connector_check(engine->peers->connector);
        tutti_engine_watch(stream);
        any_moved |= moved;
    }
    return any_moved;
}

bool tutti_engine_sweep_entered(struct tutti_engine *engine) {
    return sweep(engine, false);
}

bool tutti_engine_sweep(struct tutti_engine *engine) {
    tutti_engine_enter(engine);
    bool moved = sweep(engine, false);
    tutti_engine_leave(engine);
    return moved;
}

void tutti_engine_list_wakers(struct tutti_engine *engine, struct tutti_wakers *wakers) {
    tutti_engine_lock(engine);
    TUTTI_FOR_EACH (stream, &engine->busy, node)
        tutti_stream_list_wakers(stream, wakers);
    tutti_engine_unlock(engine);
}

void tutti_engine_sleep_on(struct tutti_stream *stream, struct tutti_wakers *wakers) {
    stream->sleep = tutti_engine_of(stream->conn)->sleeps + 1;
    tutti_stream_list_wakers(stream, wakers);
}

void tutti_engine_end_sleep(struct tutti_engine *engine) {
    engine->sleeps++;
}

bool tutti_engine_drain(struct tutti_engine *engine, int64_t deadline) {
    if (entered == engine) /* a signal handler has called exit in the middle of a call */
        return true;
    for (struct tutti_backoff backoff = {0};; tutti_backoff_wait(&backoff, true)) {
        bool is_sending = false, has_lost = false;
        tutti_engine_enter(engine);
        sweep(engine, true);
        TUTTI_FOR_EACH (stream, &engine->busy, node) {
            is_sending |= stream->conn->sends && stream->completed < stream->queued && !stream->conn->peer->has_left;
            has_lost |= stream->has_failed;
        }
        tutti_engine_leave(engine);
        if (!is_sending || tutti_health_result(engine->peers->oob->health))
            return !has_lost;
        if (tutti_now() >= deadline)
            return false;
    }
}

/* ---- The engine's own thread ---- */

void tutti_engine_wake(struct tutti_engine *engine) {
    if (atomic_exchange(&engine->is_woken, true))
        return;
    pthread_mutex_lock(&engine->mail_lock);
    pthread_cond_signal(&engine->woken);
    pthread_mutex_unlock(&engine->mail_lock);
}

void tutti_engine_sleep(struct tutti_engine *engine, int64_t duration) {
    int64_t end = duration == TUTTI_NEVER ? 0 : tutti_real_time() + duration;
    pthread_mutex_lock(&engine->mail_lock);
    if (!engine->is_woken && end)
        pthread_cond_clockwait(&engine->woken, &engine->mail_lock, CLOCK_MONOTONIC,
                               &(struct timespec){end / TUTTI_SECOND, end % TUTTI_SECOND});
    else if (!engine->is_woken)
        pthread_cond_wait(&engine->woken, &engine->mail_lock);
    engine->is_woken = false;
    pthread_mutex_unlock(&engine->mail_lock);
}

/* If the lock is taken, a call is doing the work. */
static void *serve(void *argument) {
    struct tutti_engine *engine = argument;
    for (int idle_ticks = 0; !engine->is_stopping;) {
        bool is_awake = true;
        if (pthread_mutex_trylock(&engine->lock) == 0) {
            settle_in(engine);
            sweep(engine, false);
            bool has_failed = tutti_health_result(engine->peers->oob->health);
            idle_ticks = TAILQ_EMPTY(&engine->busy) ? idle_ticks + 1 : 0;
            is_awake = !has_failed && idle_ticks < (engine->completes_locally ? 1 : IDLE_TICKS);
            engine->is_awake = is_awake || has_failed;
            tutti_engine_leave(engine);
        }
        tutti_engine_sleep(engine, is_awake ? TICK : TUTTI_NEVER);
        idle_ticks = is_awake ? idle_ticks : 0;
    }
    return NULL;
}

void tutti_engine_post(struct tutti_connection *conn, struct tutti_note *note) {
    struct tutti_engine *engine = tutti_engine_of(conn);
    struct tutti_mail *mail = malloc(sizeof *mail);
    ncclResult_t result = ncclSuccess;
    if (!mail) {
        tutti_health_fail(engine->peers->oob->health, ncclSystemError, "out of memory for a connection");
        drop_note(conn, note);
        return;
    }
    *mail = (struct tutti_mail){.conn = conn, .note = *note};
    pthread_mutex_lock(&engine->mail_lock);
    TAILQ_INSERT_TAIL(&engine->mail, mail, node);
    engine->has_mail = true;
    engine->has_work = true;
    if (!engine->is_for_gpu && !engine->has_thread)
        engine->has_thread = !(result = tutti_thread_start(&engine->thread, "tutti-net", serve, engine));
    pthread_mutex_unlock(&engine->mail_lock);
    if (result)
        tutti_health_escalate(engine->peers->oob->health, result);
    tutti_engine_wake(engine);
}

static void deregister(const struct tutti_engine *engine, struct tutti_net_memory *memory) {
    pthread_mutex_lock(&engine->peers->registry->lock);
    TUTTI_FOR_EACH (handle, &memory->region.handles, node)
        ((struct tutti_lane *)handle->cache)->recent = NULL;
    tutti_region_release_handles(&memory->region);
    pthread_mutex_unlock(&engine->peers->registry->lock);
}

void tutti_engine_deregister(struct tutti_engine *engine, struct tutti_net_memory *memory) {
    tutti_engine_enter(engine);
    deregister(engine, memory);
    tutti_engine_leave(engine);
}

void tutti_engine_trim(struct tutti_engine *engine) {
    tutti_engine_enter(engine);
    TUTTI_FOR_EACH (net, &engine->nets, node)
        net->pool_user = (struct tutti_pool_user){0};
    for (int i = 0; i < 2 * TUTTI_CONN_KINDS; i++) {
        struct tutti_pool *pool = &engine->pools[i / 2][i % 2];
        if (pool->taken_count)
            continue;
        TUTTI_FOR_EACH (slab, &pool->slabs, node)
            deregister(engine, &slab->memory);
        tutti_pool_free(pool, i % 2);
        pool->slot_count = 0;
    }
    tutti_engine_leave(engine);
}

void tutti_engine_close(struct tutti_engine *engine) {
    tutti_engine_lock(engine);
    TUTTI_FOR_EACH (net, &engine->nets, node)
        if (!engine->is_closed)
            tutti_net_close(net);
    engine->is_closed = true;
    TAILQ_INIT(&engine->busy);
    settle_in(engine);
    tutti_engine_leave(engine);
}

void tutti_engine_free(struct tutti_engine *engine) {
    engine->is_stopping = true;
    tutti_engine_wake(engine);
    if (engine->has_thread)
        pthread_join(engine->thread, NULL);
    tutti_engine_close(engine);
    pthread_mutex_lock(&engine->peers->registry->lock);
    tutti_handle_cache_clear(&engine->buffers);
    pthread_mutex_unlock(&engine->peers->registry->lock);
    for (int i = 0; i < 2 * TUTTI_CONN_KINDS; i++)
        tutti_pool_free(&engine->pools[i / 2][i % 2], i % 2);
    TUTTI_FREE_ALL(&engine->nets, node);
    free(engine);
}
