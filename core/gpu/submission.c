#include "core/gpu/gpu.h"

#define FOR_EACH_MEMBER(gpu, leader) TUTTI_FOR_EACH (gpu, &(leader)->submission.members, submission.in_submission)

/* A send to a rank that has left must fail here, since a short one would fit the slots and seem to succeed. */
static void need_connection(struct tutti_gpu *gpu, int rank, enum tutti_conn_index conn_index, bool sends) {
    if (rank == TUTTI_LOCAL || rank == gpu->backend.plans.rank)
        return;
    if (!gpu->connections.peers[rank].conns[conn_index])
        tutti_gpu_connection_add(gpu, rank, conn_index);
    const struct tutti_peer *peer = gpu->peers->by_rank[rank];
    if (sends && peer && peer->has_left)
        tutti_peer_fail_for_leaving(peer, NULL);
}

static ncclResult_t need_connections(struct tutti_gpu *gpu, const struct tutti_operation *operation) {
    if (!tutti_is_collective(operation)) {
        need_connection(gpu, operation->peer, TUTTI_SEND_RECV_CONN, operation->sends);
        return ncclSuccess;
    }
    const struct tutti_plan *plan = tutti_plan_cache_get(&gpu->backend.plans, &operation->call);
    for (int i = 0; plan && i < plan->step_count; i++)
        if (plan->steps[i].action == TUTTI_SEND)
            need_connection(gpu, plan->steps[i].peer, TUTTI_COLLECTIVE_CONN, true);
    for (int i = 0; plan && i < plan->source_count; i++)
        need_connection(gpu, plan->sources[i].peer, TUTTI_COLLECTIVE_CONN, false);
    return plan ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the plan of a collective");
}

static void begin(struct tutti_gpu *leader, const struct tutti_batch *batch) {
    TAILQ_INIT(&leader->submission.members);
    leader->submission.has_colocated = leader->submission.is_launching = false;
    TUTTI_FOR_EACH (operation, &batch->operations, in_batch) {
        struct tutti_gpu *gpu = (struct tutti_gpu *)operation->backend;
        if (!operation->on_gpu || operation->finished)
            continue;
        if (!gpu->submission.leader) {
            gpu->submission.leader = leader;
            gpu->submission.launched = false;
            TAILQ_INIT(&gpu->submission.operations);
            TAILQ_INSERT_TAIL(&leader->submission.members, gpu, submission.in_submission);
        }
        TAILQ_INSERT_TAIL(&gpu->submission.operations, operation, in_backend);
    }
    FOR_EACH_MEMBER (gpu, leader) {
        ncclResult_t result = gpu->started ? ncclSuccess : tutti_gpu_start(gpu);
        TUTTI_FOR_EACH (operation, &gpu->submission.operations, in_backend)
            result = result ? result : need_connections(gpu, operation);
        if (result)
            tutti_health_escalate(gpu->health, result);
        leader->submission.has_colocated |= gpu->colocated.count > 0;
    }
}

static bool has_failed(const struct tutti_gpu *leader) {
    FOR_EACH_MEMBER (gpu, leader)
        if (tutti_health_result(gpu->health))
            return true;
    return false;
}

/* Returns true once all connections are open. No kernel starts before that, since opening may wait for a device. */
static bool open_connections(const struct tutti_gpu *leader, enum tutti_progress *progress) {
    bool failed = has_failed(leader), all_open = true;
    FOR_EACH_MEMBER (gpu, leader) {
        if (!failed && !TAILQ_EMPTY(&gpu->connections.opening))
            *progress |= tutti_gpu_connections_open(gpu);
        failed |= tutti_health_result(gpu->health) != ncclSuccess;
        all_open &= !failed && TAILQ_EMPTY(&gpu->connections.opening);
    }
    return all_open;
}

/* Launches for the members that are on the same GPU as `first`, unless a colocated rank has yet to come. */
static void launch_on_device(struct tutti_gpu *first, bool has_colocated) {
    struct tutti_gpu_list joint = TAILQ_HEAD_INITIALIZER(joint);
    for (struct tutti_gpu *gpu = first; gpu; gpu = TAILQ_NEXT(gpu, submission.in_submission))
        if (gpu->device.index == first->device.index && !gpu->submission.launched)
            TAILQ_INSERT_TAIL(&joint, gpu, submission.in_launch);
    if (has_colocated && !tutti_colocated_gather(&joint))
        return;
    ncclResult_t result = tutti_gpu_launch(&joint);
    TUTTI_FOR_EACH (gpu, &joint, submission.in_launch) {
        if (result)
            tutti_health_escalate(gpu->health, result);
        gpu->submission.launched = !result;
        gpu->colocated.pending = false;
    }
}

/* Returns true once all members have been launched, by this thread or by a colocated rank's. */
static bool launch_all(struct tutti_gpu *leader) {
    _Static_assert(TUTTI_MAX_GPUS <= 64, "a set of GPUs is one word");
    struct tutti_submission *submission = &leader->submission;
    uint64_t tried = 0;
    bool all = true;
    if (submission->has_colocated)
        tutti_lock(TUTTI_LOCK_COLOCATED);
    if (submission->has_colocated && !submission->is_launching)
        tutti_colocated_announce(&submission->members);
    submission->is_launching = true;
    FOR_EACH_MEMBER (gpu, leader) {
        if (!gpu->submission.launched && !(tried >> gpu->device.index & 1) && !has_failed(leader)) {
            tried |= (uint64_t)1 << gpu->device.index;
            launch_on_device(gpu, submission->has_colocated);
        }
        all &= gpu->submission.launched;
    }
    if (submission->has_colocated)
        tutti_unlock(TUTTI_LOCK_COLOCATED);
    return all;
}

/* All the work is done in the first operation's turn. The scheduler finds a failure in the members' health. */
enum tutti_progress tutti_submission_advance(struct tutti_operation *operation) {
    struct tutti_gpu *leader = (struct tutti_gpu *)operation->backend;
    enum tutti_progress progress = TUTTI_IDLE;
    if (!leader->submission.leader)
        begin(leader, operation->batch);
    if (leader != leader->submission.leader || operation != TAILQ_FIRST(&leader->submission.operations))
        return TUTTI_IDLE;
    if (!(leader->submission.is_launching || open_connections(leader, &progress)) || !launch_all(leader))
        return progress;
    FOR_EACH_MEMBER (gpu, leader) {
        gpu->submission.leader = NULL;
        TUTTI_FOR_EACH (launched, &gpu->submission.operations, in_backend)
            launched->finished = true;
    }
    return TUTTI_MOVED;
}

void tutti_submission_list_waits(struct tutti_operation *operation, struct tutti_waits *waits) {
    const struct tutti_gpu *gpu = (struct tutti_gpu *)operation->backend;
    TUTTI_FOR_EACH (conn, &gpu->connections.opening, node)
        if (tutti_is_collective(operation)
                ? conn->conn_index == TUTTI_COLLECTIVE_CONN
                : conn->conn_index == TUTTI_SEND_RECV_CONN && conn->peer->rank == operation->peer)
            tutti_waits_add(waits, tutti_operation_entry(operation, conn->peer->rank, operation->sends));
    if (gpu->colocated.count && operation == TAILQ_FIRST(&gpu->submission.operations))
        tutti_colocated_list_waits(gpu, waits);
}

void tutti_submission_abandon(struct tutti_backend *backend) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    if (gpu->colocated.count) /* another communicator may hold the lock for the length of a launch */
        tutti_lock(TUTTI_LOCK_COLOCATED);
    gpu->colocated.pending = false;
    gpu->submission.leader = NULL;
    if (gpu->colocated.count)
        tutti_unlock(TUTTI_LOCK_COLOCATED);
}
