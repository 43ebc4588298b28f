#include "core/transport/net/connector.h"

#include "core/bootstrap/outage.h"
#include "core/transport/net/engine.h"
#include "core/transport/net/routes.h"
#include "core/util/backoff.h"

#define STUCK_TIME (250 * TUTTI_MILLISECOND)
#define STOP_TIME (400 * TUTTI_MILLISECOND)

/* In a failover, the other lanes get this long once one works. A probe gets this long in all. */
#define PATIENCE_FOR_STRAGGLERS (2 * TUTTI_SECOND)
#define PATIENCE_FOR_PROBE (5 * TUTTI_SECOND)

struct lane {
    enum { LISTENING, CONNECTING, PINGING, WORKING, FAILED } state;
    int device;
    void *listener, *comm, *mhandle, *request;
    bool is_registered;
};

struct job {
    TAILQ_ENTRY(job) node, in_all;
    struct tutti_connection *conn; /* only under the lock, and not once `stopping` is set */
    bool sends, has_answered;
    struct tutti_note note;
    struct lane lanes[TUTTI_MAX_LANES];
    ncclResult_t error; /* the first, whose cause is in the note */
    int64_t began_at, deadline;
    bool is_decided; /* these three are under the lock: which lanes a receiver needs, and where the old ones end */
    uint32_t needed;
    uint64_t count;
};

struct queue {
    TAILQ_HEAD(, job) jobs;
    int length;
};

struct tutti_connector {
    struct tutti_peers *peers; /* not to be used once `stopping` is set */
    struct tutti_network network;
    _Atomic int64_t accepting_since; /* 0 outside accept */
    pthread_mutex_t lock;            /* of all that follows */
    pthread_cond_t changed;
    TAILQ_HEAD(, job) all;  /* also those that a thread is working on */
    struct queue queues[2]; /* receiving, then sending */
    pthread_t threads[2];
    int64_t connected_at; /* when a sender last made a first connection */
    int started, running;
    bool stopping, abandoned, released;
};

static void push(struct queue *queue, struct job *job) {
    TAILQ_INSERT_TAIL(&queue->jobs, job, node);
    queue->length++;
}

static struct job *pop(struct queue *queue) {
    queue->length--;
    return TUTTI_POP(&queue->jobs, node);
}

static void end_ping(const struct tutti_plugin *plugin, struct lane *lane) {
    if (lane->is_registered)
        plugin->deregMr(lane->comm, lane->mhandle);
    lane->is_registered = false;
}

static void drop(const struct tutti_plugin *plugin, struct job *job) {
    for (struct lane *lane = job->lanes; lane < job->lanes + TUTTI_MAX_LANES; lane++) {
        end_ping(plugin, lane);
        if (lane->comm)
            tutti_plugin_close(plugin, lane->comm, job->sends);
        if (lane->listener)
            plugin->closeListen(lane->listener);
    }
    free(job);
}

static void destroy(struct tutti_connector *connector) {
    for (int sends = 0; sends < 2; sends++)
        while (connector->queues[sends].length)
            drop(&connector->network.plugin, pop(&connector->queues[sends]));
    if (connector->abandoned)
        tutti_network_close(&connector->network);
    free(connector);
}

/* A comm may connect although its link is down, so an empty message must cross it. */
static ncclResult_t ping(const struct tutti_plugin *plugin, struct lane *lane, bool sends) {
    static uint64_t nothing;
    ncclResult_t result = ncclSuccess;
    int done = 0;
    if (!lane->is_registered)
        lane->is_registered =
            !(result = plugin->regMr(plugin, lane->comm, &nothing, sizeof nothing, NCCL_PTR_HOST, &lane->mhandle));
    if (!result && !lane->request)
        result = sends ? plugin->isend(plugin, lane->comm, &nothing, 0, 0, lane->mhandle, &lane->request)
                       : plugin->irecv(plugin, lane->comm, 1, &(void *){&nothing}, &(size_t){sizeof nothing}, &(int){0},
                                       &lane->mhandle, &lane->request);
    if (!result && lane->request)
        result = plugin->test(lane->request, &done, &(int){0});
    if (!result && done) {
        end_ping(plugin, lane);
        lane->state = WORKING;
    }
    return result;
}

static ncclResult_t advance_lane(struct tutti_connector *connector, struct job *job, uint32_t index) {
    const struct tutti_plugin *plugin = &connector->network.plugin;
    struct lane *lane = &job->lanes[index];
    ncclResult_t result = ncclSuccess;
    void *made = NULL;
    if (lane->state == PINGING)
        return ping(plugin, lane, job->sends);
    if (lane->state == LISTENING) {
        result = plugin->listen(plugin, lane->device, job->note.handles[index], &made);
        lane->listener = result ? NULL : made;
        lane->state = CONNECTING;
        return result || made ? result : ncclInternalError;
    }
    if (job->sends) {
        result = plugin->connect(plugin, lane->device, job->note.handles[index], &made);
    } else {
        connector->accepting_since = tutti_now();
        result = plugin->accept(plugin, lane->listener, &made);
        connector->accepting_since = 0;
    }
    if (!result && made) {
        lane->comm = made;
        lane->state = job->note.attempt ? PINGING : WORKING;
    }
    return result;
}

static uint32_t lanes_in(const struct job *job, unsigned state) {
    uint32_t mask = 0;
    for (uint32_t i = 0; i < job->note.lane_count; i++)
        mask |= (uint32_t)(job->lanes[i].state == state) << i;
    return mask;
}

static void advance_job(struct tutti_connector *connector, struct job *job) {
    tutti_network_hold_warnings(&connector->network, true);
    for (uint32_t i = 0; i < job->note.lane_count; i++) {
        ncclResult_t result = job->lanes[i].state < WORKING ? advance_lane(connector, job, i) : ncclSuccess;
        const char *cause = result ? tutti_network_take_warning(result) : NULL;
        if (result)
            job->lanes[i].state = FAILED;
        if (result && !job->error) {
            job->error = result;
            snprintf(job->note.cause, sizeof job->note.cause, "%.*s", (int)sizeof job->note.cause - 1, cause);
        }
    }
    tutti_network_hold_warnings(&connector->network, false);
}

/* Hands the lanes in `mask` to the connection's engine. */
static void conclude(struct job *job, uint32_t mask) {
    job->note.kind = TUTTI_NOTE_CONNECTED;
    job->note.mask = job->error ? job->error : ncclRemoteError;
    job->note.count = job->count;
    if (!*job->note.cause)
        snprintf(job->note.cause, sizeof job->note.cause, "%s",
                 job->note.attempt ? "no other network device reaches it" : "connecting gets no answer");
    for (uint32_t i = 0; i < job->note.lane_count; i++) {
        job->note.comms[i] = mask >> i & 1 ? job->lanes[i].comm : NULL;
        job->lanes[i].comm = mask >> i & 1 ? NULL : job->lanes[i].comm;
    }
    tutti_engine_post(job->conn, &job->note);
}

/* A sender reports its own failure, since it can wait to hear whether the peer's came first. If there are other
 * devices, its first attempt ends when no connection has been made for a while: a large job takes long over all of
 * them. */
static bool judge_sender(struct tutti_connector *connector, struct job *job) {
    const uint32_t working = lanes_in(job, WORKING), all = (1u << job->note.lane_count) - 1;
    const struct tutti_event_loop *loop = &connector->peers->oob->loop;
    if (!job->note.attempt && loop->host_timeout && __builtin_popcount(tutti_common_rails(job->conn)) > 1)
        job->deadline = tutti_later(job->began_at, connector->connected_at) + tutti_outage_failover_time(loop);
    if (working && job->note.attempt && !job->note.is_probe)
        job->deadline = tutti_earlier(job->deadline, tutti_now() + PATIENCE_FOR_STRAGGLERS);
    bool is_over = (working | lanes_in(job, FAILED)) == all || tutti_now() >= job->deadline;
    if (is_over)
        conclude(job, working);
    if (working == all && !job->note.attempt)
        connector->connected_at = tutti_now();
    return is_over;
}

/* In a first attempt all lanes must work. The sender does not say which did, since it may be gone before it could. */
static bool judge_receiver(struct job *job) {
    const struct tutti_peers *peers = job->conn->peer->peers;
    const uint32_t failed = lanes_in(job, FAILED);
    if (!job->note.attempt && !job->is_decided) {
        job->is_decided = true;
        job->needed = (1u << job->note.lane_count) - 1;
    }
    const bool has_said_goodbye = job->conn->peer->has_left && job->conn->peer->departure != TUTTI_DIED;
    const bool may_fail_over = __builtin_popcount(tutti_common_rails(job->conn)) > 1 && !has_said_goodbye;
    if (failed & job->needed && job->has_answered && may_fail_over && job->error != ncclInvalidUsage) {
        job->note.kind = TUTTI_NOTE_BROKEN;
        job->note.mask = tutti_note_rails(&job->note, failed & job->needed);
        tutti_note_send(job->conn, &job->note);
        return true;
    }
    if (failed & job->needed && (job->has_answered || !may_fail_over)) {
        tutti_health_fail(peers->oob->health, job->error == ncclRemoteError ? job->error : ncclSystemError,
                          "cannot make a connection with %s on the network %s: %s",
                          tutti_oob_name(peers->oob, job->conn->peer->rank).text, peers->network->name,
                          job->note.cause);
        return true;
    }
    if (!job->has_answered) {
        job->note.kind = TUTTI_NOTE_ANSWER;
        job->note.mask = failed;
        tutti_note_send(job->conn, &job->note);
        job->has_answered = true;
        return failed & job->needed;
    }
    bool is_over = job->is_decided && (lanes_in(job, WORKING) & job->needed) == job->needed;
    if (is_over && job->needed)
        conclude(job, job->needed);
    return is_over;
}

static bool is_superseded(const struct job *job) {
    return job->conn->attempts[job->note.is_bulk] != job->note.attempt + 1;
}

static bool is_pointless(const struct job *job) {
    const struct tutti_connection *conn = job->conn;
    return tutti_health_result(conn->peer->peers->oob->health) || is_superseded(job) ||
           (conn->peer->has_left &&
            (job->note.attempt || !conn->peer->counts.transfers[conn->conn_index][!job->sends]));
}

/* The caller holds the lock, which is released around the plugin's calls. Returns true if the job got further. */
static bool work_on(struct tutti_connector *connector, struct job *job) {
    bool listens = !job->sends && !job->has_answered, done = is_pointless(job);
    if (!done) {
        pthread_mutex_unlock(&connector->lock);
        advance_job(connector, job);
        pthread_mutex_lock(&connector->lock);
        done = connector->stopping || is_superseded(job) ||
               (job->sends ? judge_sender(connector, job) : judge_receiver(job));
    }
    if (!done) {
        push(&connector->queues[job->sends], job);
        return listens;
    }
    TAILQ_REMOVE(&connector->all, job, in_all);
    pthread_mutex_unlock(&connector->lock);
    drop(&connector->network.plugin, job);
    pthread_mutex_lock(&connector->lock);
    return true;
}

static bool has_duty(const struct tutti_connector *connector, bool is_second, bool sends) {
    return !connector->stopping && connector->queues[sends].length && (connector->started == 1 || is_second == sends);
}

static void *serve(void *argument) {
    struct tutti_connector *connector = argument;
    struct tutti_backoff backoff = {0};
    pthread_mutex_lock(&connector->lock);
    bool is_second = !pthread_equal(connector->threads[0], pthread_self());
    while (!connector->stopping) {
        bool moved = false;
        for (int sends = 1; sends >= 0; sends--)
            for (int left = connector->queues[sends].length; left && has_duty(connector, is_second, sends); left--)
                moved |= work_on(connector, pop(&connector->queues[sends]));
        if (moved) {
            backoff = (struct tutti_backoff){0};
        } else if (has_duty(connector, is_second, false) || has_duty(connector, is_second, true)) {
            pthread_mutex_unlock(&connector->lock);
            tutti_backoff_wait(&backoff, true);
            pthread_mutex_lock(&connector->lock);
        } else if (!connector->stopping) {
            pthread_cond_wait(&connector->changed, &connector->lock);
        }
    }
    bool is_last_user = !--connector->running && connector->released;
    pthread_mutex_unlock(&connector->lock);
    if (is_last_user)
        destroy(connector);
    return NULL;
}

/* The caller holds the lock. */
static void start_thread(struct tutti_connector *connector) {
    ncclResult_t result =
        tutti_thread_start(&connector->threads[connector->started], "tutti-connect", serve, connector);
    if (result)
        tutti_health_escalate(connector->peers->oob->health, result);
    connector->started += !result;
    connector->running += !result;
}

struct tutti_connector *tutti_connector_create(struct tutti_peers *peers) {
    struct tutti_connector *connector = malloc(sizeof *connector);
    if (connector)
        *connector = (struct tutti_connector){.peers = peers,
                                              .network = *peers->network,
                                              .all = TAILQ_HEAD_INITIALIZER(connector->all),
                                              .queues = {{.jobs = TAILQ_HEAD_INITIALIZER(connector->queues[0].jobs)},
                                                         {.jobs = TAILQ_HEAD_INITIALIZER(connector->queues[1].jobs)}},
                                              .lock = PTHREAD_MUTEX_INITIALIZER,
                                              .changed = PTHREAD_COND_INITIALIZER};
    return connector;
}

void tutti_connector_add(struct tutti_connector *connector, struct tutti_connection *conn,
                         const struct tutti_note *note) {
    const struct tutti_peers *peers = connector->peers;
    struct job *job = malloc(sizeof *job);
    if (!job) {
        tutti_health_fail(connector->peers->oob->health, ncclSystemError, "out of memory for a connection");
        return;
    }
    *job = (struct job){
        .conn = conn, .sends = conn->sends, .note = *note, .began_at = tutti_now(), .deadline = TUTTI_NEVER};
    if (note->attempt)
        job->deadline =
            note->is_probe ? tutti_now() + PATIENCE_FOR_PROBE : tutti_deadline(peers->oob->loop.host_timeout);
    /* An answer's mask has the lanes on which the receiver could not listen. They spoil a first attempt. */
    for (uint32_t i = 0; i < note->lane_count; i++) {
        bool is_spoilt = conn->sends && (note->attempt ? note->mask >> i & 1 : note->mask);
        job->lanes[i] = (struct lane){.state = is_spoilt     ? FAILED
                                               : conn->sends ? CONNECTING
                                                             : LISTENING,
                                      .device = conn->sends ? tutti_routes_device_towards(peers->network, note, i)
                                                            : peers->network->device_on[note->rails[i].receiver]};
    }
    pthread_mutex_lock(&connector->lock);
    TAILQ_INSERT_TAIL(&connector->all, job, in_all);
    push(&connector->queues[job->sends], job);
    if (!connector->started)
        start_thread(connector);
    pthread_cond_broadcast(&connector->changed);
    pthread_mutex_unlock(&connector->lock);
}

void tutti_connector_conclude(struct tutti_connector *connector, const struct tutti_connection *conn,
                              const struct tutti_note *note) {
    pthread_mutex_lock(&connector->lock);
    TUTTI_FOR_EACH (job, &connector->all, in_all) {
        if (job->conn != conn || job->note.is_bulk != note->is_bulk || job->note.attempt != note->attempt ||
            job->is_decided)
            continue;
        job->is_decided = true;
        job->needed = note->mask & ((1u << job->note.lane_count) - 1);
        job->count = note->count;
    }
    pthread_mutex_unlock(&connector->lock);
}

void tutti_connector_check(struct tutti_connector *connector) {
    int64_t since = connector->accepting_since;
    if (!since || tutti_now() - since < STUCK_TIME)
        return;
    pthread_mutex_lock(&connector->lock);
    if (connector->started == 1 && connector->queues[true].length)
        start_thread(connector);
    pthread_mutex_unlock(&connector->lock);
}

void tutti_connector_stop(struct tutti_connector *connector) {
    int64_t deadline = tutti_now() + STOP_TIME;
    struct tutti_backoff backoff = {0};
    pthread_mutex_lock(&connector->lock);
    connector->stopping = true;
    pthread_cond_broadcast(&connector->changed);
    while (connector->running && tutti_now() < deadline) {
        pthread_mutex_unlock(&connector->lock);
        tutti_backoff_wait(&backoff, true);
        pthread_mutex_lock(&connector->lock);
    }
    bool abandoned = connector->abandoned = connector->running;
    if (abandoned) {
        connector->peers->network->started = false;
        tutti_log(NCCL_LOG_WARN, "the network %s is stuck in setting up a connection, and is left behind",
                  connector->network.name);
    }
    for (int i = 0; i < connector->started; i++) {
        if (abandoned)
            pthread_detach(connector->threads[i]);
        else
            pthread_join(connector->threads[i], NULL);
    }
    pthread_mutex_unlock(&connector->lock);
}

void tutti_connector_release(struct tutti_connector *connector) {
    pthread_mutex_lock(&connector->lock);
    connector->released = true;
    bool is_last_user = !connector->running;
    pthread_mutex_unlock(&connector->lock);
    if (is_last_user)
        destroy(connector);
}
