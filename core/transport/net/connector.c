#include "core/transport/net/connector.h"

#include "core/transport/setup.h"
#include "core/util/backoff.h"

#define STUCK_TIME (250 * TUTTI_MILLISECOND)
#define STOP_TIME (400 * TUTTI_MILLISECOND)

struct job {
    TAILQ_ENTRY(job) node;
    struct tutti_connection *conn; /* only under the lock, and not once `stopping` is set */
    bool sends;
    int devices[TUTTI_MAX_NICS_PER_CONNECTION];
    struct tutti_net_details details;
    void *listeners[TUTTI_MAX_NICS_PER_CONNECTION];
    struct tutti_net_comms net_comms;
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
    struct queue queues[2]; /* receiving, then sending */
    pthread_t threads[2];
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

static void drop(const struct tutti_plugin *plugin, struct job *job) {
    tutti_net_comms_close(&job->net_comms, plugin, job->sends);
    for (int nic = 0; nic < TUTTI_MAX_NICS_PER_CONNECTION; nic++)
        if (job->listeners[nic])
            plugin->closeListen(job->listeners[nic]);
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

static ncclResult_t listen_on_all(const struct tutti_connector *connector, struct job *job) {
    ncclResult_t result = ncclSuccess;
    for (int nic = 0; nic < job->net_comms.count && !result; nic++) {
        result = connector->network.plugin.listen(&connector->network.plugin, job->devices[nic],
                                                  job->details.handles[nic], &job->listeners[nic]);
        if (!result && !job->listeners[nic])
            result = ncclInternalError;
    }
    return result;
}

static ncclResult_t try_all(struct tutti_connector *connector, struct job *job, bool *done) {
    const struct tutti_plugin *plugin = &connector->network.plugin;
    ncclResult_t result = ncclSuccess;
    *done = true;
    for (int nic = 0; nic < job->net_comms.count && !result; nic++) {
        void *comm = job->net_comms.comms[nic];
        if (!comm && job->sends) {
            result = plugin->connect(plugin, job->devices[nic], job->details.handles[nic], &comm);
        } else if (!comm) {
            connector->accepting_since = tutti_now();
            result = plugin->accept(plugin, job->listeners[nic], &comm);
            connector->accepting_since = 0;
        }
        job->net_comms.comms[nic] = result ? NULL : comm;
        *done &= comm != NULL;
    }
    return result;
}

/* A sender reports its own failure, since it can wait to hear whether the peer's came first. */
static void conclude(const struct tutti_peers *peers, struct job *job, ncclResult_t result) {
    struct tutti_connection *conn = job->conn;
    const char *problem = result ? tutti_network_take_warning(result) : NULL;
    if (problem && job->sends)
        conn->problem = strdup(problem);
    if (problem && !conn->problem) {
        tutti_health_fail(peers->oob->health, result == ncclRemoteError ? result : ncclSystemError,
                          "cannot make a connection with %s on the network %s: %s",
                          tutti_oob_name(peers->oob, conn->peer->rank).text, peers->network->name, problem);
        return;
    }
    if (!problem) {
        conn->net_comms = job->net_comms;
        job->net_comms.count = 0;
    }
    tutti_connection_set_ready(conn, TUTTI_VIA_NET);
}

static bool is_pointless(const struct job *job) {
    const struct tutti_peer *peer = job->conn->peer;
    return tutti_health_result(peer->peers->oob->health) ||
           (peer->has_left && !peer->counts.transfers[job->conn->conn_index][!job->sends]);
}

static void send_handles(const struct job *job) {
    struct tutti_setup answer = {.works = true};
    memcpy(answer.details, &job->details, sizeof job->details);
    tutti_setup_send(job->conn, TUTTI_VIA_NET, &answer);
}

/* The caller holds the lock, which is released around the plugin's calls. Returns true if the job got further. */
static bool work_on(struct tutti_connector *connector, struct job *job) {
    bool listens = !job->sends && !job->listeners[0], done = is_pointless(job);
    if (!done) {
        pthread_mutex_unlock(&connector->lock);
        ncclResult_t result = listens ? listen_on_all(connector, job) : try_all(connector, job, &done);
        pthread_mutex_lock(&connector->lock);
        done |= result || connector->stopping;
        if (done && !connector->stopping)
            conclude(connector->peers, job, result);
        else if (!done && listens)
            send_handles(job);
    }
    if (!done) {
        push(&connector->queues[job->sends], job);
        return listens;
    }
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
                                              .queues = {{.jobs = TAILQ_HEAD_INITIALIZER(connector->queues[0].jobs)},
                                                         {.jobs = TAILQ_HEAD_INITIALIZER(connector->queues[1].jobs)}},
                                              .lock = PTHREAD_MUTEX_INITIALIZER,
                                              .changed = PTHREAD_COND_INITIALIZER};
    return connector;
}

static bool is_among(int device, const struct tutti_device_list *list) {
    for (int i = 0; i < list->count; i++)
        if (list->devices[i] == device)
            return true;
    return false;
}

/* A back end's connection keeps to the device that was chosen for it, unless that is a socket that does not lead to the
 * peer. */
static int choose_device(const struct tutti_connection *conn, const struct tutti_net_details *details,
                         const struct tutti_device_list *devices, int nic) {
    const struct tutti_peers *peers = conn->peer->peers;
    int own = peers->oob->rank, other = conn->peer->rank, count = (int)details->device_count;
    bool is_backends = peers->options[conn->conn_index].unbuffered_above;
    int nearest = is_backends ? peers->options[conn->conn_index].device : -1;
    int first = is_backends ? (int)conn->conn_index
                            : tutti_hosts_first_device(peers->hosts, conn->sends ? own : other,
                                                       conn->sends ? other : own, count);
    int turn = (first + nic) % count;
    if (conn->sends)
        return tutti_routes_device_towards(peers->network, details->handles[nic],
                                           nearest >= 0 ? nearest : peers->network->usable[turn]);
    return nearest >= 0 && (!peers->network->addresses->family || is_among(nearest, devices)) ? nearest
                                                                                              : devices->devices[turn];
}

void tutti_connector_add(struct tutti_connector *connector, struct tutti_connection *conn,
                         const struct tutti_net_details *details, const struct tutti_device_list *devices) {
    struct job *job = malloc(sizeof *job);
    if (!job) {
        tutti_health_fail(connector->peers->oob->health, ncclSystemError, "out of memory for a connection");
        return;
    }
    *job = (struct job){
        .conn = conn, .sends = conn->sends, .details = *details, .net_comms.count = (int)details->nic_count};
    for (int nic = 0; nic < job->net_comms.count; nic++)
        job->devices[nic] = choose_device(conn, details, devices, nic);
    pthread_mutex_lock(&connector->lock);
    push(&connector->queues[job->sends], job);
    if (!connector->started)
        start_thread(connector);
    pthread_cond_broadcast(&connector->changed);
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
