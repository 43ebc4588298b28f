#include "core/bootstrap/join.h"

#include "core/bootstrap/fixed_rendezvous.h"
#include "core/bootstrap/names.h"
#include "core/bootstrap/peer_info.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <string.h>

#define RETRY_INTERVAL (20 * TUTTI_MILLISECOND)
/* A root knows who is missing, so its timeout is given time to arrive first. */
#define ROOT_HEAD_START (2 * TUTTI_SECOND)

void tutti_join_begin(struct tutti_join *join, struct tutti_oob *oob, const struct tutti_peer_info *info,
                      const struct tutti_join_args *args, int timeout) {
    const struct tutti_rendezvous *rendezvous_list = args->rendezvous_list;
    int root_index = tutti_join_own_root(args);
    *join = (struct tutti_join){
        .oob = oob,
        .rendezvous = rendezvous_list[root_index],
        .info = *info,
        .check_in = {.first_root = rendezvous_list[0].root,
                     .nranks = oob->nranks,
                     .root_count = args->rendezvous_count,
                     .root_index = root_index,
                     .first_rank = oob->rank,
                     .info_count = 1,
                     .timeout = timeout,
                     .terms = args->terms,
                     .job = rendezvous_list[root_index].job},
        .deadline = timeout ? tutti_deadline(timeout) + ROOT_HEAD_START : TUTTI_NEVER,
    };
}

static void lose_root(struct tutti_join *join, const char *host, int error) {
    struct tutti_address_text address = tutti_address_format(&join->rendezvous.root.address);
    struct tutti_health *health = join->oob->health;
    bool not_up_yet = error == ECONNREFUSED || error == EHOSTUNREACH || error == ETIMEDOUT;
    if (host)
        tutti_health_fail(health, ncclRemoteError,
                          "the process that holds the rendezvous at %s (%s), which is usually rank 0, ended or gave up "
                          "during init: %s",
                          address.text, host, tutti_errno_text(error));
    else if (join->rendezvous.origin && not_up_yet)
        join->retry_time = tutti_now() + RETRY_INTERVAL;
    else if (join->rendezvous.origin)
        tutti_health_fail(health, ncclRemoteError,
                          "the rendezvous at %s (%s) did not let this rank in: %s. Check that TUTTI_JOB_KEY "
                          "and Tutti's version are the same on all ranks, and that no other program has the port",
                          address.text, tutti_origin_variables[join->rendezvous.origin], tutti_errno_text(error));
    else if (error == ECONNREFUSED || error == ECONNRESET)
        tutti_health_fail(
            health, ncclRemoteError,
            "cannot join at %s: %s. The id has been used already, init has failed on another rank, or "
            "the process that made the id has ended or reached `ulimit -n`. Under torchrun, TUTTI_JOB_KEY may differ",
            address.text, tutti_errno_text(error));
    else
        tutti_health_fail(health, ncclSystemError,
                          "cannot reach the rendezvous at %s: %s. Check NCCL_SOCKET_IFNAME where the id was made",
                          address.text, tutti_errno_text(error));
}

static void connect_to_root(struct tutti_join *join) {
    join->retry_time = TUTTI_NEVER;
    join->root = tutti_loop_connect(&join->oob->loop, &join->rendezvous.root, TUTTI_NO_RANK);
    if (join->root)
        tutti_loop_send_parts(join->root, TUTTI_CHECK_IN, &join->check_in, sizeof join->check_in, &join->info,
                              sizeof join->info);
    else
        lose_root(join, NULL, errno);
}

static bool take_place(struct tutti_join *join, struct tutti_place place) {
    if (place.parent_rank < TUTTI_NO_RANK || place.parent_rank >= join->oob->nranks)
        return false;
    join->placed = true;
    join->parent_rank = (int)place.parent_rank;
    if (join->parent_rank == TUTTI_NO_RANK)
        return true;
    join->parent = tutti_loop_connect(&join->oob->loop, &place.parent, (int)place.parent_rank);
    if (join->parent)
        tutti_loop_send(join->parent, TUTTI_ADOPT, NULL, 0);
    else
        tutti_oob_fail_to_reach(join->oob, (int)place.parent_rank, &place.parent.address, errno);
    return true;
}

static size_t peer_infos_bytes(const struct tutti_oob *oob) {
    return (size_t)oob->nranks * sizeof *oob->peer_infos;
}

static void forward_peer_infos(struct tutti_oob *oob) {
    if (!oob->peer_infos)
        return;
    TUTTI_FOR_EACH (child, &oob->loop.connections, node) {
        if (child->wants_peer_infos && !child->dropped)
            tutti_loop_send(child, TUTTI_PEER_INFOS, oob->peer_infos, peer_infos_bytes(oob));
        child->wants_peer_infos = false;
    }
}

static void take_peer_infos(struct tutti_oob *oob, const void *payload) {
    oob->peer_infos = malloc(peer_infos_bytes(oob));
    if (!oob->peer_infos) {
        tutti_health_fail(oob->health, ncclSystemError, "out of memory for the peer infos of %d ranks", oob->nranks);
        return;
    }
    memcpy(oob->peer_infos, payload, peer_infos_bytes(oob));
    for (struct tutti_peer_info *info = oob->peer_infos; info < oob->peer_infos + oob->nranks; info++)
        info->host[sizeof info->host - 1] = info->network[sizeof info->network - 1] = '\0';
    tutti_job_ranks_settle(oob->peer_infos, oob->nranks, oob->health);
    tutti_health_set_rank(oob->health, tutti_job_rank(&oob->peer_infos[oob->rank]));
    forward_peer_infos(oob);
    tutti_peer_infos_check(oob->peer_infos, oob->nranks, oob->health);
}

bool tutti_join_on_message(struct tutti_join *join, struct tutti_oob_connection *from, uint32_t type,
                           const void *payload, size_t size) {
    struct tutti_oob *oob = join->oob;
    if (type == TUTTI_PLACE && size == sizeof(struct tutti_place) && from == join->root && !join->placed)
        return take_place(join, *(const struct tutti_place *)payload);
    if (type == TUTTI_ADOPT) {
        from->wants_peer_infos = true;
        forward_peer_infos(oob);
    } else if (type == TUTTI_PEER_INFOS && size == peer_infos_bytes(oob) && !oob->peer_infos) {
        take_peer_infos(oob, payload);
    } else if (type == TUTTI_BARRIER && size == sizeof(uint32_t)) {
        join->barrier_heard |= 1u << (*(const uint32_t *)payload % 32);
    } else {
        return false;
    }
    return true;
}

bool tutti_join_on_closed(struct tutti_join *join, struct tutti_oob_connection *connection, int error) {
    if (connection == join->parent)
        join->parent = NULL;
    if (connection != join->root)
        return false;
    join->root = NULL;
    if (!join->oob->peer_infos && (!join->placed || join->parent_rank == TUTTI_NO_RANK))
        lose_root(join, connection->greeted ? connection->host : NULL, error);
    return true;
}

/* Returns true once every rank has the peer infos, and has been sent all that it needs from this rank. */
static bool advance_barrier(struct tutti_join *join) {
    struct tutti_oob *oob = join->oob;
    for (uint32_t round = 0; 1 << round < oob->nranks; round++) {
        if ((uint32_t)join->barrier_sent == round) {
            tutti_oob_send(oob, (oob->rank + (1 << round)) % oob->nranks, TUTTI_BARRIER, &round, sizeof round);
            join->barrier_sent++;
        }
        if (!(join->barrier_heard >> round & 1))
            return false;
    }
    TUTTI_FOR_EACH (connection, &oob->loop.connections, node)
        if (tutti_oob_connection_is_live(connection) && !connection->greeted)
            return false;
    return true;
}

void tutti_join_reach_the_rest(struct tutti_join *join) {
    struct tutti_oob *oob = join->oob;
    for (; oob->peer_infos && 1 << join->barrier_sent < oob->nranks; join->barrier_sent++) {
        int rank = (oob->rank + (1 << join->barrier_sent)) % oob->nranks;
        if (!tutti_oob_find(oob, rank))
            tutti_loop_connect(&oob->loop, &oob->peer_infos[rank].contact, rank);
    }
}

static void time_out(const struct tutti_join *join) {
    struct tutti_oob *oob = join->oob;
    int timeout = join->check_in.timeout;
    if (!join->placed)
        tutti_health_fail(oob->health, ncclTimeout,
                          "nothing answered at the rendezvous %s within %d s (TUTTI_TIMEOUT)%s",
                          tutti_address_format(&join->rendezvous.root.address).text, timeout,
                          join->rendezvous.origin == TUTTI_FROM_SLURM ? ": no rank on the step's first node came"
                          : join->rendezvous.origin                   ? ": rank 0 never came"
                                                                      : "");
    else
        tutti_health_fail(oob->health, ncclTimeout, "init did not finish within %d s (TUTTI_TIMEOUT), waiting for %s",
                          timeout, oob->peer_infos ? "ranks that had already checked in" : "the list of ranks");
}

int64_t tutti_join_advance(struct tutti_join *join) {
    struct tutti_oob *oob = join->oob;
    if (tutti_health_result(oob->health))
        return TUTTI_NEVER;
    if (tutti_now() >= join->retry_time)
        connect_to_root(join);
    /* From here on it is the parent that would notice this rank's death. */
    if (join->root && join->parent && join->parent->greeted) {
        tutti_loop_send(join->root, TUTTI_CHECK_OUT, NULL, 0);
        tutti_loop_drop(join->root);
        join->root = NULL;
    }
    join->done = oob->peer_infos && advance_barrier(join);
    if (join->done)
        tutti_log(NCCL_LOG_TRACE, "rank %d had the peer infos from %d, and then %d rounds of the barrier", oob->rank,
                  join->parent_rank, join->barrier_sent);
    if (!join->done && tutti_now() >= join->deadline)
        time_out(join);
    return join->done ? TUTTI_NEVER : tutti_earlier(join->retry_time, join->deadline);
}
