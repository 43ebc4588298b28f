#include "core/bootstrap/join.h"

#include "core/bootstrap/card.h"
#include "core/bootstrap/fixed_meeting.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define RETRY_INTERVAL (20 * TUTTI_MILLISECOND)
/* A root knows who is missing, so its timeout is given time to arrive first. */
#define ROOT_HEAD_START (2 * TUTTI_SECOND)

void tutti_join_begin(struct tutti_join *join, struct tutti_mesh *mesh, const struct tutti_card *card,
                      const struct tutti_meeting *meetings, int root_count, int timeout, uint32_t terms) {
    int root_index = tutti_root_of(mesh->rank, mesh->nranks, root_count);
    *join = (struct tutti_join){
        .mesh = mesh,
        .meeting = meetings[root_index],
        .card = *card,
        .check_in = {.first_root = meetings[0].root,
                     .nranks = mesh->nranks,
                     .root_count = root_count,
                     .root_index = root_index,
                     .first_rank = mesh->rank,
                     .card_count = 1,
                     .timeout = timeout,
                     .terms = terms,
                     .job = meetings[root_index].job},
        .deadline = timeout ? tutti_deadline(timeout) + ROOT_HEAD_START : TUTTI_NEVER,
    };
}

static void lose_root(struct tutti_join *join, const char *host, int error) {
    struct tutti_address_text address = tutti_address_format(&join->meeting.root.address);
    struct tutti_health *health = join->mesh->health;
    bool not_up_yet = error == ECONNREFUSED || error == EHOSTUNREACH || error == ETIMEDOUT;
    if (host)
        tutti_health_fail(health, ncclRemoteError,
                          "the process that holds the rendezvous at %s (%s), which is usually rank 0, ended or gave up "
                          "during init: %s",
                          address.text, host, tutti_errno_text(error));
    else if (join->meeting.origin && not_up_yet)
        join->retry_time = tutti_now() + RETRY_INTERVAL;
    else if (join->meeting.origin)
        tutti_health_fail(health, ncclRemoteError,
                          "the rendezvous at %s (%s) did not let this rank in: %s. Check that TUTTI_JOB_KEY "
                          "and Tutti's version are the same on all ranks, and that no other program has the port",
                          address.text, tutti_origin_variables(join->meeting.origin), tutti_errno_text(error));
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

static void call_root(struct tutti_join *join) {
    join->retry_time = TUTTI_NEVER;
    join->root = tutti_hub_connect(&join->mesh->hub, &join->meeting.root, TUTTI_NO_RANK);
    if (join->root)
        tutti_hub_send_parts(join->root, TUTTI_CHECK_IN, &join->check_in, sizeof join->check_in, &join->card,
                             sizeof join->card);
    else
        lose_root(join, NULL, errno);
}

static bool take_place(struct tutti_join *join, const char *payload) {
    struct tutti_place place;
    memcpy(&place, payload, sizeof place);
    if (place.parent_rank < TUTTI_NO_RANK || place.parent_rank >= join->mesh->nranks)
        return false;
    join->placed = true;
    join->parent_rank = (int)place.parent_rank;
    if (join->parent_rank == TUTTI_NO_RANK)
        return true;
    join->parent = tutti_hub_connect(&join->mesh->hub, &place.parent, (int)place.parent_rank);
    if (join->parent)
        tutti_hub_send(join->parent, TUTTI_ADOPT, NULL, 0);
    else
        tutti_mesh_fail_to_reach(join->mesh, (int)place.parent_rank, &place.parent.address, errno);
    return true;
}

static size_t roster_bytes(const struct tutti_mesh *mesh) {
    return (size_t)mesh->nranks * sizeof *mesh->roster;
}

static void pass_roster_on(struct tutti_mesh *mesh) {
    for (struct tutti_oob_connection *child = mesh->hub.connections; child && mesh->roster; child = child->next) {
        if (child->wants_roster && !child->dropped)
            tutti_hub_send(child, TUTTI_ROSTER, mesh->roster, roster_bytes(mesh));
        child->wants_roster = false;
    }
}

static void take_roster(struct tutti_mesh *mesh, const char *payload) {
    mesh->roster = malloc(roster_bytes(mesh));
    if (!mesh->roster) {
        tutti_health_fail(mesh->health, ncclSystemError, "out of memory for the roster of %d ranks", mesh->nranks);
        return;
    }
    memcpy(mesh->roster, payload, roster_bytes(mesh));
    for (struct tutti_card *card = mesh->roster; card < mesh->roster + mesh->nranks; card++)
        card->host[sizeof card->host - 1] = card->network[sizeof card->network - 1] = '\0';
    pass_roster_on(mesh);
    tutti_roster_check(mesh->roster, mesh->nranks, mesh->health);
}

bool tutti_join_on_message(struct tutti_join *join, struct tutti_oob_connection *from, enum tutti_message type,
                           const char *payload, size_t size) {
    struct tutti_mesh *mesh = join->mesh;
    uint32_t round;
    if (type == TUTTI_PLACE && size == sizeof(struct tutti_place) && from == join->root && !join->placed)
        return take_place(join, payload);
    if (type == TUTTI_ADOPT) {
        from->wants_roster = true;
        pass_roster_on(mesh);
    } else if (type == TUTTI_ROSTER && size == roster_bytes(mesh) && !mesh->roster) {
        take_roster(mesh, payload);
    } else if (type == TUTTI_BARRIER && size == sizeof round) {
        memcpy(&round, payload, sizeof round);
        join->barrier_heard |= 1u << (round % 32);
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
    if (!join->mesh->roster && (!join->placed || join->parent_rank == TUTTI_NO_RANK))
        lose_root(join, connection->greeted ? connection->host : NULL, error);
    return true;
}

/* Whether every rank has the roster, and has been told all that it needs from this one. */
static bool advance_barrier(struct tutti_join *join) {
    struct tutti_mesh *mesh = join->mesh;
    for (uint32_t round = 0; 1 << round < mesh->nranks; round++) {
        if ((uint32_t)join->barrier_sent == round) {
            tutti_mesh_send(mesh, (mesh->rank + (1 << round)) % mesh->nranks, TUTTI_BARRIER, &round, sizeof round);
            join->barrier_sent++;
        }
        if (!(join->barrier_heard >> round & 1))
            return false;
    }
    for (const struct tutti_oob_connection *connection = mesh->hub.connections; connection;
         connection = connection->next)
        if (tutti_oob_connection_is_live(connection) && !connection->greeted)
            return false;
    return true;
}

void tutti_join_reach_the_rest(struct tutti_join *join) {
    struct tutti_mesh *mesh = join->mesh;
    for (; mesh->roster && 1 << join->barrier_sent < mesh->nranks; join->barrier_sent++) {
        int rank = (mesh->rank + (1 << join->barrier_sent)) % mesh->nranks;
        if (!tutti_mesh_find(mesh, rank))
            tutti_hub_connect(&mesh->hub, &mesh->roster[rank].contact, rank);
    }
}

static void time_out(const struct tutti_join *join) {
    struct tutti_mesh *mesh = join->mesh;
    int timeout = join->check_in.timeout;
    if (!join->placed)
        tutti_health_fail(mesh->health, ncclTimeout,
                          "nothing answered at the rendezvous %s within %d s (TUTTI_TIMEOUT)%s",
                          tutti_address_format(&join->meeting.root.address).text, timeout,
                          join->meeting.origin == TUTTI_FROM_SLURM ? ": no rank on the step's first node came"
                          : join->meeting.origin                   ? ": rank 0 never came"
                                                                   : "");
    else
        tutti_health_fail(mesh->health, ncclTimeout, "init did not finish within %d s (TUTTI_TIMEOUT), waiting for %s",
                          timeout, mesh->roster ? "ranks that had already checked in" : "the list of ranks");
}

int64_t tutti_join_advance(struct tutti_join *join) {
    struct tutti_mesh *mesh = join->mesh;
    if (tutti_health_result(mesh->health))
        return TUTTI_NEVER;
    if (tutti_now() >= join->retry_time)
        call_root(join);
    /* From here on it is the parent that would notice this rank's death. */
    if (join->root && join->parent && join->parent->greeted) {
        tutti_hub_send(join->root, TUTTI_GOODBYE, NULL, 0);
        tutti_hub_drop(join->root);
        join->root = NULL;
    }
    join->done = mesh->roster && advance_barrier(join);
    if (join->done)
        tutti_log(NCCL_LOG_TRACE, "rank %d had the roster from %d, and then %d rounds of the barrier", mesh->rank,
                  join->parent_rank, join->barrier_sent);
    if (!join->done && tutti_now() >= join->deadline)
        time_out(join);
    return join->done ? TUTTI_NEVER : join->retry_time < join->deadline ? join->retry_time : join->deadline;
}
