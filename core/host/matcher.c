#include "core/host/matcher.h"

#include "core/host/tagged_link.h"
#include "core/transport/connection.h"

/* A receive from any source cannot know whether a rank that has died was the one to send. It gives the others this long
 * to prove that it was not. */
#define PATIENCE_AFTER_DEATH TUTTI_SECOND
/* A link takes this many steps in a turn, since every turn also costs a visit to each pending call. */
enum { STEPS_AT_A_TIME = 32 };

struct tutti_matcher {
    struct tutti_peers *peers;
    /* No arrival matches a posted receive. Both lists have the oldest first. */
    struct tutti_operations posted;
    TAILQ_HEAD(, tutti_arrival) arrivals;
    int open_receives; /* the posted ones that take any source */
    /* One unfinished call with a tag advances the links for all of them. */
    const struct tutti_operation *driver;
    TAILQ_HEAD(, tutti_tagged_link) links; /* they take turns at being first, so that no sender starves */
    int link_count;
    struct tutti_tagged_link *by_rank[];
};

static struct tutti_matcher *matcher_of(const struct tutti_operation *message) {
    return tutti_executor_of(message)->matcher;
}

static bool is_any_source(const struct tutti_operation *message) {
    return message->call.op == TUTTI_ANY_SOURCE_MARK;
}

static struct tutti_signature describe(const struct tutti_operation *message) {
    return tutti_operation_entry(message, 0, false).signature;
}

static void log_call(const struct tutti_operation *message) {
    tutti_call_log_add(&message->backend->context->call_log,
                       tutti_operation_entry(message, message->peer, message->sends));
}

static void set_source(struct tutti_operation *receive, int rank) {
    receive->peer = rank;
    receive->call.op = receive->is_held ? 0 : TUTTI_TAGGED_MARK;
    if (receive->match.source)
        *receive->match.source = rank;
}

static void send_to_back(struct tutti_matcher *matcher, struct tutti_tagged_link *link) {
    TAILQ_REMOVE(&matcher->links, link, node);
    TAILQ_INSERT_TAIL(&matcher->links, link, node);
}

/* ---- The matcher's life ---- */

static struct tutti_matcher *create(struct tutti_peers *peers) {
    struct tutti_matcher *matcher =
        calloc(1, sizeof *matcher + (size_t)peers->oob->nranks * sizeof(struct tutti_tagged_link *));
    if (!matcher)
        return NULL;
    matcher->peers = peers;
    TAILQ_INIT(&matcher->posted);
    TAILQ_INIT(&matcher->arrivals);
    TAILQ_INIT(&matcher->links);
    return matcher;
}

void tutti_matcher_free(struct tutti_matcher *matcher) {
    if (!matcher)
        return;
    TUTTI_FREE_ALL(&matcher->arrivals, node);
    TUTTI_FOR_EACH_SAFE (link, &matcher->links, node)
        tutti_tagged_link_free(link);
    free(matcher);
}

/* These two return false if memory ran out. */
static bool add_link(struct tutti_matcher *matcher, int rank) {
    if (matcher->by_rank[rank])
        return true;
    struct tutti_peer *peer = tutti_peers_get(matcher->peers, rank);
    if (!peer || !(matcher->by_rank[rank] = tutti_tagged_link_create(peer)))
        return false;
    TAILQ_INSERT_TAIL(&matcher->links, matcher->by_rank[rank], node);
    matcher->link_count++;
    return true;
}

static bool add_all_links(struct tutti_matcher *matcher) {
    const struct tutti_oob *oob = matcher->peers->oob;
    for (int rank = 0; matcher->link_count < oob->nranks - 1; rank++)
        if (rank != oob->rank && !add_link(matcher, rank))
            return false;
    return true;
}

/* ---- Tags other than 0 ---- */

static bool can_take(const struct tutti_operation *receive, const struct tutti_arrival *arrival) {
    return receive->sequence == arrival->header.envelope.signature.sequence &&
           (is_any_source(receive) || receive->peer == arrival->link->peer->rank);
}

/* Takes over the arrival. */
static enum tutti_progress pair(struct tutti_matcher *matcher, struct tutti_operation *receive,
                                struct tutti_arrival *arrival) {
    const struct tutti_envelope *sent = &arrival->header.envelope;
    const int rank = arrival->link->peer->rank;
    if (sent->signature.count != tutti_count_bytes(receive)) {
        const struct tutti_signature own = describe(receive),
                                     heard = tutti_signature_with_type(sent->signature, sent->scalar);
        matcher->peers->report_mismatch(matcher->peers, rank, &own, &heard);
        free(arrival);
        return TUTTI_FAILED;
    }
    if (is_any_source(receive)) {
        set_source(receive, rank);
        arrival->link->calls++;
        log_call(receive);
    }
    tutti_tagged_link_receive(arrival, receive);
    return TUTTI_MOVED;
}

static enum tutti_progress post(struct tutti_matcher *matcher, struct tutti_operation *receive) {
    TUTTI_FOR_EACH (arrival, &matcher->arrivals, node) {
        if (!can_take(receive, arrival))
            continue;
        TAILQ_REMOVE(&matcher->arrivals, arrival, node);
        return pair(matcher, receive, arrival);
    }
    TAILQ_INSERT_TAIL(&matcher->posted, receive, match.node);
    matcher->open_receives += is_any_source(receive);
    return TUTTI_MOVED;
}

static enum tutti_progress take_in(struct tutti_matcher *matcher, struct tutti_arrival *arrival) {
    TUTTI_FOR_EACH (receive, &matcher->posted, match.node) {
        if (!can_take(receive, arrival))
            continue;
        TAILQ_REMOVE(&matcher->posted, receive, match.node);
        matcher->open_receives -= is_any_source(receive);
        return pair(matcher, receive, arrival);
    }
    TAILQ_INSERT_TAIL(&matcher->arrivals, arrival, node);
    return TUTTI_MOVED;
}

static bool is_needed(const struct tutti_matcher *matcher, const struct tutti_tagged_link *link) {
    return link->calls || matcher->open_receives;
}

/* Reading waits while writing moves, so that a small send costs no poll. */
static enum tutti_progress take_step(struct tutti_matcher *matcher, struct tutti_tagged_link *link) {
    struct tutti_arrival *arrival = NULL;
    enum tutti_progress progress = tutti_tagged_link_write(link);
    if (progress == TUTTI_IDLE)
        progress = tutti_tagged_link_read(link, &arrival);
    return arrival ? take_in(matcher, arrival) : progress;
}

static enum tutti_progress advance_links(struct tutti_matcher *matcher) {
    enum tutti_progress overall = TUTTI_IDLE;
    TUTTI_FOR_EACH (link, &matcher->links, node)
        for (int step = 0; step < STEPS_AT_A_TIME && is_needed(matcher, link); step++) {
            const enum tutti_progress progress = take_step(matcher, link);
            if (progress == TUTTI_FAILED)
                return progress;
            if (progress == TUTTI_IDLE)
                break;
            overall = TUTTI_MOVED;
        }
    if (overall == TUTTI_MOVED)
        send_to_back(matcher, TAILQ_FIRST(&matcher->links));
    return overall;
}

/* ---- Tag 0 ---- */

/* An earlier receive from the peer has the first claim to its next message. */
static bool may_probe(const struct tutti_operation *receive, const struct tutti_tagged_link *link) {
    const struct tutti_executor *executor = tutti_executor_of(receive);
    return !link->has_tag_0_ended && !(executor->last_messages && executor->last_messages[link->peer->rank][false]);
}

static struct tutti_transfer make_probe(const struct tutti_tagged_link *link) {
    return (struct tutti_transfer){&link->peer->conns[TUTTI_SEND_RECV_CONN][false], .probes = true};
}

static enum tutti_progress find_source(struct tutti_matcher *matcher, struct tutti_operation *receive) {
    enum tutti_progress overall = TUTTI_IDLE;
    TUTTI_FOR_EACH (link, &matcher->links, node) {
        if (!may_probe(receive, link))
            continue;
        struct tutti_transfer probe = make_probe(link);
        const enum tutti_progress progress = tutti_transfer_listen(&probe, &link->has_tag_0_ended);
        if (probe.finished) {
            set_source(receive, link->peer->rank);
            receive->finished = true;
            send_to_back(matcher, link);
        }
        if (probe.finished || progress == TUTTI_FAILED)
            return progress;
        overall |= progress;
    }
    return overall;
}

/* ---- For the back end ---- */

enum tutti_progress tutti_matcher_start(struct tutti_operation *message) {
    struct tutti_executor *executor = tutti_executor_of(message);
    if (message->is_held && !is_any_source(message)) {
        message->finished = true;
        return TUTTI_MOVED;
    }
    if (!executor->matcher)
        executor->matcher = create(executor->peers);
    struct tutti_matcher *matcher = executor->matcher;
    if (!matcher || !(is_any_source(message) ? add_all_links(matcher) : add_link(matcher, message->peer))) {
        tutti_health_fail(executor->peers->oob->health, ncclSystemError, "out of memory for matching messages");
        return TUTTI_FAILED;
    }
    if (!is_any_source(message)) {
        matcher->by_rank[message->peer]->calls++;
        log_call(message);
    }
    if (message->sends)
        tutti_tagged_link_send(matcher->by_rank[message->peer], message);
    return message->sends || message->is_held ? TUTTI_MOVED : post(matcher, message);
}

static bool has_ended(const struct tutti_operation *message, const struct tutti_tagged_link *link) {
    return message->is_held ? link->has_tag_0_ended : link->has_ended;
}

static enum tutti_progress fail_for_leaving(const struct tutti_operation *message, const struct tutti_peer *peer) {
    const struct tutti_signature call = describe(message);
    if (peer)
        tutti_peer_fail_for_leaving(peer, &call);
    else
        tutti_health_fail(message->backend->context->health, ncclRemoteError,
                          "all other ranks have left, without their part in %s", tutti_signature_describe(&call).text);
    return TUTTI_FAILED;
}

/* Fails a call that departed peers cannot complete. The link sees to one that has something to write. */
static enum tutti_progress check_peers(const struct tutti_matcher *matcher, struct tutti_operation *message) {
    if (!is_any_source(message)) {
        const struct tutti_tagged_link *link = matcher->by_rank[message->peer];
        return link->has_ended && !message->match.is_writing ? fail_for_leaving(message, link->peer) : TUTTI_IDLE;
    }
    const struct tutti_peer *dead = NULL;
    bool can_any_send = false;
    TUTTI_FOR_EACH (link, &matcher->links, node) {
        can_any_send |= !has_ended(message, link);
        if (has_ended(message, link) && link->peer->departure == TUTTI_DIED)
            dead = link->peer;
    }
    if (dead && !message->match.death_seen_at)
        message->match.death_seen_at = tutti_now();
    const bool gives_up = !can_any_send || (dead && tutti_now() - message->match.death_seen_at > PATIENCE_AFTER_DEATH);
    return gives_up ? fail_for_leaving(message, dead) : TUTTI_IDLE;
}

enum tutti_progress tutti_matcher_advance(struct tutti_operation *message) {
    struct tutti_matcher *matcher = matcher_of(message);
    if (!message->is_held && !matcher->driver)
        matcher->driver = message;
    const enum tutti_progress progress = message->is_held             ? find_source(matcher, message)
                                         : matcher->driver == message ? advance_links(matcher)
                                                                      : TUTTI_IDLE;
    if (matcher->driver == message && message->finished)
        matcher->driver = NULL;
    if (progress == TUTTI_FAILED || message->finished)
        return progress;
    return check_peers(matcher, message) == TUTTI_FAILED ? TUTTI_FAILED : progress;
}

void tutti_matcher_list_waits(const struct tutti_operation *message, struct tutti_waits *waits) {
    if (!is_any_source(message)) {
        tutti_waits_add(waits, tutti_operation_entry(message, message->peer, message->sends));
        return;
    }
    TUTTI_FOR_EACH (link, &matcher_of(message)->links, node)
        if (!has_ended(message, link))
            tutti_waits_add(waits, tutti_operation_entry(message, link->peer->rank, false));
}

void tutti_matcher_list_wakers(const struct tutti_operation *message, struct tutti_wakers *wakers) {
    const struct tutti_matcher *matcher = matcher_of(message);
    if (!message->is_held && matcher->driver != message)
        return;
    TUTTI_FOR_EACH (link, &matcher->links, node) {
        const struct tutti_transfer probe = make_probe(link);
        if (message->is_held && may_probe(message, link))
            tutti_transfer_list_wakers(&probe, wakers);
        else if (!message->is_held && is_needed(matcher, link))
            tutti_tagged_link_list_wakers(link, wakers);
    }
}
