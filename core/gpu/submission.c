#include "core/gpu/gpu.h"

#include "core/gpu/exit.h"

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
    leader->submission.has_colocated = leader->submission.is_prepared = leader->submission.is_launching = false;
    TUTTI_FOR_EACH (operation, &batch->operations, in_batch) {
        struct tutti_gpu *gpu = (struct tutti_gpu *)operation->backend;
        if (operation->backend->table != leader->backend.table || operation->finished)
            continue;
        if (!gpu->submission.leader) {
            gpu->submission.leader = leader;
            gpu->submission.launched = false;
            TAILQ_INIT(&gpu->submission.operations);
            TAILQ_INSERT_TAIL(&leader->submission.members, gpu, submission.in_submission);
        }
        TAILQ_INSERT_TAIL(&gpu->submission.operations, operation, in_backend);
    }
}

/* Starts the members' back ends, and lists the connections that have yet to open. */
static void prepare(struct tutti_gpu *leader) {
    leader->submission.is_prepared = true;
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

/* Loading the kernels may wait for the device, and so may opening a connection, even if its peer is there. */
static bool needs_set_up(const struct tutti_gpu *leader) {
    FOR_EACH_MEMBER (gpu, leader)
        if (!gpu->started || !TAILQ_EMPTY(&gpu->connections.opening))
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
    /* A background thread's current device says nothing about the program's, which the launch would remember. */
    ncclResult_t result = first->submission.is_deferred ? TUTTI_ON_DEVICE(first->device.index, tutti_gpu_launch(&joint))
                                                        : tutti_gpu_launch(&joint);
    TUTTI_FOR_EACH (gpu, &joint, submission.in_launch) {
        if (result)
            tutti_health_escalate(gpu->health, result);
        gpu->submission.launched = !result;
        gpu->colocated.pending = false;
    }
}

static ncclResult_t find_capture(const struct tutti_gpu *gpu, hipStream_t stream, uint64_t *capture) {
    return TUTTI_ON_DEVICE(gpu->device.index, tutti_gpu_find_capture(stream, capture));
}

/* A graph would otherwise lack a deferred call without anyone knowing, or gain one. */
static void check_captures(const struct tutti_gpu *leader) {
    FOR_EACH_MEMBER (gpu, leader) {
        uint64_t capture = gpu->submission.capture;
        ncclResult_t result = gpu->submission.launched
                                  ? ncclSuccess
                                  : find_capture(gpu, TAILQ_FIRST(&gpu->submission.operations)->stream, &capture);
        if (result)
            tutti_health_escalate(gpu->health, result);
        else if (capture != gpu->submission.capture)
            tutti_health_fail(gpu->health, ncclInvalidUsage, TUTTI_CAPTURE_CHANGED);
    }
}

static void launch_members(struct tutti_gpu *leader) {
    _Static_assert(TUTTI_MAX_GPUS <= 64, "a set of GPUs is one word");
    uint64_t tried = 0;
    if (leader->submission.is_deferred && !has_failed(leader))
        check_captures(leader);
    FOR_EACH_MEMBER (gpu, leader) {
        if (!gpu->submission.launched && !(tried >> gpu->device.index & 1) && !has_failed(leader)) {
            tried |= (uint64_t)1 << gpu->device.index;
            launch_on_device(gpu, leader->submission.has_colocated);
        }
    }
}

/* Returns true once all members have been launched: by this thread, by a colocated rank's, or by the caller's poll. */
static bool launch_all(struct tutti_gpu *leader) {
    struct tutti_submission *submission = &leader->submission;
    bool all = true, needs_caller = false;
    FOR_EACH_MEMBER (gpu, leader)
        needs_caller |= gpu->submission.needs_caller;
    const bool is_shared = submission->has_colocated || needs_caller;
    if (is_shared)
        tutti_lock(TUTTI_LOCK_COLOCATED);
    if (submission->has_colocated && !submission->is_launching)
        tutti_colocated_announce(&submission->members);
    submission->is_launching = true;
    if (!needs_caller)
        launch_members(leader);
    FOR_EACH_MEMBER (gpu, leader)
        all &= gpu->submission.launched;
    if (needs_caller)
        FOR_EACH_MEMBER (gpu, leader)
            gpu->submission.awaits_caller = !all;
    if (is_shared)
        tutti_unlock(TUTTI_LOCK_COLOCATED);
    return all;
}

static void end(struct tutti_submission *submission) {
    submission->leader = NULL;
    submission->is_deferred = submission->needs_caller = false;
}

/* All the work is done in the first operation's turn. The scheduler finds a failure in the members' health. */
enum tutti_progress tutti_submission_advance(struct tutti_operation *operation) {
    struct tutti_gpu *leader = (struct tutti_gpu *)operation->backend;
    struct tutti_submission *submission = &leader->submission;
    struct tutti_batch *batch = operation->batch;
    enum tutti_progress progress = TUTTI_IDLE;
    if (!submission->leader)
        begin(leader, batch);
    if (leader != submission->leader || operation != TAILQ_FIRST(&submission->operations))
        return TUTTI_IDLE;
    if (submission->is_deferred && submission->exit_time != tutti_exit_time()) { /* the runtime is about to go */
        tutti_health_fail(leader->health, ncclRemoteError, "exited while a call on the GPU was in progress");
        return TUTTI_FAILED;
    }
    if (!submission->is_prepared && !(batch->is_hurried && needs_set_up(leader)))
        prepare(leader);
    if (batch->is_hurried && !submission->is_launching && needs_set_up(leader)) {
        batch->needs_thread = true;
        return TUTTI_IDLE;
    }
    if (!(submission->is_launching || open_connections(leader, &progress)) || !launch_all(leader))
        return progress;
    FOR_EACH_MEMBER (gpu, leader) {
        end(&gpu->submission);
        TUTTI_FOR_EACH (launched, &gpu->submission.operations, in_backend)
            launched->finished = true;
    }
    return TUTTI_MOVED;
}

void tutti_submission_defer(struct tutti_operation *operation) {
    struct tutti_gpu *gpu = (struct tutti_gpu *)operation->backend;
    struct tutti_submission *submission = &gpu->submission;
    submission->needs_caller |= (uintptr_t)operation->stream == TUTTI_GPU_STREAM_PER_THREAD;
    if (submission->is_deferred)
        return;
    tutti_exit_watch();
    submission->is_deferred = true;
    submission->caller = pthread_self();
    submission->exit_time = tutti_exit_time();
    ncclResult_t result = find_capture(gpu, operation->stream, &submission->capture);
    if (result)
        tutti_health_escalate(gpu->health, result);
}

void tutti_submission_serve_caller(struct tutti_backend *backend) {
    const struct tutti_submission *submission = &((struct tutti_gpu *)backend)->submission;
    if (!submission->awaits_caller)
        return;
    tutti_lock(TUTTI_LOCK_COLOCATED);
    if (submission->awaits_caller && pthread_equal(submission->caller, pthread_self()))
        launch_members(submission->leader);
    tutti_unlock(TUTTI_LOCK_COLOCATED);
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
    const bool is_shared = gpu->colocated.count || gpu->submission.is_deferred;
    if (is_shared) /* another communicator may hold the lock for the length of a launch */
        tutti_lock(TUTTI_LOCK_COLOCATED);
    gpu->colocated.pending = false;
    gpu->submission.awaits_caller = false;
    end(&gpu->submission);
    if (is_shared)
        tutti_unlock(TUTTI_LOCK_COLOCATED);
}
