#include "core/bootstrap/root.h"

#include "core/bootstrap/names.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdatomic.h>
#include <string.h>

enum { FAN_OUT = 4, RANGES_NAMED = 16 };

/* One communicator's rendezvous. It has begun once `infos` is set. */
struct gathering {
    struct tutti_check_in terms; /* as the first arrival gave them */
    int first_rank, end_rank;    /* the ranks whose peer infos to gather. The first root gathers all. */
    int info_count;
    struct tutti_peer_info *infos; /* from first_rank; a peer info with no address has not come */
    int *arrivals;                 /* the ranks that checked in here directly, in order */
    int arrival_count;
    int64_t deadline;
    struct tutti_oob_connection *to_first_root;
};

struct tutti_root {
    struct tutti_event_loop loop;
    pthread_t thread;
    bool lasting, served;
    struct tutti_job_id job; /* if its starter knew none, the first that a rank shows */
    struct gathering gathering;
    struct tutti_cards *_Atomic expected; /* or null */
    atomic_bool stopping;
    atomic_int exited_rank;
    atomic_int references;         /* the thread, and the starter */
    pthread_mutex_t doorbell_lock; /* the thread closes the doorbell when it ends */
    bool ended;
};

/* The inverse of tutti_join_own_root. */
static int first_rank_of(int root_index, const struct tutti_check_in *terms) {
    return (int)(((int64_t)root_index * terms->nranks + terms->root_count - 1) / terms->root_count);
}

static bool has_come(const struct gathering *gathering, int rank) {
    return gathering->infos[rank - gathering->first_rank].contact.address.family != 0;
}

static const struct tutti_card *find_expected(const struct tutti_root *root, int rank) {
    const struct tutti_cards *expected = root->expected;
    return expected && rank < expected->count ? &expected->list[rank] : NULL;
}

static void end_gathering(struct tutti_root *root) {
    TUTTI_FOR_EACH (connection, &root->loop.connections, node)
        if (tutti_oob_connection_is_live(connection))
            tutti_loop_drop(connection);
    free(root->gathering.infos);
    free(root->gathering.arrivals);
    root->gathering = (struct gathering){0};
    root->served = !root->lasting;
}

/* Fails the rendezvous on all ranks, and returns false. */
TUTTI_PRINTF(3) static bool fail(struct tutti_root *root, ncclResult_t result, const char *format, ...) {
    char message[TUTTI_MESSAGE_BYTES];
    TUTTI_FORMAT(message, sizeof message, format);
    if (!root->lasting)
        tutti_loop_stop_listening(&root->loop);
    tutti_loop_spread_failure(&root->loop, result, message);
    end_gathering(root);
    return false;
}

static void broadcast_peer_infos(struct tutti_root *root, const void *infos) {
    /* Under NCCL_COMM_ID the next communicator needs the port as soon as any rank has joined this one. */
    if (!root->lasting)
        tutti_loop_stop_listening(&root->loop);
    TUTTI_FOR_EACH (connection, &root->loop.connections, node)
        if (connection->wants_peer_infos && !connection->dropped)
            tutti_loop_send(connection, TUTTI_PEER_INFOS, infos,
                            (size_t)root->gathering.terms.nranks * sizeof(struct tutti_peer_info));
    end_gathering(root);
}

static void forward_to_first_root(struct tutti_root *root) {
    struct gathering *gathering = &root->gathering;
    struct tutti_check_in share = gathering->terms;
    share.first_rank = gathering->first_rank;
    share.info_count = gathering->info_count;
    share.root_index = 0;
    share.from_root = true;
    gathering->deadline = TUTTI_NEVER;
    gathering->to_first_root = tutti_loop_connect(&root->loop, &share.first_root, TUTTI_NO_RANK);
    if (gathering->to_first_root)
        tutti_loop_send_parts(gathering->to_first_root, TUTTI_CHECK_IN, &share, sizeof share, gathering->infos,
                              (size_t)share.info_count * sizeof *gathering->infos);
    else
        fail(root, ncclSystemError, "cannot reach the first id's rendezvous at %s: %s",
             tutti_address_format(&share.first_root.address).text, tutti_errno_text(errno));
}

static bool begin_gathering(struct gathering *gathering, const struct tutti_check_in *terms) {
    gathering->terms = *terms;
    gathering->first_rank = first_rank_of(terms->root_index, terms);
    gathering->end_rank = terms->root_index ? first_rank_of(terms->root_index + 1, terms) : terms->nranks;
    size_t count = (size_t)(gathering->end_rank - gathering->first_rank);
    gathering->infos = calloc(count, sizeof *gathering->infos);
    gathering->arrivals = calloc(count, sizeof *gathering->arrivals);
    gathering->deadline = tutti_deadline(terms->timeout);
    return gathering->infos && gathering->arrivals;
}

static void place_in_tree(struct gathering *gathering, struct tutti_oob_connection *connection, int rank) {
    struct tutti_place place = {.parent_rank = TUTTI_NO_RANK};
    int position = gathering->arrival_count++;
    gathering->arrivals[position] = rank;
    connection->wants_peer_infos = position < FAN_OUT;
    if (!connection->wants_peer_infos) {
        place.parent_rank = gathering->arrivals[position / FAN_OUT - 1];
        place.parent = gathering->infos[place.parent_rank - gathering->first_rank].contact;
    }
    tutti_loop_send(connection, TUTTI_PLACE, &place, sizeof place);
}

static bool read_check_in(const void *payload, size_t size, struct tutti_check_in *in) {
    if (size < sizeof *in)
        return false;
    memcpy(in, payload, sizeof *in);
    in->job.text[sizeof in->job.text - 1] = '\0';
    return in->nranks <= TUTTI_MAX_RANKS && in->root_index >= 0 && in->root_index < in->root_count &&
           in->root_count <= in->nranks && in->first_rank >= 0 && in->info_count > 0 &&
           in->info_count <= in->nranks - (int64_t)in->first_rank && in->timeout >= 0 &&
           size == sizeof *in + (size_t)in->info_count * sizeof(struct tutti_peer_info);
}

/* Returns false if the rendezvous has failed. */
static bool take_infos(struct tutti_root *root, const struct tutti_check_in *in, const char *infos) {
    struct gathering *gathering = &root->gathering;
    const struct tutti_check_in *terms = &gathering->terms;
    if (in->nranks != terms->nranks)
        return fail(root, ncclInvalidUsage, "rank %d joins a communicator of %d ranks, but rank %d one of %d",
                    in->first_rank, in->nranks, terms->first_rank, terms->nranks);
    if (in->terms != terms->terms)
        return fail(root, ncclInvalidUsage, "the new ranks %d and %d were given different lists of ranks to exclude",
                    terms->first_rank, in->first_rank);
    if (in->root_count != terms->root_count || in->root_index != terms->root_index ||
        in->first_rank < gathering->first_rank || in->first_rank + in->info_count > gathering->end_rank)
        return fail(root, ncclInvalidUsage, "ranks %d and %d were given different lists of ids", terms->first_rank,
                    in->first_rank);
    for (int rank = in->first_rank; rank < in->first_rank + in->info_count;
         rank++, infos += sizeof(struct tutti_peer_info)) {
        struct tutti_peer_info info, *kept = &gathering->infos[rank - gathering->first_rank];
        memcpy(&info, infos, sizeof info);
        info.host[sizeof info.host - 1] = '\0';
        if (has_come(gathering, rank) || !info.contact.address.family)
            return fail(root, ncclInvalidUsage, "rank %d joined twice, from %s (pid %d) and from %s (pid %d)", rank,
                        kept->host, kept->pid, info.host, info.pid);
        *kept = info;
        gathering->info_count++;
    }
    return true;
}

static void turn_away(const struct tutti_root *root, struct tutti_oob_connection *from,
                      const struct tutti_check_in *in) {
    struct tutti_failure failure = {.result = ncclInvalidUsage};
    snprintf(failure.message, sizeof failure.message,
             "rank %d (%s) has %s, but the rendezvous at %s is another job's, with %s. Give each job its own "
             "MASTER_PORT or NCCL_COMM_ID; or, if the two are meant to be one, give all ranks one TUTTI_JOB_KEY",
             in->first_rank, from->host, in->job.text, tutti_address_format(&in->first_root.address).text,
             root->job.text);
    tutti_log(NCCL_LOG_WARN, "turned away rank %d (%s) of another job, with %s", in->first_rank, from->host,
              in->job.text);
    tutti_loop_send(from, TUTTI_FAILURE, &failure, sizeof failure);
    tutti_loop_drop(from);
}

static void check_in(struct tutti_root *root, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct gathering *gathering = &root->gathering;
    struct tutti_check_in in;
    if (!read_check_in(payload, size, &in)) {
        fail(root, ncclInternalError, "the rendezvous got a malformed message");
        return;
    }
    if (tutti_job_ids_differ(&in.job, &root->job)) {
        turn_away(root, from, &in);
        return;
    }
    if (!root->job.hash)
        root->job = in.job;
    if (!gathering->infos && !begin_gathering(gathering, &in)) {
        fail(root, ncclSystemError, "the rendezvous is out of memory for %d ranks", in.nranks);
        return;
    }
    if (!take_infos(root, &in, (const char *)payload + sizeof in))
        return;
    if (in.from_root)
        from->wants_peer_infos = true;
    else
        place_in_tree(gathering, from, in.first_rank);
    if (gathering->info_count < gathering->end_rank - gathering->first_rank)
        return;
    if (gathering->terms.root_index)
        forward_to_first_root(root);
    else
        broadcast_peer_infos(root, gathering->infos);
}

/* The first root learns of other roots' ranks only in the end, so each root shows its own. */
static void show_cards(const struct tutti_root *root, struct tutti_oob_connection *to, uint64_t comm) {
    const struct gathering *gathering = &root->gathering;
    const int first = gathering->first_rank;
    const int end = gathering->infos ? first_rank_of(gathering->terms.root_index + 1, &gathering->terms) : first;
    struct tutti_cards *cards = tutti_cards_make(comm, gathering->infos, first, end - first);
    for (int rank = first; cards && rank < end; rank++)
        if (!has_come(gathering, rank) && find_expected(root, rank))
            cards->list[rank - first] = *find_expected(root, rank);
    tutti_cards_send(to, cards);
}

static void on_message(void *owner, struct tutti_oob_connection *from, uint32_t type, const void *payload,
                       size_t size) {
    struct tutti_root *root = owner;
    if (type == TUTTI_CHECK_IN) {
        check_in(root, from, payload, size);
    } else if (type == TUTTI_FAILURE) {
        struct tutti_failure failure = tutti_loop_read_failure(from, payload, size);
        fail(root, (ncclResult_t)failure.result, "%s", failure.message);
    } else if (type == TUTTI_PEER_INFOS && from == root->gathering.to_first_root &&
               size == (size_t)root->gathering.terms.nranks * sizeof(struct tutti_peer_info)) {
        broadcast_peer_infos(root, payload);
    } else if (type == TUTTI_CHECK_OUT) {
        tutti_loop_drop(from);
    } else if (type == TUTTI_SHOW_CARDS && size == sizeof(uint64_t)) {
        show_cards(root, from, *(const uint64_t *)payload);
    }
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct tutti_root *root = owner;
    const struct gathering *gathering = &root->gathering;
    int rank = connection->rank;
    if (!gathering->infos || rank == TUTTI_RPC_CLIENT)
        return;
    if (rank >= gathering->first_rank && rank < gathering->end_rank && has_come(gathering, rank))
        fail(root, ncclRemoteError, "%s died during init: %s",
             tutti_peer_name(&gathering->infos[rank - gathering->first_rank], rank).text, tutti_errno_text(error));
    else
        fail(root, ncclRemoteError, "the rendezvous at %s lost a connection: %s",
             tutti_address_format(&connection->contact.address).text, tutti_errno_text(error));
}

static void fail_for_absentees(struct tutti_root *root) {
    const struct gathering *gathering = &root->gathering;
    char list[TUTTI_MESSAGE_BYTES / 2] = "";
    int ranges = 0;
    for (int rank = gathering->first_rank; rank < gathering->end_rank; rank++) {
        if (has_come(gathering, rank))
            continue;
        if (ranges++ == RANGES_NAMED) {
            tutti_append(list, sizeof list, " and more");
            break;
        }
        const struct tutti_card *card = find_expected(root, rank);
        if (card) {
            tutti_append(list, sizeof list, "%s%s", *list ? ", " : "",
                         tutti_name_rank(card->job_rank, card->host, card->pid).text);
            continue;
        }
        int first = rank;
        while (rank + 1 < gathering->end_rank && !has_come(gathering, rank + 1))
            rank++;
        tutti_append(list, sizeof list, "%s%d", *list ? ", " : "", first);
        if (rank > first)
            tutti_append(list, sizeof list, "-%d", rank);
    }
    fail(root, ncclTimeout, "init waited %d s (TUTTI_TIMEOUT), and of %d ranks these never came: %s",
         gathering->terms.timeout, gathering->terms.nranks, list);
}

static void check_for_absentees(struct tutti_root *root) {
    const struct gathering *gathering = &root->gathering;
    int exited = root->exited_rank;
    if (!gathering->infos)
        return;
    if (exited >= gathering->first_rank && exited < gathering->end_rank)
        fail(root, ncclRemoteError, "rank %d exited before the communicator was formed", exited);
    else if (tutti_now() >= gathering->deadline)
        fail_for_absentees(root);
}

static void drop_reference(struct tutti_root *root) {
    if (atomic_fetch_sub(&root->references, 1) > 1)
        return;
    free(root->expected);
    free(root);
}

static bool is_sending(const struct tutti_event_loop *loop) {
    TUTTI_FOR_EACH (connection, &loop->connections, node)
        if (connection->out.start < connection->out.end)
            return true;
    return false;
}

static void *serve(void *argument) {
    struct tutti_root *root = argument;
    while (!root->stopping && (!root->served || is_sending(&root->loop))) {
        ncclResult_t result =
            tutti_loop_poll(&root->loop, root->gathering.infos ? root->gathering.deadline : TUTTI_NEVER);
        if (result)
            fail(root, result, "the rendezvous failed: %s", tutti_last_error());
        check_for_absentees(root);
    }
    end_gathering(root);
    pthread_mutex_lock(&root->doorbell_lock);
    root->ended = true;
    pthread_mutex_unlock(&root->doorbell_lock);
    tutti_loop_close(&root->loop);
    drop_reference(root);
    return NULL;
}

static ncclResult_t start(struct tutti_contact *contact, bool lasting, const struct tutti_job_id *job,
                          struct tutti_root **started) {
    static const struct tutti_loop_handler handler = {on_message, on_closed};
    struct tutti_root *root = malloc(sizeof *root);
    if (!root)
        return TUTTI_OUT_OF_MEMORY("a rendezvous");
    *root = (struct tutti_root){.lasting = lasting,
                                .job = *job,
                                .exited_rank = TUTTI_NO_RANK,
                                .references = 2,
                                .doorbell_lock = PTHREAD_MUTEX_INITIALIZER};
    ncclResult_t result = tutti_loop_open(&root->loop, contact, TUTTI_NO_RANK, &handler, root);
    if (result)
        goto free_root;
    result = tutti_thread_start(&root->thread, "tutti-root", serve, root);
    if (result)
        goto close_loop;
    *contact = root->loop.contact;
    *started = root;
    return ncclSuccess;

close_loop:
    tutti_loop_close(&root->loop);
free_root:
    free(root);
    return result;
}

ncclResult_t tutti_root_start(struct tutti_contact *contact, bool lasting, struct tutti_root **started) {
    return start(contact, lasting, &(struct tutti_job_id){0}, started);
}

ncclResult_t tutti_root_start_for_job(struct tutti_contact *contact, const struct tutti_job_id *job,
                                      struct tutti_root **started) {
    return start(contact, false, job, started);
}

/* Without the memory, messages have only the ranks' new numbers. */
void tutti_root_expect(struct tutti_root *root, const struct tutti_peer_info *parent, int nranks, const bool *members) {
    struct tutti_cards *cards = tutti_cards_make(0, parent, 0, nranks);
    if (!cards)
        return;
    cards->count = 0;
    for (int rank = 0; rank < nranks; rank++)
        if (!members || members[rank])
            cards->list[cards->count++] = cards->list[rank];
    root->expected = cards;
}

static void wake(struct tutti_root *root) {
    pthread_mutex_lock(&root->doorbell_lock);
    if (!root->ended)
        tutti_doorbell_ring(root->loop.doorbell);
    pthread_mutex_unlock(&root->doorbell_lock);
}

void tutti_root_stop(struct tutti_root *root) {
    if (!root)
        return;
    root->stopping = true;
    wake(root);
    pthread_join(root->thread, NULL);
    drop_reference(root);
}

void tutti_root_release(struct tutti_root *root) {
    pthread_detach(root->thread);
    drop_reference(root);
}

void tutti_root_rank_exited(struct tutti_root *root, int rank) {
    int none = TUTTI_NO_RANK;
    atomic_compare_exchange_strong(&root->exited_rank, &none, rank);
    wake(root);
}
