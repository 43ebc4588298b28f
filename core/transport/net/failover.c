/* Opens a stream, moves it to other devices when one fails, and moves it back. note.h has the protocol. */
#include "core/bootstrap/outage.h"
#include "core/transport/net/engine.h"

#include <stdio.h>

/* A sender that has left its usual devices probes them after this long, and then at doubling intervals. */
#define FIRST_PROBE TUTTI_SECOND
#define RAREST_PROBE (32 * TUTTI_SECOND)
/* Unless the plugin promises that closing ends its requests, a write on an old lane could land after its repetition, in
 * memory that has been reused. So the sender waits until the plugin has given its dead lanes up, and the receiver gives
 * the writes on the live ones this long. */
#define LANDING_TIME (100 * TUTTI_MILLISECOND)

static const char unacknowledged[] = "the link does not acknowledge what has arrived";

static const struct tutti_peers *peers_of(const struct tutti_stream *stream) {
    return stream->conn->peer->peers;
}

static bool close_ends_requests(const struct tutti_stream *stream) {
    return peers_of(stream)->network->plugin.close_ends_requests;
}

static const char *cause_of(const struct tutti_stream *stream) {
    return stream->cause ? stream->cause : "out of memory";
}

static void tell(const struct tutti_stream *stream, struct tutti_note note) {
    note.is_bulk = stream->is_bulk;
    if (note.kind >= TUTTI_NOTE_BROKEN)
        snprintf(note.cause, sizeof note.cause, "%s", cause_of(stream));
    tutti_note_send(stream->conn, &note);
}

static void drop_next(struct tutti_stream *stream) {
    if (stream->next)
        tutti_note_close_comms(stream->next, &peers_of(stream)->network->plugin, stream->conn->sends);
    free(stream->next);
    stream->next = NULL;
}

static void fail(struct tutti_stream *stream, ncclResult_t error, const char *cause) {
    tutti_stream_note_error(stream, error, cause);
    stream->has_failed = true;
    stream->idle_since = tutti_now();
}

static void offer(struct tutti_stream *stream, bool is_probe) {
    struct tutti_note note = {TUTTI_NOTE_OFFER, .is_probe = is_probe, .attempt = stream->attempts++,
                              .mask = stream->avoided};
    memcpy(note.addresses, peers_of(stream)->network->addresses, sizeof note.addresses);
    drop_next(stream);
    stream->is_asking = true;
    stream->is_probing = is_probe;
    stream->probe_at = 0;
    stream->conn->attempts[stream->is_bulk] = stream->attempts;
    tell(stream, note);
}

/* If another stream to the peer has left its devices, a new one starts with a failover rather than with a timeout. */
void tutti_stream_open(struct tutti_stream *stream) {
    const struct tutti_connection *conn = stream->conn;
    if (stream->attempts)
        return;
    for (uint32_t i = 0; i < 2 * TUTTI_CONNS_PER_PEER; i++) {
        const struct tutti_connection *sibling = &conn->peer->conns[i / 2][true];
        const struct tutti_net *net = sibling->engine == conn->engine ? sibling->net : NULL;
        const struct tutti_stream *other = net ? &net->streams[i % 2] : NULL;
        if (other && other->avoided && !other->has_failed) {
            stream->avoided |= other->avoided;
            tutti_stream_note_error(stream, ncclRemoteError, cause_of(other));
        }
    }
    stream->attempts = stream->is_broken = stream->avoided;
    offer(stream, false);
}

/* Another device cures no misuse, and does not bring a peer back. */
static bool may_fail_over(const struct tutti_stream *stream) {
    uint32_t devices = (uint32_t)__builtin_popcount(tutti_common_rails(stream->conn));
    return devices > 1 && stream->fruitless <= devices && stream->error != ncclInvalidArgument &&
           stream->error != ncclInvalidUsage && !stream->conn->peer->has_left;
}

static void leave_rails(struct tutti_stream *stream, uint32_t rails) {
    stream->is_broken = true;
    stream->fruitless++;
    stream->avoided |= rails;
    if (!may_fail_over(stream))
        fail(stream, stream->error, "");
    else if (stream->conn->sends)
        offer(stream, false);
    else
        tell(stream, (struct tutti_note){TUTTI_NOTE_BROKEN, .attempt = stream->lanes_attempt, .mask = rails});
}

static bool uses_any(const struct tutti_stream *stream, uint32_t rails) {
    for (uint32_t i = 0; i < stream->lane_count; i++)
        if (stream->lanes[i].rails & rails)
            return true;
    return false;
}

static bool is_settled(const struct tutti_stream *stream) {
    return !stream->is_broken && !stream->awaits_resume && !stream->has_failed;
}

/* A sender's other stream leaves the device too, rather than wait for its own timeout. */
void tutti_stream_break(struct tutti_stream *stream, uint32_t rails) {
    struct tutti_stream *other = &stream->conn->net->streams[!stream->is_bulk];
    if (!is_settled(stream))
        return;
    leave_rails(stream, rails);
    if (stream->has_failed || !stream->conn->sends || !is_settled(other) || !uses_any(other, rails))
        return;
    tutti_stream_note_error(other, stream->error, cause_of(stream));
    leave_rails(other, rails);
    tutti_engine_watch(other);
}

/* Moves to the lanes that the note has comms for. */
static void move_to(struct tutti_stream *stream, struct tutti_note *note) {
    tutti_stream_close_lanes(stream);
    for (uint32_t i = 0; i < note->lane_count; i++)
        if (note->comms[i])
            tutti_lane_open(&stream->lanes[stream->lane_count++], &peers_of(stream)->network->plugin, note->comms[i],
                            tutti_note_rails(note, 1u << i));
    note->lane_count = 0;
    stream->lanes_attempt = note->attempt;
    stream->is_broken = stream->awaits_resume = false;
    stream->error = ncclSuccess;
    stream->refused = 0;
    drop_next(stream);
}

static uint32_t working_lanes(const struct tutti_note *note) {
    uint32_t mask = 0;
    for (uint32_t i = 0; i < note->lane_count && i < TUTTI_MAX_LANES; i++)
        mask |= (uint32_t)(note->comms[i] != NULL) << i;
    return mask;
}

static void plan_probe(struct tutti_stream *stream, int64_t pause) {
    stream->probe_pause = tutti_earlier(pause, RAREST_PROBE);
    stream->probe_at = tutti_now() + stream->probe_pause;
}

static bool may_switch(struct tutti_stream *stream) {
    if (!stream->is_broken)
        return stream->completed == stream->posted;
    return close_ends_requests(stream) || !tutti_stream_may_still_write(stream, stream->avoided & ~stream->refused);
}

static void steer_sender(struct tutti_stream *stream) {
    if (stream->conn->peer->has_left) {
        if (stream->is_broken || stream->next || !stream->lane_count)
            fail(stream, ncclRemoteError, "it has left");
    } else if (stream->next && !stream->awaits_resume && may_switch(stream)) {
        stream->awaits_resume = true;
        tell(stream, (struct tutti_note){TUTTI_NOTE_SWITCH, .attempt = stream->next->attempt,
                                         .mask = working_lanes(stream->next), .count = stream->completed});
    } else if (stream->probe_at && !stream->is_broken && tutti_now() >= stream->probe_at) {
        offer(stream, true);
    }
}

/* What has arrived by the sender's account may still have to be read from the old lanes. */
static void steer_receiver(struct tutti_stream *stream) {
    bool is_stuck =
        stream->completed < stream->queued && tutti_stream_message(stream, stream->completed)->state == TUTTI_LOST;
    if (stream->next && stream->completed >= stream->next->count) {
        if (tutti_now() < stream->move_at)
            return;
        move_to(stream, stream->next);
        tutti_stream_post(stream);
        tell(stream,
             (struct tutti_note){TUTTI_NOTE_RESUME, .attempt = stream->lanes_attempt, .count = stream->completed});
    } else if ((is_stuck && (stream->next || stream->conn->peer->has_left)) || (stream->next && !stream->lane_count)) {
        fail(stream, ncclRemoteError, "a connection failed with data that it had taken");
    }
}

void tutti_stream_steer(struct tutti_stream *stream) {
    if (!stream->has_failed)
        (stream->conn->sends ? steer_sender : steer_receiver)(stream);
}

static void keep_as_next(struct tutti_stream *stream, struct tutti_note *note) {
    drop_next(stream);
    if (!(stream->next = malloc(sizeof *note))) {
        fail(stream, ncclSystemError, "out of memory for a connection");
        return;
    }
    *stream->next = *note;
    note->lane_count = 0;
    stream->move_at =
        close_ends_requests(stream) || note->is_probe || stream->lane_count < 2 ? 0 : tutti_now() + LANDING_TIME;
}

/* A failover tries more lanes than the stream needs, since it does not know which devices work. */
static void close_spare_lanes(const struct tutti_stream *stream, struct tutti_note *note) {
    int wanted = !stream->is_bulk ? 1 : stream->is_probing ? TUTTI_MAX_LANES : peers_of(stream)->settings->net_devices;
    for (uint32_t i = 0; i < note->lane_count; i++) {
        if (!note->comms[i] || wanted-- > 0)
            continue;
        tutti_plugin_close(&peers_of(stream)->network->plugin, note->comms[i], true);
        note->comms[i] = NULL;
    }
}

static void on_sender_connected(struct tutti_stream *stream, struct tutti_note *note) {
    const uint32_t working = (uint32_t)__builtin_popcount(working_lanes(note));
    const uint32_t failed_rails = tutti_note_rails(note, ~working_lanes(note));
    stream->is_asking = false;
    if (!note->attempt && working && !failed_rails) {
        move_to(stream, note);
    } else if (!note->attempt) {
        tutti_stream_note_error(stream, (ncclResult_t)note->mask, note->cause);
        leave_rails(stream, failed_rails);
    } else if (working && (!stream->is_probing || !failed_rails || working > stream->lane_count)) {
        stream->avoided = (stream->is_probing ? 0 : stream->avoided) | failed_rails;
        close_spare_lanes(stream, note);
        keep_as_next(stream, note);
    } else if (stream->is_probing) {
        tell(stream, (struct tutti_note){TUTTI_NOTE_SWITCH, .attempt = note->attempt});
        plan_probe(stream, 2 * stream->probe_pause);
    } else if (stream->avoided &&
               tutti_common_rails(stream->conn) & ~stream->avoided) { /* those that failed earlier may be back */
        stream->avoided = 0;
        offer(stream, false);
    } else {
        tell(stream, (struct tutti_note){TUTTI_NOTE_SWITCH, .attempt = note->attempt});
        fail(stream, ncclRemoteError, note->cause);
    }
}

static void on_resume(struct tutti_stream *stream, const struct tutti_note *note) {
    if (note->count < stream->completed || note->count > stream->posted) {
        fail(stream, ncclInternalError, "it asks for a message that was never sent");
        return;
    }
    if (stream->is_probing)
        tutti_log(NCCL_LOG_INFO, "rank %d's connection to rank %d is back on its own network devices",
                  peers_of(stream)->oob->rank, stream->conn->peer->rank);
    else
        tell(stream, (struct tutti_note){TUTTI_NOTE_DETOUR, .mask = stream->avoided,
                                         .count = (uint64_t)stream->conn->peer->rank});
    for (stream->completed = note->count; stream->retired < stream->completed;)
        tutti_stream_retire(stream);
    move_to(stream, stream->next);
    if (stream->completed == stream->queued)
        stream->fruitless = 0;
    if (!stream->is_probing || stream->avoided)
        plan_probe(stream, FIRST_PROBE);
}

/* The plugin has given no request up, so this needs its promise. */
static void on_stall(struct tutti_stream *stream) {
    if (stream->completed == stream->posted || !may_fail_over(stream) || !close_ends_requests(stream))
        return;
    tutti_stream_note_error(stream, ncclRemoteError, "what was sent does not arrive");
    stream->is_broken = false; /* the sender may have been told of an earlier stall, and found no other device then */
    tutti_stream_break(stream, tutti_stream_lane(stream, stream->completed)->rails);
}

void tutti_stream_watch_sends(struct tutti_stream *stream) {
    const struct tutti_event_loop *loop = &peers_of(stream)->oob->loop;
    if (stream->watched != stream->completed || stream->completed == stream->posted || !is_settled(stream)) {
        stream->watched = stream->completed;
        stream->watched_since = stream->overdue_looks = 0;
        return;
    }
    const int64_t now = tutti_now(), interval = tutti_later(tutti_outage_failover_time(loop) / 2, TUTTI_SECOND);
    if (!stream->watched_since)
        stream->watched_since = now;
    if (now - stream->watched_since < interval || !loop->host_timeout || stream->conn->peer->has_left)
        return;
    stream->watched_since = now;
    if (stream->tally <= stream->completed) {
        if (!stream->awaits_tally)
            tell(stream, (struct tutti_note){.kind = TUTTI_NOTE_QUERY});
        stream->awaits_tally = true;
    } else if (may_fail_over(stream) && close_ends_requests(stream)) {
        tutti_stream_note_error(stream, ncclRemoteError, unacknowledged);
        tutti_stream_break(stream, tutti_stream_lane(stream, stream->completed)->rails);
    } else if (++stream->overdue_looks * interval >= tutti_outage_limit(loop)) {
        fail(stream, ncclSystemError, unacknowledged);
    }
}

/* The receiver could not set up the lanes of the attempt that is under way. */
static void on_refusal(struct tutti_stream *stream, const struct tutti_note *note) {
    stream->is_asking = stream->awaits_resume = false;
    drop_next(stream);
    if (stream->is_probing && !stream->is_broken) {
        plan_probe(stream, 2 * stream->probe_pause);
        return;
    }
    tutti_stream_note_error(stream, ncclRemoteError, note->cause);
    leave_rails(stream, note->mask);
}

void tutti_stream_heed(struct tutti_stream *stream, struct tutti_note *note) {
    const bool is_current = note->attempt + 1 == stream->attempts;
    if (stream->has_failed)
        return;
    if (note->kind == TUTTI_NOTE_CONNECTED && stream->conn->sends) {
        if (is_current && stream->is_asking)
            on_sender_connected(stream, note);
    } else if (note->kind == TUTTI_NOTE_CONNECTED && note->attempt >= stream->attempts) {
        stream->attempts = note->attempt + 1;
        (note->attempt ? keep_as_next : move_to)(stream, note);
    } else if (note->kind == TUTTI_NOTE_RESUME && is_current && stream->awaits_resume) {
        on_resume(stream, note);
    } else if (note->kind == TUTTI_NOTE_BROKEN && note->attempt == stream->lanes_attempt && stream->lane_count) {
        tutti_stream_note_error(stream, ncclRemoteError, note->cause);
        stream->refused |= note->mask;
        tutti_stream_break(stream, note->mask);
    } else if (note->kind == TUTTI_NOTE_BROKEN && is_current) {
        on_refusal(stream, note);
    } else if (note->kind == TUTTI_NOTE_STALLED) {
        on_stall(stream);
    } else if (note->kind == TUTTI_NOTE_NUDGE) {
        stream->nudged = note->count;
    } else if (note->kind == TUTTI_NOTE_QUERY) {
        tell(stream, (struct tutti_note){TUTTI_NOTE_TALLY, .count = stream->completed});
    } else if (note->kind == TUTTI_NOTE_TALLY) {
        stream->tally = note->count;
        stream->awaits_tally = false;
        stream->watched_since = 0; /* the acknowledgement may be just behind */
    }
}
