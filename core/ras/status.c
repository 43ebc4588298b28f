#include "core/ras/ras.h"

#include "plugins/common/descriptor.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

/* The communicators whose control threads are running, oldest first. Under TUTTI_LOCK_STATUS. */
static TAILQ_HEAD(, tutti_status) listed = TAILQ_HEAD_INITIALIZER(listed);
static unsigned listed_at_fork_depth;

static struct tutti_card own_card(ncclComm_t comm, bool has_peer_infos) {
    struct tutti_card card =
        tutti_card_of(has_peer_infos ? &comm->control.oob.peer_infos[comm->rank] : &comm->control.join.info);
    card.job_rank = card.job_rank < 0 ? comm->rank : card.job_rank;
    return card;
}

/* Ids repeat under NCCL_COMM_ID, but each listener has its own secret. */
static uint64_t identify(ncclComm_t comm, bool has_joined) {
    const struct tutti_contact *first =
        has_joined ? &comm->control.oob.peer_infos[0].contact : &comm->control.join.check_in.first_root;
    return tutti_hash(first->secret.words[0], &first->address.port, sizeof first->address.port);
}

/* The peers are those 1, 2, 4... ranks ahead, so that some are on other hosts. The thread blocks SIGXFSZ. */
static void write_file(ncclComm_t comm, bool has_joined) {
    struct tutti_status_file file = {TUTTI_WIRE_VERSION,
                                     tutti_link_local_interface,
                                     has_joined ? 0 : identify(comm, false),
                                     {own_card(comm, has_joined)}};
    for (int i = 0; has_joined && 1 << i < comm->nranks; i++)
        file.cards[i + 1] = tutti_card_of(&comm->control.oob.peer_infos[(comm->rank + (1 << i)) % comm->nranks]);
    if (pwrite(comm->control.oob.loop.spare, &file, sizeof file, 0) != sizeof file)
        tutti_log(NCCL_LOG_INFO, "`tutti status` cannot find rank %d: %s", comm->rank, tutti_errno_text(errno));
}

/* The file is the event loop's spare descriptor. Once that has been used, there is a new one only after an observer. */
static void keep_file(ncclComm_t comm, struct tutti_status *status) {
    struct tutti_event_loop *loop = &comm->control.oob.loop;
    const bool makes_file = loop->spare < 0 && status->wants_file;
    if (makes_file) {
        tutti_fd_reserve_standard();
        loop->spare = tutti_fd_adopt(memfd_create(TUTTI_STATUS_FILE, MFD_CLOEXEC));
        status->wants_file = loop->spare < 0 && (errno == EMFILE || errno == ENFILE);
    }
    if (loop->spare >= 0 && (makes_file || status->has_filed_peers != comm->control.joined)) {
        status->has_filed_peers = comm->control.joined;
        write_file(comm, status->has_filed_peers);
    }
}

static void note_activity(struct tutti_status *status) {
    const uint64_t calls = status->comm->context.call_log.length;
    if (calls != status->calls_seen)
        status->active_since = tutti_now();
    status->calls_seen = calls;
}

static void enlist(ncclComm_t comm, struct tutti_status *status) {
    tutti_lock(TUTTI_LOCK_STATUS);
    if (listed_at_fork_depth != tutti_fork_depth)
        TAILQ_INIT(&listed);
    listed_at_fork_depth = tutti_fork_depth;
    status->comm = comm;
    status->active_since = tutti_now();
    TAILQ_INSERT_TAIL(&listed, status, node);
    tutti_unlock(TUTTI_LOCK_STATUS);
    status->wants_file = true;
}

/* Calls read no clock. The watchdog wakes the thread each second, which dates them closely enough. */
static int64_t advance(void *owner) {
    ncclComm_t comm = owner;
    struct tutti_status *status = &tutti_ras_of(comm)->status;
    if (!status->comm)
        enlist(comm, status);
    keep_file(comm, status);
    tutti_lock(TUTTI_LOCK_STATUS);
    note_activity(status);
    tutti_unlock(TUTTI_LOCK_STATUS);
    return TUTTI_NEVER;
}

static void delist(void *owner, enum tutti_leave how) {
    ncclComm_t comm = owner;
    struct tutti_status *status = &tutti_ras_of(comm)->status;
    if (!status->comm)
        return;
    tutti_lock(TUTTI_LOCK_STATUS);
    TAILQ_REMOVE(&listed, status, node);
    tutti_unlock(TUTTI_LOCK_STATUS);
    tutti_fd_close(comm->control.oob.loop.spare);
    comm->control.oob.loop.spare = -1;
}

/* A rank cannot finish a call without a root before all ranks have begun it. */
static struct tutti_signature find_call_made_by_all(const struct tutti_call_log_copy *log, bool has_finished_all) {
    uint32_t unfinished = 0;
    TUTTI_FOR_EACH_WAIT (wait, log)
        if (!unfinished && !tutti_has_peer(wait->signature.collective))
            unfinished = wait->signature.sequence;
    for (uint64_t number = log->end; number-- > log->first;) {
        const struct tutti_signature *call = &tutti_call_log_at(log, number)->signature;
        if (tutti_has_peer(call->collective))
            continue;
        if (!unfinished && !call->on_gpu)
            unfinished = call->sequence + has_finished_all;
        if (unfinished && tutti_is_before(call->sequence, unfinished) && tutti_needs_all_ranks(call))
            return *call;
    }
    return (struct tutti_signature){0};
}

static void describe(struct tutti_status *status, struct tutti_comm_status *out) {
    ncclComm_t comm = status->comm;
    const struct tutti_control *control = &comm->control;
    const bool has_joined = control->joined, has_peer_infos = control->has_peer_infos;
    struct tutti_call_log_copy log;
    note_activity(status);
    tutti_call_log_read(&comm->context.call_log, &log);
    const int64_t now = tutti_now();
    out->comm = identify(comm, has_joined);
    out->own = own_card(comm, has_peer_infos);
    if (!has_peer_infos)
        out->root = tutti_card_of(&(struct tutti_peer_info){.contact = control->join.rendezvous.root});
    out->name = tutti_health_name(&comm->health);
    out->rank = comm->rank;
    out->nranks = comm->nranks;
    out->sequence = comm->sequence;
    out->has_joined = has_joined;
    out->is_in_call = comm->context.busy;
    out->has_queued_calls = comm->queue.pending > 0 || !comm->options.blocking;
    out->thread = comm->options.thread;
    out->device = comm->device;
    out->active_since = now - status->active_since;
    if (log.first < log.end)
        out->last_call = *tutti_call_log_at(&log, log.end - 1);
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++) {
        out->waits[waiter] = log.waits[waiter];
        out->waits[waiter].since = now - log.waits[waiter].since;
    }
    out->rpc_wait = status->rpc_wait;
    out->rpc_wait.since = now - status->rpc_wait.since;
    if ((out->has_failed = tutti_health_result(&comm->health) != ncclSuccess))
        memcpy(out->failure, comm->health.message, sizeof out->failure);
    out->made_by_all = find_call_made_by_all(&log, !out->is_in_call && !out->has_failed); /* both read after the log */
}

static bool show_status(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    ncclComm_t comm = owner;
    int count = 0;
    tutti_ras_of(comm)->status.wants_file = comm->control.oob.loop.spare < 0;
    tutti_lock(TUTTI_LOCK_STATUS);
    TUTTI_FOR_EACH (status, &listed, node)
        count++;
    size = sizeof(struct tutti_process_status) + (size_t)count * sizeof(struct tutti_comm_status);
    struct tutti_process_status *reply = calloc(1, size);
    TUTTI_FOR_EACH (status, &listed, node)
        if (reply)
            describe(status, &reply->comms[reply->comm_count++]);
    tutti_unlock(TUTTI_LOCK_STATUS);
    if (!reply)
        return false;
    reply->main_thread = (unsigned char)tutti_process_stat(0).state;
    tutti_loop_send(from, TUTTI_STATUS, reply, size);
    free(reply);
    return true;
}

static bool show_cards(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    const uint64_t wanted = *(const uint64_t *)payload;
    ncclComm_t found = NULL;
    tutti_lock(TUTTI_LOCK_STATUS);
    TUTTI_FOR_EACH (status, &listed, node)
        if (status->comm->control.has_peer_infos && identify(status->comm, status->comm->control.joined) == wanted)
            found = status->comm;
    struct tutti_cards *cards =
        tutti_cards_make(wanted, found ? found->control.oob.peer_infos : NULL, 0, found ? found->nranks : 0);
    tutti_unlock(TUTTI_LOCK_STATUS);
    tutti_cards_send(from, cards);
    return true;
}

const struct tutti_service tutti_status_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_SHOW_STATUS, true, 0, show_status},
                                               {TUTTI_SHOW_CARDS, true, sizeof(uint64_t), show_cards},
                                               {0}},
    .advance = advance,
    .runs_in_init = true,
    .on_leave = delist,
};

static void set_rpc_wait(ncclComm_t comm, const struct tutti_rpc_wait *wait) {
    tutti_lock(TUTTI_LOCK_STATUS);
    tutti_ras_of(comm)->status.rpc_wait = *wait;
    tutti_unlock(TUTTI_LOCK_STATUS);
}

ncclResult_t tutti_status_run_rpc(ncclComm_t comm, const char *function, const struct tutti_rpc *rpc) {
    struct tutti_rpc_wait wait = {.first = rpc->first, .end = rpc->end, .since = tutti_now()};
    snprintf(wait.function, sizeof wait.function, "%s", function);
    set_rpc_wait(comm, &wait);
    ncclResult_t result = tutti_rpc_run(rpc);
    set_rpc_wait(comm, &(struct tutti_rpc_wait){0});
    return result;
}
