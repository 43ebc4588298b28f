#include "core/host/tagged_link.h"

#include "core/transport/connection.h"
#include "core/transport/credit.h"

enum { UNDECIDED, EAGER, OFFER, GRANT, DATA };
/* Every network connection takes the largest eager message without a round trip. A message also costs credit for what
 * holds it, so that empty ones are bounded too. */
enum { LARGEST_EAGER = 8 * 1024, BUFFER_BYTES = 256 * 1024, OVERHEAD = 96 };
_Static_assert(sizeof(struct tutti_arrival) <= OVERHEAD, "an arrival is not paid for");

struct tutti_tagged_link *tutti_tagged_link_create(struct tutti_peer *peer) {
    struct tutti_tagged_link *link = calloc(1, sizeof *link);
    if (!link)
        return NULL;
    link->peer = peer;
    TAILQ_INIT(&link->writing);
    TAILQ_INIT(&link->offered);
    TAILQ_INIT(&link->granted);
    return link;
}

void tutti_tagged_link_free(struct tutti_tagged_link *link) {
    if (link)
        free(link->filling);
    free(link);
}

static void finish(struct tutti_tagged_link *link, struct tutti_operation *operation) {
    operation->finished = true;
    link->calls--;
}

static size_t count_data(const struct tutti_tagged_header *header) {
    return header->kind == EAGER || header->kind == DATA ? header->envelope.signature.count : 0;
}

static void begin_header(struct tutti_link_side *side, struct tutti_connection *conn) {
    side->is_at_data = false;
    side->transfer = (struct tutti_transfer){
        conn, .envelope.signature = {.count = sizeof side->header, .collective = TUTTI_SEND_RECV},
        .data = (char *)&side->header, .size = sizeof side->header};
}

static void begin_data(struct tutti_link_side *side, const void *data) {
    side->is_at_data = true;
    side->transfer = (struct tutti_transfer){side->transfer.conn, side->header.envelope, .data = (char *)data,
                                             .size = count_data(&side->header)};
}

/* ---- Writing ---- */

static void await_turn(struct tutti_tagged_link *link, struct tutti_operation *operation) {
    operation->match.is_writing = true;
    TAILQ_INSERT_TAIL(&link->writing, operation, match.node);
}

void tutti_tagged_link_send(struct tutti_tagged_link *link, struct tutti_operation *send) {
    send->match.earlier_inquiries = link->inquiries;
    await_turn(link, send);
}

/* Only one inquiry is under way at a time, so that the answers come in order. */
static void inquire(struct tutti_tagged_link *link, uint64_t answers) {
    if (link->inquiries > answers)
        return;
    link->inquiries++;
    tutti_oob_post(link->peer->peers->oob, link->peer->rank, TUTTI_CREDIT_INQUIRY, NULL, 0);
}

static uint64_t choose_kind(struct tutti_tagged_link *link, struct tutti_operation *operation) {
    const size_t size = tutti_count_bytes(operation);
    if (operation->match.offer)
        return operation->sends ? DATA : GRANT;
    const uint64_t answers = link->peer->answers; /* read first, so that the credit is no older */
    if (size <= LARGEST_EAGER && link->spent + size + OVERHEAD <= tutti_credit_of(link->peer) + BUFFER_BYTES) {
        link->spent += size + OVERHEAD;
        return EAGER;
    }
    if (size <= LARGEST_EAGER && answers <= operation->match.earlier_inquiries) {
        inquire(link, answers);
        return UNDECIDED;
    }
    operation->match.offer = ++link->offers;
    return OFFER;
}

/* A header that does not end its call is detached, and so has finished before any reply to it can come. */
static void begin_writing(struct tutti_tagged_link *link, struct tutti_operation *operation) {
    struct tutti_link_side *out = &link->out;
    const uint64_t kind = choose_kind(link, operation);
    if (kind == UNDECIDED)
        return;
    out->header = (struct tutti_tagged_header){
        {tutti_operation_signature(operation), operation->given_type}, operation->match.offer, kind};
    begin_header(out, &link->peer->conns[TUTTI_TAGGED_CONN][true]);
    out->transfer.more = count_data(&out->header);
    out->transfer.detaches = out->transfer.more || kind == OFFER || kind == GRANT;
}

static void end_writing(struct tutti_tagged_link *link) {
    struct tutti_operation *operation = TUTTI_POP(&link->writing, match.node);
    operation->match.is_writing = false;
    link->out.transfer.conn = NULL;
    if (link->out.header.kind == OFFER)
        TAILQ_INSERT_TAIL(&link->offered, operation, match.node);
    else if (link->out.header.kind == GRANT)
        TAILQ_INSERT_TAIL(&link->granted, operation, match.node);
    else
        finish(link, operation);
}

enum tutti_progress tutti_tagged_link_write(struct tutti_tagged_link *link) {
    struct tutti_operation *operation = TAILQ_FIRST(&link->writing);
    struct tutti_link_side *out = &link->out;
    if (!operation)
        return TUTTI_IDLE;
    /* The transfer's own error would not name the call. */
    if (link->peer->has_left && !(out->transfer.conn && out->transfer.started)) {
        const struct tutti_signature call = tutti_operation_entry(operation, 0, false).signature;
        tutti_peer_fail_for_leaving(link->peer, &call);
        return TUTTI_FAILED;
    }
    if (!out->transfer.conn)
        begin_writing(link, operation);
    if (!out->transfer.conn)
        return TUTTI_IDLE;
    const enum tutti_progress progress = tutti_transfer_advance(&out->transfer);
    if (out->transfer.finished && !out->is_at_data && count_data(&out->header)) {
        const bool oversubscribed = operation->backend->context->oversubscribed;
        begin_data(out, operation->input);
        out->transfer.must_copy = out->header.kind == EAGER;
        out->transfer.load = oversubscribed ? TUTTI_SENDER_OVERLOADED : TUTTI_SENDER_FREE;
        out->transfer.idle = operation->is_alone && !oversubscribed;
    } else if (out->transfer.finished) {
        end_writing(link);
    }
    return progress;
}

/* ---- Reading ---- */

static void give_credit(struct tutti_tagged_link *link, size_t size) {
    link->peer->freed += size + OVERHEAD;
    link->owed += size + OVERHEAD;
    if (link->owed < BUFFER_BYTES / 2 || link->peer->has_left)
        return;
    tutti_oob_post(link->peer->peers->oob, link->peer->rank, TUTTI_CREDIT, &link->owed, sizeof link->owed);
    link->owed = 0;
}

void tutti_tagged_link_receive(struct tutti_arrival *arrival, struct tutti_operation *receive) {
    struct tutti_tagged_link *link = arrival->link;
    const size_t size = count_data(&arrival->header);
    if (size)
        memcpy(receive->output, arrival->data, size);
    if (arrival->header.kind == EAGER) {
        give_credit(link, size);
        finish(link, receive);
    } else {
        receive->match.offer = arrival->header.offer;
        await_turn(link, receive);
    }
    free(arrival);
}

static bool take_grant(struct tutti_tagged_link *link, uint64_t offer) {
    TUTTI_FOR_EACH (send, &link->offered, match.node) {
        if (send->match.offer != offer)
            continue;
        TAILQ_REMOVE(&link->offered, send, match.node);
        await_turn(link, send);
        return true;
    }
    return false;
}

/* Data comes in the order of the grants. */
static bool heed_header(struct tutti_tagged_link *link) {
    const struct tutti_tagged_header *header = &link->in.header;
    const struct tutti_operation *receive = TAILQ_FIRST(&link->granted);
    const struct tutti_oob *oob = link->peer->peers->oob;
    const size_t size = count_data(header);
    if (header->kind == GRANT && take_grant(link, header->offer))
        return true;
    if (header->kind == DATA && receive && receive->match.offer == header->offer &&
        size == tutti_count_bytes(receive)) {
        begin_data(&link->in, receive->output);
        return true;
    }
    if ((header->kind != EAGER && header->kind != OFFER) || size > LARGEST_EAGER) {
        tutti_health_fail(oob->health, ncclInternalError, "%s sent a tagged message that makes no sense",
                          tutti_oob_name(oob, link->peer->rank).text);
        return false;
    }
    if (!(link->filling = malloc(sizeof *link->filling + size))) {
        tutti_health_fail(oob->health, ncclSystemError, "out of memory for a tagged message");
        return false;
    }
    *link->filling = (struct tutti_arrival){.link = link, .header = *header};
    begin_data(&link->in, link->filling->data);
    return true;
}

enum tutti_progress tutti_tagged_link_read(struct tutti_tagged_link *link, struct tutti_arrival **arrived) {
    struct tutti_link_side *in = &link->in;
    if (link->has_ended)
        return TUTTI_IDLE;
    if (!in->transfer.conn)
        begin_header(in, &link->peer->conns[TUTTI_TAGGED_CONN][false]);
    const enum tutti_progress progress = tutti_transfer_listen(&in->transfer, &link->has_ended);
    if (!in->transfer.finished)
        return progress;
    if (!in->is_at_data && !heed_header(link))
        return TUTTI_FAILED;
    if (!in->transfer.finished && in->transfer.size)
        return TUTTI_MOVED;
    struct tutti_operation *receive = in->header.kind == DATA ? TUTTI_POP(&link->granted, match.node) : NULL;
    if (receive)
        finish(link, receive);
    *arrived = link->filling;
    link->filling = NULL;
    in->transfer.conn = NULL;
    return TUTTI_MOVED;
}

void tutti_tagged_link_list_wakers(const struct tutti_tagged_link *link, struct tutti_wakers *wakers) {
    if (link->out.transfer.conn)
        tutti_transfer_list_wakers(&link->out.transfer, wakers);
    else /* the answer to an inquiry wakes nobody */
        wakers->is_incomplete |= !TAILQ_EMPTY(&link->writing);
    if (link->in.transfer.conn && !link->has_ended)
        tutti_transfer_list_wakers(&link->in.transfer, wakers);
}
