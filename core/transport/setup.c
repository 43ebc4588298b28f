#include "core/transport/setup.h"

#include "core/transport/connection.h"
#include "core/transport/net/net.h"

/* The transports are tried in this order, which is also that of their handshakes. */
static const struct tutti_handshake_table *const transports[TUTTI_VIA_NET] = {&tutti_shm_handshake};

static void send_setup(const struct tutti_connection *conn, uint8_t handshake, struct tutti_setup *setup) {
    setup->conn_index = conn->conn_index;
    setup->handshake = handshake;
    setup->is_answer = !conn->sends;
    tutti_oob_post(conn->peer->peers->oob, conn->peer->rank, TUTTI_SETUP, setup, sizeof *setup);
}

enum tutti_outcome tutti_handshake(struct tutti_connection *conn, const struct tutti_handshake_table *table,
                                   void *context) {
    struct tutti_handshake *handshake = &conn->handshakes[table->handshake];
    if (conn->sends && !handshake->has_offered) {
        struct tutti_setup offer = {0};
        handshake->has_offered = true;
        offer.works = table->offer(context, conn, offer.details);
        handshake->outcome = offer.works ? TUTTI_PENDING : TUTTI_REFUSED;
        if (offer.works || !table->accepts_in_background)
            send_setup(conn, table->handshake, &offer);
    }
    struct tutti_setup *heard =
        handshake->outcome || !handshake->incoming ? NULL : atomic_exchange(&handshake->incoming, NULL);
    if (heard && conn->sends) {
        handshake->outcome = table->complete(context, conn, heard) ? TUTTI_ACCEPTED : TUTTI_REFUSED;
    } else if (heard) {
        struct tutti_setup answer = {0};
        handshake->outcome = table->accept(context, conn, heard, answer.details);
        answer.works = handshake->outcome == TUTTI_ACCEPTED;
        if (heard->works)
            send_setup(conn, table->handshake, &answer);
    }
    free(heard);
    return handshake->outcome;
}

bool tutti_setup_on_message(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_peers *peers = owner;
    const struct tutti_setup *setup = payload;
    struct tutti_peer *peer = tutti_peers_get(peers, from->rank);
    if (tutti_health_result(peers->oob->health))
        return true;
    if (setup->conn_index >= TUTTI_CONNS_PER_PEER || setup->handshake >= TUTTI_HANDSHAKES ||
        setup->handshake == TUTTI_VIA_NET)
        return false;
    struct tutti_connection *conn = &peer->conns[setup->conn_index][setup->is_answer != 0];
    struct tutti_handshake *handshake = &conn->handshakes[setup->handshake];
    bool is_for_this_thread = !conn->sends && setup->handshake < TUTTI_VIA_NET;
    if (handshake->has_heard || (is_for_this_thread && (conn->is_ready || conn->handshakes[TUTTI_VIA_NET].has_heard)))
        return false;
    struct tutti_setup *copy = malloc(size);
    if (!copy) {
        tutti_health_fail(peers->oob->health, ncclSystemError, "out of memory for a connection");
        return true;
    }
    handshake->has_heard = true;
    conn->has_heard = true;
    handshake->incoming = memcpy(copy, setup, size);
    if (is_for_this_thread)
        tutti_handshake(conn, transports[setup->handshake], NULL);
    return true;
}

void tutti_connection_set_ready(struct tutti_connection *conn, enum tutti_via via) {
    const struct tutti_peers *peers = conn->peer->peers;
    bool is_news = !conn->sends && !tutti_connection_is_gpus(conn);
    conn->via = (uint8_t)via;
    if (is_news && via == TUTTI_VIA_SHM)
        tutti_log(NCCL_LOG_INFO, "rank %d receives from rank %d through shared memory", peers->oob->rank,
                  conn->peer->rank);
    atomic_store_explicit(&conn->is_ready, true, memory_order_release);
}

static enum tutti_progress offer_transports(struct tutti_connection *conn) {
    for (size_t i = 0; i < TUTTI_VIA_NET; i++)
        if (tutti_handshake(conn, transports[i], NULL) != TUTTI_REFUSED)
            return TUTTI_IDLE;
    tutti_connection_set_ready(conn, TUTTI_VIA_NET);
    return tutti_net_open(conn);
}

enum tutti_progress tutti_connection_open(struct tutti_connection *conn) {
    if (!conn->sends && !conn->has_greeted && !conn->is_ready) {
        conn->has_greeted = true;
        tutti_oob_post(conn->peer->peers->oob, conn->peer->rank, TUTTI_HELLO, NULL, 0);
    }
    if (!atomic_load_explicit(&conn->is_ready, memory_order_acquire))
        return conn->sends ? offer_transports(conn) : TUTTI_IDLE;
    if (conn->via == TUTTI_VIA_NET)
        return tutti_net_open(conn);
    conn->transport = conn->prepared;
    conn->prepared = NULL;
    return conn->transport ? TUTTI_MOVED : tutti_connection_break(conn, "its shared memory is gone");
}
