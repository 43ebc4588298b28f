#include "core/transport/net/connector.h"
#include "core/transport/net/engine.h"
#include "core/transport/net/routes.h"
#include "core/transport/setup.h"

void tutti_note_close_comms(struct tutti_note *note, const struct tutti_plugin *plugin, bool sends) {
    for (; note->lane_count; note->lane_count--)
        if (note->comms[note->lane_count - 1])
            tutti_plugin_close(plugin, note->comms[note->lane_count - 1], sends);
}

/* Every connection over a failed device moves, so the warning is printed once for each rail. */
static void warn_of_detour(struct tutti_peers *peers, int sender, const struct tutti_note *note) {
    const uint32_t rails = note->mask | !note->mask;
    tutti_log(atomic_fetch_or(&peers->failed_rails, rails) & rails ? NCCL_LOG_INFO : NCCL_LOG_WARN,
              "a network device on rail %d has failed between %s and %s, so its traffic goes over the other devices "
              "until it is back: %s",
              __builtin_ctz(rails), tutti_oob_name(peers->oob, sender).text,
              tutti_oob_name(peers->oob, (int)note->count).text, note->cause);
}

void tutti_note_send(const struct tutti_connection *conn, struct tutti_note *note) {
    struct tutti_peers *peers = conn->peer->peers;
    const struct tutti_peer *first = peers->by_rank[0];
    note->conn_index = (uint8_t)conn->conn_index;
    if (note->kind == TUTTI_NOTE_DETOUR && (!peers->oob->rank || (first && first->has_left)))
        warn_of_detour(peers, peers->oob->rank, note);
    else
        tutti_oob_post(peers->oob, note->kind == TUTTI_NOTE_DETOUR ? 0 : conn->peer->rank, TUTTI_NOTE, note,
                       sizeof *note);
}

static bool on_offer(struct tutti_connection *conn, struct tutti_note *note) {
    if (note->attempt < conn->attempts[note->is_bulk] || (conn->is_ready && conn->via != TUTTI_VIA_NET))
        return false;
    conn->attempts[note->is_bulk] = note->attempt + 1;
    conn->has_heard = true;
    tutti_routes_choose(conn, note);
    if (!conn->is_ready)
        tutti_connection_set_ready(conn, TUTTI_VIA_NET);
    tutti_connector_add(conn->peer->peers->connector, conn, note);
    return true;
}

static bool on_answer(struct tutti_connection *conn, const struct tutti_note *note) {
    const struct tutti_peers *peers = conn->peer->peers;
    for (uint32_t i = 0; i < note->lane_count; i++)
        if (note->rails[i].sender >= TUTTI_MAX_NET_DEVICES || note->rails[i].receiver >= TUTTI_MAX_NET_DEVICES ||
            !(peers->network->rails >> note->rails[i].sender & 1))
            return false;
    if (note->attempt + 1 == conn->attempts[note->is_bulk])
        tutti_connector_add(peers->connector, conn, note);
    return true;
}

/* A rank that has no GPU ignores a GPU's notes. The watchdog then finds that the ranks' calls differ. */
bool tutti_note_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_peers *peers = owner;
    struct tutti_peer *peer = tutti_peers_get(peers, from->rank);
    struct tutti_note note = *(const struct tutti_note *)payload;
    if (note.kind > TUTTI_NOTE_DETOUR || note.conn_index >= TUTTI_CONNS_PER_PEER || note.is_bulk > 1 ||
        note.lane_count > TUTTI_MAX_LANES ||
        (note.kind == TUTTI_NOTE_DETOUR && note.count >= (uint64_t)peers->oob->nranks))
        return false;
    if (tutti_health_result(peers->oob->health))
        return true;
    struct tutti_connection *conn = &peer->conns[note.conn_index][note.kind >= TUTTI_NOTE_ANSWER];
    note.cause[sizeof note.cause - 1] = '\0';
    if (note.kind == TUTTI_NOTE_DETOUR)
        warn_of_detour(peers, from->rank, &note);
    else if (!tutti_engine_of(conn))
        return true;
    else if (note.kind == TUTTI_NOTE_OFFER)
        return on_offer(conn, &note);
    else if (note.kind == TUTTI_NOTE_ANSWER)
        return on_answer(conn, &note);
    else if (note.kind == TUTTI_NOTE_SWITCH)
        tutti_connector_conclude(peers->connector, conn, &note);
    else
        tutti_engine_post(conn, &note);
    return true;
}
