#include "core/gpu/submission.h"

#include "core/gpu/colocated.h"
#include "core/gpu/launch.h"
#include "core/gpu/translate.h"
#include "core/run/runner.h"
#include "core/util/system.h"

struct submission {
    struct tutti_agent agent;
    struct tutti_operation *operations;
    struct tutti_gpu *members, *last_member;
    enum { NEW, OPENING, LAUNCHING, OVER } stage;
    bool has_colocated;
    const struct tutti_operation *driver; /* the one in whose turn the work is done */
};

static void enlist(struct submission *submission, struct tutti_operation *operation) {
    struct tutti_gpu *gpu = operation->executor->gpu;
    if (!gpu->in_submission) {
        *(submission->members ? &submission->last_member->next_in_submission : &submission->members) = gpu;
        submission->last_member = gpu;
        gpu->in_submission = true;
        gpu->next_in_submission = NULL;
        gpu->operations_end = &gpu->operations;
        gpu->launched = false;
    }
    *gpu->operations_end = operation;
    gpu->operations_end = &operation->next_for_agent;
}

static void request_connection(struct tutti_gpu *gpu, int rank, enum tutti_conn_index conn_index, bool sends) {
    struct tutti_gpu_connection *conn =
        rank == TUTTI_LOCAL || rank == gpu->plans.rank ? NULL : tutti_gpu_connection_find(gpu, rank, conn_index);
    if (conn && sends)
        tutti_gpu_connection_require_peer(gpu, conn);
    if (conn && !conn->requested) {
        conn->requested = true;
        conn->next_opening = gpu->opening;
        gpu->opening = conn;
    }
}

static ncclResult_t request_connections(struct tutti_gpu *gpu, const struct tutti_operation *operation) {
    if (operation->call.collective == TUTTI_SEND_RECV) {
        request_connection(gpu, operation->peer, TUTTI_P2P_CONN, operation->sends);
        return ncclSuccess;
    }
    const struct tutti_plan *plan = tutti_gpu_plan(gpu, operation);
    for (int i = 0; plan && i < plan->step_count; i++)
        if (plan->steps[i].action == TUTTI_SEND)
            request_connection(gpu, plan->steps[i].peer, TUTTI_COLLECTIVE_CONN, true);
    for (int i = 0; plan && i < plan->source_count; i++)
        request_connection(gpu, plan->sources[i].peer, TUTTI_COLLECTIVE_CONN, false);
    return plan ? ncclSuccess : ncclSystemError;
}

static void begin(struct submission *submission) {
    for (struct tutti_operation *operation = submission->operations; operation; operation = operation->next)
        if (operation->agent && !operation->finished)
            enlist(submission, operation);
    for (struct tutti_gpu *gpu = submission->members; gpu; gpu = gpu->next_in_submission) {
        ncclResult_t result = tutti_gpu_start(gpu, &gpu->operations->executor->plans);
        for (const struct tutti_operation *operation = gpu->operations; operation && !result;
             operation = operation->next_for_agent)
            result = request_connections(gpu, operation);
        if (result)
            tutti_health_escalate(gpu->health, result);
        submission->has_colocated |= gpu->colocated_count > 0;
    }
}

static enum tutti_progress open_connections(struct tutti_gpu *gpu) {
    struct tutti_device_guard guard;
    enum tutti_progress progress = TUTTI_IDLE;
    ncclResult_t result = tutti_device_enter(gpu->device.index, &guard);
    if (result) {
        tutti_health_escalate(gpu->health, result);
        return TUTTI_IDLE;
    }
    for (struct tutti_gpu_connection **link = &gpu->opening, *conn;
         (conn = *link) && !tutti_health_result(gpu->health);) {
        if (tutti_gpu_connection_advance(gpu, conn) == TUTTI_MOVED)
            progress = TUTTI_MOVED;
        if (conn->open)
            *link = conn->next_opening;
        else
            link = &conn->next_opening;
    }
    tutti_device_leave(&guard);
    return progress;
}

static bool has_failed(const struct submission *submission) {
    for (const struct tutti_gpu *gpu = submission->members; gpu; gpu = gpu->next_in_submission)
        if (tutti_health_result(gpu->health))
            return true;
    return false;
}

/* The members that are on the same GPU as the first, and have yet to launch. */
static struct tutti_gpu *form_joint_launch(struct tutti_gpu *first) {
    struct tutti_gpu *last = first;
    for (struct tutti_gpu *gpu = first->next_in_submission; gpu; gpu = gpu->next_in_submission)
        if (gpu->device.index == first->device.index && !gpu->launched)
            last = last->next_in_joint = gpu;
    last->next_in_joint = NULL;
    return first;
}

/* Sets of GPUs are words with a bit for each. */
_Static_assert(TUTTI_MAX_GPUS <= 64, "a set of GPUs is one word");

static uint64_t device_bit(const struct tutti_gpu *gpu) {
    return (uint64_t)1 << gpu->device.index;
}

/* Those that have members of more than one communicator. */
static uint64_t find_mixed_devices(const struct submission *submission) {
    const struct tutti_gpu *last[TUTTI_MAX_GPUS] = {NULL};
    uint64_t mixed = 0;
    for (const struct tutti_gpu *gpu = submission->members; gpu; gpu = gpu->next_in_submission) {
        if (last[gpu->device.index] && !tutti_secrets_match(&last[gpu->device.index]->comm_key, &gpu->comm_key))
            mixed |= device_bit(gpu);
        last[gpu->device.index] = gpu;
    }
    return mixed;
}

/* Another thread can neither add to this one's capture, nor name its own stream. */
static bool may_join(const struct tutti_gpu *gpu) {
    uint64_t capture = 0;
    for (const struct tutti_operation *operation = gpu->operations; operation; operation = operation->next_for_agent)
        if ((uintptr_t)operation->stream == TUTTI_GPU_STREAM_PER_THREAD ||
            (operation == gpu->operations && tutti_gpu_find_capture(operation->stream, &capture)))
            return false;
    return !capture;
}

static void launch(struct tutti_gpu *joint) {
    struct tutti_device_guard guard;
    ncclResult_t result = tutti_device_enter(joint->device.index, &guard);
    if (!result) {
        result = tutti_gpu_launch(joint);
        tutti_device_leave(&guard);
    }
    for (struct tutti_gpu *gpu = joint; gpu; gpu = gpu->next_in_joint) {
        if (result)
            tutti_health_escalate(gpu->health, result);
        gpu->launched = !result;
        gpu->pending = false;
    }
}

static void lock(const struct submission *submission) {
    if (submission->has_colocated)
        tutti_lock(TUTTI_LOCK_COLOCATED);
}

static void unlock(const struct submission *submission) {
    if (submission->has_colocated)
        tutti_unlock(TUTTI_LOCK_COLOCATED);
}

static void announce(const struct submission *submission) {
    uint64_t mixed = find_mixed_devices(submission);
    for (struct tutti_gpu *gpu = submission->members; gpu; gpu = gpu->next_in_submission)
        if (gpu->colocated_count)
            tutti_colocated_announce(gpu, !(mixed & device_bit(gpu)) && may_join(gpu));
}

/* True once all have launched, by this thread or by a sibling's. The first on each GPU that has not leads a joint
 * launch. */
static bool launch_all(struct submission *submission) {
    bool all = true;
    uint64_t led = 0;
    lock(submission);
    if (submission->stage == OPENING && submission->has_colocated)
        announce(submission);
    submission->stage = LAUNCHING;
    for (struct tutti_gpu *gpu = submission->members; gpu; gpu = gpu->next_in_submission) {
        bool leads = !gpu->launched && !(led & device_bit(gpu));
        led |= leads ? device_bit(gpu) : 0;
        if (leads && !has_failed(submission) && tutti_colocated_gather(form_joint_launch(gpu)))
            launch(gpu);
        all &= gpu->launched;
    }
    unlock(submission);
    return all;
}

static enum tutti_progress work(struct submission *submission) {
    enum tutti_progress progress = TUTTI_IDLE;
    bool opening = false;
    if (submission->stage == NEW) {
        begin(submission);
        submission->stage = OPENING;
    }
    /* No kernel starts before all is set up, in case setting up waits for a device. */
    bool failed = submission->stage == OPENING && has_failed(submission);
    for (struct tutti_gpu *gpu = submission->members; gpu && submission->stage == OPENING;
         gpu = gpu->next_in_submission) {
        if (gpu->opening && !failed)
            progress |= open_connections(gpu);
        failed |= tutti_health_result(gpu->health) != ncclSuccess;
        opening |= gpu->opening || failed;
    }
    if (!opening && launch_all(submission))
        submission->stage = OVER;
    return progress;
}

/* A failure shows in a member's health, which the runner heeds. */
static enum tutti_progress advance(struct tutti_agent *agent, struct tutti_operation *operation) {
    struct submission *submission = (struct submission *)agent;
    if (!submission->driver)
        submission->driver = operation;
    enum tutti_progress progress = operation == submission->driver ? work(submission) : TUTTI_IDLE;
    if (submission->stage != OVER)
        return progress;
    operation->finished = true;
    return TUTTI_MOVED;
}

static void list_waits(struct tutti_agent *agent, const struct tutti_operation *operation, struct tutti_waits *waits) {
    struct submission *submission = (struct submission *)agent;
    struct tutti_gpu *gpu = operation->executor->gpu;
    bool is_message = operation->call.collective == TUTTI_SEND_RECV;
    for (const struct tutti_gpu_connection *conn = gpu->opening; conn; conn = conn->next_opening)
        if (is_message ? conn->conn_index == TUTTI_P2P_CONN && conn->peer->rank == operation->peer
                       : conn->conn_index == TUTTI_COLLECTIVE_CONN)
            tutti_waits_add(waits, tutti_operation_entry(operation, conn->peer->rank, operation->sends));
    lock(submission);
    if (submission->stage == LAUNCHING && operation == gpu->operations && !gpu->launched)
        tutti_colocated_list_waits(gpu, waits);
    unlock(submission);
}

ncclResult_t tutti_run_with_gpus(struct tutti_operation *operations) {
    struct submission submission = {.agent = {advance, list_waits}, .operations = operations};
    for (struct tutti_operation *operation = operations; operation; operation = operation->next)
        if (operation->on_gpu)
            operation->agent = &submission.agent;
    ncclResult_t result = tutti_run(operations);
    lock(&submission);
    for (struct tutti_gpu *gpu = submission.members; gpu; gpu = gpu->next_in_submission)
        gpu->pending = gpu->in_submission = false;
    unlock(&submission);
    return result;
}
