#include "plugins/net-ib/connection.h"

#include "plugins/common/clock.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-ib/memory.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>

enum {
    INLINE_BYTES = 220, /* holds the largest advert */
    RETRY_NOT_READY_FOR_EVER = 7,
    NOT_READY_TIMER = 12, /* 0.64 ms */
    HOP_LIMIT = 255,
    PACKET_NUMBER_MASK = 0xffffff,
};
_Static_assert(sizeof(struct ib_endpoint) == 136, "the endpoint has padding");

ncclResult_t ib_connection_fail(struct ib_connection *connection, ncclResult_t result, const char *format, ...) {
    const struct ib_endpoint *peer = &connection->peer;
    char problem[512], peer_port[160] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    if (peer->queue_pairs)
        snprintf(peer_port, sizeof peer_port, " (%.*s port %d, GID %s, LID %d)", (int)sizeof peer->device, peer->device,
                 peer->port, ib_gid_format(&peer->gid).text, peer->lid);
    struct tutti_address host = connection->line.peer;
    host.port = 0;
    if (!connection->failure)
        connection->failure = TUTTI_PLUGIN_FAIL(
            result, "%s port %d, %s %s%s: %s", connection->device->name, connection->device->port,
            connection->sends ? "sending to" : "receiving from", tutti_address_format(&host).text, peer_port, problem);
    return connection->failure;
}

static ncclResult_t fail_to(struct ib_connection *connection, const char *action, int error) {
    return ib_connection_fail(connection, ncclSystemError, "cannot %s: %s%s", action, tutti_errno_text(error),
                              ib_memlock_hint(error).text);
}

struct ib_connection *ib_connection_create(struct ib_device *device, const struct ib_settings *settings, bool sends,
                                           struct tutti_line line) {
    struct ib_connection *connection = calloc(1, sizeof *connection);
    /* It has pages to itself, since an old kernel keeps registered ones from a forked child. */
    void *mailbox =
        connection ? mmap(NULL, sizeof *connection->mailbox, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                   : MAP_FAILED;
    if (mailbox == MAP_FAILED) {
        free(connection);
        tutti_fd_close(line.fd);
        TUTTI_PLUGIN_LOG(NCCL_LOG_WARN, "out of memory for a connection");
        return NULL;
    }
    if (!sends)
        tutti_tcp_reset_on_close(line.fd);
    connection->device = device;
    connection->settings = *settings;
    connection->sends = sends;
    connection->line = line;
    connection->mailbox = mailbox;
    return connection;
}

ncclResult_t ib_connection_close(void *comm) {
    struct ib_connection *connection = comm;
    if (!connection)
        return ncclSuccess;
    for (int pair = 0; pair < IB_MAX_QUEUE_PAIRS && connection->queue_pairs[pair]; pair++)
        ibv_destroy_qp(connection->queue_pairs[pair]);
    if (connection->flush_pair)
        ibv_destroy_qp(connection->flush_pair);
    ib_inbox_close(connection->device, connection->inbox);
    if (connection->mailbox_mr)
        ibv_dereg_mr(connection->mailbox_mr);
    munmap(connection->mailbox, sizeof *connection->mailbox);
    tutti_fd_close(connection->line.fd);
    free(connection);
    return ncclSuccess;
}

int ib_expect_advert(struct ib_connection *connection, uint64_t number) {
    struct ibv_sge place = {(uintptr_t)&connection->mailbox->adverts[number % IB_ADVERTS], sizeof(struct ib_advert),
                            connection->mailbox_mr->lkey};
    struct ibv_recv_wr work = {.wr_id = connection->inbox->first_id + IB_ADVERT_CAME, .sg_list = &place, .num_sge = 1},
                       *refused;
    return ibv_post_recv(connection->queue_pairs[0], &work, &refused);
}

int ib_expect_chunk(struct ib_connection *connection, unsigned pair) {
    struct ibv_recv_wr work = {.wr_id = connection->inbox->first_id + IB_CHUNK_CAME + pair}, *refused;
    return ibv_post_recv(connection->queue_pairs[pair], &work, &refused);
}

static uint8_t first_set(int setting, int fallback) {
    return (uint8_t)(setting >= 0 ? setting : fallback >= 0 ? fallback : 0);
}

static ncclResult_t describe_own_end(struct ib_connection *connection) {
    const struct ib_device *device = connection->device;
    const struct ib_settings *settings = &connection->settings;
    const struct ib_endpoint *leader = &connection->peer;
    struct ib_endpoint *own = &connection->own;
    struct ibv_port_attr port;
    struct ib_gid_choice gid;
    ncclResult_t result = ib_device_check_port(device, &port);
    if (result)
        return result;
    /* A port loses its GIDs with its link, and gets the link-local ones back first. That is no mistake in a setting. */
    if (ib_gid_choose(device->context, device->port, &port, &settings->gid, &gid))
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "%s", gid.problem);
    if (device->was_routable && !gid.is_routable && settings->gid.index < 0)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "%s port %d has lost its IP address", device->name, device->port);
    TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "%s port %d uses GID %u, %s (%s)", device->name, device->port, gid.entry.gid_index,
                     ib_gid_format(&gid.entry.gid).text, gid.kind);
    bool is_roce = port.link_layer == IBV_LINK_LAYER_ETHERNET;
    *own = (struct ib_endpoint){
        .gid = gid.entry.gid,
        .lid = port.lid,
        .queue_pairs = connection->sends ? (uint8_t)settings->queue_pairs : leader->queue_pairs,
        .mtu = port.active_mtu,
        .is_roce = is_roce,
        .needs_routing = is_roce || (port.flags & IBV_QPF_GRH_REQUIRED),
        .service_level = connection->sends
                             ? first_set(settings->service_level, is_roce ? -1 : settings->comm_traffic_class)
                             : leader->service_level,
        .traffic_class = connection->sends
                             ? first_set(settings->traffic_class, is_roce ? settings->comm_traffic_class : -1)
                             : first_set(is_roce ? settings->advert_traffic_class : -1, leader->traffic_class),
        .port = device->port,
    };
    memcpy(own->device, device->name, sizeof own->device - 1);
    connection->gid_index = gid.entry.gid_index;
    bool is_adaptive = settings->adaptive_routing < 0 ? !is_roce : settings->adaptive_routing;
    connection->split_above = is_adaptive ? (size_t)settings->adaptive_threshold : SIZE_MAX;
    /* So that a late packet for an earlier queue pair of the same number is not taken. Any value will do. */
    if (getentropy(&own->first_packet, sizeof own->first_packet) != 0)
        own->first_packet = 0;
    own->first_packet &= PACKET_NUMBER_MASK;
    return ncclSuccess;
}

static ncclResult_t create_pair(struct ib_connection *connection, uint32_t sends, uint32_t receives,
                                struct ibv_qp **pair) {
    struct ibv_qp_init_attr wanted = {.send_cq = connection->inbox->cq,
                                      .recv_cq = connection->inbox->cq,
                                      .cap = {sends, receives, 1, 1, INLINE_BYTES},
                                      .qp_type = IBV_QPT_RC};
    struct ibv_qp_init_attr granted = wanted;
    /* No call tells how much a card can send inline. */
    while (!(*pair = ibv_create_qp(connection->device->domain, &granted)) && wanted.cap.max_inline_data) {
        wanted.cap.max_inline_data /= 2;
        granted = wanted;
    }
    if (!*pair)
        return fail_to(connection, "make a queue pair", errno);
    if (pair == connection->queue_pairs || wanted.cap.max_inline_data < connection->max_inline)
        connection->max_inline = wanted.cap.max_inline_data;
    struct ibv_qp_attr state = {.qp_state = IBV_QPS_INIT,
                                .pkey_index = (uint16_t)connection->settings.partition,
                                .port_num = connection->device->port,
                                .qp_access_flags = pair == &connection->flush_pair ? IBV_ACCESS_REMOTE_READ
                                                   : connection->sends             ? 0
                                                                                   : IBV_ACCESS_REMOTE_WRITE};
    int error = ibv_modify_qp(*pair, &state, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    return error ? fail_to(connection, "initialise a queue pair", error) : ncclSuccess;
}

/* Enhanced connection establishment (ECE) lets two cards agree on a vendor's options, such as selective repeat. The
 * sender offers what a new queue pair has, the receiver's card keeps what it can do too, and the sender takes that. */
static void describe_options(struct ib_connection *connection) {
    struct ibv_ece ece = {0};
    if (connection->settings.ece && ibv_query_ece(connection->queue_pairs[0], &ece) == 0) {
        connection->own.ece_vendor = ece.vendor_id;
        connection->own.ece_options = ece.options;
    }
}

/* A card refuses another vendor's options, and then the ends do without. */
static bool take_peers_options(const struct ib_connection *connection, struct ibv_qp *pair) {
    struct ibv_ece ece = {.vendor_id = connection->peer.ece_vendor, .options = connection->peer.ece_options};
    return connection->settings.ece && ece.vendor_id && ibv_set_ece(pair, &ece) == 0;
}

/* The queues hold all that the requests can cause, so a peer always finds a receive posted. */
ncclResult_t ib_connection_prepare(struct ib_connection *connection) {
    struct ib_device *device = connection->device;
    ncclResult_t result = describe_own_end(connection);
    if (result)
        return result;
    int pairs = connection->own.queue_pairs, error = 0;
    connection->mailbox_mr =
        ibv_reg_mr(device->domain, connection->mailbox, sizeof *connection->mailbox, IBV_ACCESS_LOCAL_WRITE);
    if (!connection->mailbox_mr)
        return ib_connection_fail(connection, ncclSystemError, "cannot register %zu bytes for adverts: %s%s",
                                  sizeof *connection->mailbox, tutti_errno_text(errno), ib_memlock_hint(errno).text);
    /* Chunks take all queue pairs in one direction, and adverts the first in the other. */
    bool sends = connection->sends;
    uint32_t chunks = sends ? IB_WRITES_PER_CHUNK * IB_SENDS_IN_FLIGHT : IB_REQUESTS,
             adverts = sends ? IB_ADVERTS : IB_ADVERTS_IN_FLIGHT;
    connection->inbox = ib_inbox_open(device, (unsigned)pairs * chunks + adverts + (sends ? 0 : IB_FLUSHES));
    if (!connection->inbox)
        return fail_to(connection, "make a completion queue", errno);
    for (int pair = 0; pair < pairs; pair++, adverts = 1) {
        result =
            create_pair(connection, sends ? chunks : adverts, sends ? adverts : chunks, &connection->queue_pairs[pair]);
        if (result)
            return result;
        connection->own.queue_pair_numbers[pair] = connection->queue_pairs[pair]->qp_num;
        for (int i = 0; i < IB_REQUESTS && !connection->sends && !error; i++)
            error = ib_expect_chunk(connection, (unsigned)pair);
    }
    for (int i = 0; i < IB_ADVERTS && connection->sends && !error; i++)
        error = ib_expect_advert(connection, (uint64_t)i);
    if (sends)
        describe_options(connection);
    return error ? fail_to(connection, "post receives", error) : ncclSuccess;
}

/* Returns an errno value. On RoCE this is where the kernel looks up the route and the neighbour. */
static int join_pair(struct ib_connection *connection, struct ibv_qp *pair, const struct ib_endpoint *peer,
                     uint32_t peer_number) {
    const struct ib_endpoint *own = &connection->own;
    struct ibv_qp_attr receiving = {
        .qp_state = IBV_QPS_RTR,
        .path_mtu = own->mtu < peer->mtu ? own->mtu : peer->mtu,
        .dest_qp_num = peer_number,
        .rq_psn = peer->first_packet,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = NOT_READY_TIMER,
        .ah_attr = {.grh = {.dgid = peer->gid,
                            .sgid_index = (uint8_t)connection->gid_index,
                            .hop_limit = HOP_LIMIT,
                            .traffic_class = own->traffic_class},
                    .dlid = peer->lid,
                    .sl = own->service_level,
                    .is_global = own->needs_routing || peer->needs_routing,
                    .port_num = own->port},
    };
    struct ibv_qp_attr sending = {.qp_state = IBV_QPS_RTS,
                                  .timeout = (uint8_t)connection->settings.timeout,
                                  .retry_cnt = (uint8_t)connection->settings.retry_count,
                                  .rnr_retry = RETRY_NOT_READY_FOR_EVER,
                                  .sq_psn = own->first_packet,
                                  .max_rd_atomic = 1};
    int error = ibv_modify_qp(pair, &receiving,
                              IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (!error)
        error = ibv_modify_qp(pair, &sending,
                              IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                  IBV_QP_MAX_QP_RD_ATOMIC);
    return error;
}

static ncclResult_t fail_to_join(struct ib_connection *connection, int error) {
    return ib_connection_fail(connection, ncclSystemError,
                              "cannot connect from GID %u, %s: %s. Check NCCL_IB_HCA and NCCL_IB_GID_INDEX",
                              connection->gid_index, ib_gid_format(&connection->own.gid).text, tutti_errno_text(error));
}

static ncclResult_t check_ends_match(struct ib_connection *connection) {
    const struct ib_endpoint *own = &connection->own, *peer = &connection->peer;
    if (own->is_roce != peer->is_roce)
        return ib_connection_fail(connection, ncclInvalidUsage,
                                  "one port is InfiniBand and the other RoCE. Choose with NCCL_IB_HCA");
    if (!own->is_roce && own->gid.global.subnet_prefix != peer->gid.global.subnet_prefix)
        return ib_connection_fail(
            connection, ncclInvalidUsage,
            "the ports are on different InfiniBand subnets, and routers are not supported. Choose with NCCL_IB_HCA");
    if (own->is_roce && ib_gid_is_ipv4(&own->gid) != ib_gid_is_ipv4(&peer->gid))
        return ib_connection_fail(connection, ncclInvalidUsage,
                                  "this end's GID, %s, is of the other IP version. Choose with NCCL_IB_GID_INDEX",
                                  ib_gid_format(&own->gid).text);
    return ncclSuccess;
}

/* Nothing is due on the line while this end joins, so anything but silence means that the peer has gone. */
static bool peer_has_gone(const struct ib_connection *connection) {
    return recv(connection->line.fd, &(char){0}, 1, MSG_PEEK) >= 0 || !tutti_should_retry(errno);
}

bool ib_connection_join(struct ib_connection *connection) {
    if (connection->join_retry.failures && peer_has_gone(connection))
        ib_connection_fail(connection, ncclRemoteError,
                           "the peer gave up during set-up, while its port could not be reached");
    if (connection->failure || !tutti_retry_is_due(&connection->join_retry) || check_ends_match(connection))
        return false;
    struct ibv_port_attr port;
    if (connection->join_retry.failures && (connection->failure = ib_device_check_port(connection->device, &port)))
        return false;
    /* A turn that is skipped counts as a retry, so that the retries end in time. The last one is always a real try. */
    struct ib_pacing *pacing = &connection->device->pacing;
    if (!ib_pacing_allows(pacing, &connection->peer.gid) &&
        tutti_retry_after(&connection->join_retry, connection->settings.join_retries, ETIMEDOUT))
        return false;
    const double began_ms = tutti_plugin_now_ms();
    int error = 0;
    bool has_options = false;
    while (!error && connection->pairs_joined < connection->own.queue_pairs) {
        int pair = connection->pairs_joined;
        has_options = take_peers_options(connection, connection->queue_pairs[pair]);
        error = join_pair(connection, connection->queue_pairs[pair], &connection->peer,
                          connection->peer.queue_pair_numbers[pair]);
        connection->pairs_joined += !error;
    }
    if (connection->own.is_roce)
        ib_pacing_record(pacing, &connection->peer.gid, tutti_error_is_silence(error), began_ms);
    if (error && tutti_retry_after(&connection->join_retry, connection->settings.join_retries, error))
        TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "%s cannot connect to GID %s yet: %s", connection->device->name,
                         ib_gid_format(&connection->peer.gid).text, tutti_errno_text(error));
    else if (error)
        fail_to_join(connection, error);
    else if (has_options && !connection->sends)
        describe_options(connection);
    return !error;
}

ncclResult_t ib_connection_add_flush_pair(struct ib_connection *connection) {
    ncclResult_t result = create_pair(connection, IB_FLUSHES, 1, &connection->flush_pair);
    int error =
        result ? 0 : join_pair(connection, connection->flush_pair, &connection->own, connection->flush_pair->qp_num);
    connection->cannot_flush = result || error;
    return error ? fail_to_join(connection, error) : result;
}
