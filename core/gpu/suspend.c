#include "core/gpu/gpu.h"

#include "core/gpu/ipc_thread.h"
#include "core/util/backoff.h"

/* A kernel that gives up for another reason has said so within this time. */
#define TIME_TO_REPORT TUTTI_SECOND

#define FOR_EACH_CONNECTION_IN_HOST(conn, gpu)                                                                         \
    for (struct tutti_gpu_connection **at = (gpu)->connections.open, *(conn);                                          \
         at < (gpu)->connections.open + (gpu)->connections.open_count; at++)                                           \
        if (!((conn) = *at)->network)

/* ---- Notes between the two ends of a connection. Each is taken before the ranks' next step. ---- */

static void post_note(const struct tutti_gpu_connection *conn, struct tutti_suspend_note *note) {
    note->conn_index = conn->conn_index;
    tutti_oob_post(conn->gpu->peers->oob, conn->peer->rank, TUTTI_GPU_SUSPEND, note, sizeof *note);
}

bool tutti_gpu_on_suspend_note(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    const struct tutti_gpu *gpu = owner;
    const struct tutti_suspend_note *note = payload;
    if (!gpu->started)
        return true;
    struct tutti_gpu_connection *conn =
        note->conn_index < TUTTI_CONN_KINDS ? gpu->connections.peers[from->rank].conns[note->conn_index] : NULL;
    if (!conn || conn->has_note)
        return false;
    conn->note = *note;
    conn->has_note = true;
    return true;
}

/* Returns false if the communicator has failed. The watchdog takes the wait for a part of the ranks' last meeting. */
static bool take_note(struct tutti_gpu_connection *conn, int mark, struct tutti_suspend_note *note) {
    const struct tutti_gpu *gpu = conn->gpu;
    const struct tutti_signature call = {.count = 1, .collective = TUTTI_ALL_GATHER, .op = (uint32_t)mark};
    struct tutti_backoff backoff = {0};
    struct tutti_waits waits = {tutti_now(), 1, .entries = {{call, .peer = conn->peer->rank}}};
    bool is_long = false;
    while (!conn->has_note && !tutti_health_result(gpu->health)) {
        if (conn->peer->has_hung_up && !conn->has_note)
            tutti_peer_fail_for_leaving(conn->peer, &call);
        if (tutti_backoff_wait(&backoff, true) >= TUTTI_LONG_WAIT && !is_long) {
            is_long = true;
            tutti_context_set_waits(gpu->backend.context, TUTTI_CALLER, &waits);
        }
    }
    if (is_long)
        tutti_context_set_waits(gpu->backend.context, TUTTI_CALLER, NULL);
    if (tutti_health_result(gpu->health))
        return false;
    *note = conn->note;
    conn->has_note = false;
    return true;
}

/* ---- Work on the device. It goes to the null stream, since the whole device is awaited anyway. ---- */

static ncclResult_t await_device(const struct tutti_gpu *gpu, void (*then)(struct tutti_resources *)) {
    return tutti_ipc_thread_await_device(gpu->ipc_thread, gpu->health, then);
}

/* Afterwards every setup is done, those in graphs included, so that its record can be used again. */
static ncclResult_t run_setups(struct tutti_gpu *gpu) {
    struct tutti_gpu_setups arguments = {gpu->order.setups, gpu->kernel.threads};
    const struct tutti_dispatch dispatch = {gpu->kernel.loaded.functions[TUTTI_GPU_SET_UP], 1, arguments.threads,
                                            .arguments = &arguments};
    ncclResult_t result = tutti_runtime_check(tutti_runtime_launch(&dispatch), tutti_runtime.names.launch);
    if (!result && !(result = await_device(gpu, NULL)))
        gpu->order.setups = gpu->order.launched_setups = 0;
    return result;
}

static void add_setup_of_state(struct tutti_gpu *gpu, uint64_t broken) {
    _Static_assert(offsetof(struct tutti_gpu_state, broken) == 0, "a setup gives the first words");
    tutti_launch_add_setup(gpu, gpu->suspension.setup, 0, gpu->kernel.state, offsetof(struct tutti_gpu_state, peers),
                           &broken, sizeof broken);
}

/* ---- The steps ---- */

static bool carries_messages(const struct tutti_gpu_connection *conn) {
    return conn->conn_index == TUTTI_SEND_RECV_CONN;
}

/* A graph that has never been replayed may leave setups undone, and those write to the peers' memory. */
static ncclResult_t quiesce(struct tutti_gpu *gpu) {
    struct tutti_backoff backoff = {0};
    ncclResult_t result = gpu->suspension.setup
                              ? ncclSuccess
                              : tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE,
                                                         sizeof(struct tutti_gpu_setup), &gpu->suspension.setup);
    if (result || (result = await_device(gpu, NULL)) || (result = run_setups(gpu)))
        return result;
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu)
        if (carries_messages(conn) && !result)
            result = tutti_gpu_connection_fetch_cursors(conn);
    if (result || (result = await_device(gpu, NULL)))
        return result;
    while (!tutti_proxy_is_idle(gpu->proxy) && !tutti_health_result(gpu->health))
        tutti_backoff_wait(&backoff, true);
    return tutti_health_report(gpu->health);
}

/* A send may have ended before its receive has been called. Its data is then in the memory that is to be freed. */
static ncclResult_t check_messages(struct tutti_gpu *gpu) {
    struct tutti_suspend_note note;
    int sender = TUTTI_NO_RANK;
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu)
        if (carries_messages(conn))
            post_note(conn, &(struct tutti_suspend_note){.frames = tutti_gpu_connection_count_frames(conn, true)});
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu)
        if (carries_messages(conn) && take_note(conn, TUTTI_SUSPEND_MARK, &note) &&
            note.frames != tutti_gpu_connection_count_frames(conn, false))
            sender = conn->peer->rank;
    if (sender != TUTTI_NO_RANK || !tutti_staging_close_pools(&gpu->staging))
        return TUTTI_FAIL(ncclInvalidUsage,
                          "ncclCommSuspend: %s has sent a message that this rank has yet to receive, so the "
                          "communicator stays active",
                          sender == TUTTI_NO_RANK ? "a rank on the network"
                                                  : tutti_oob_name(gpu->peers->oob, sender).text);
    return tutti_health_report(gpu->health);
}

static ncclResult_t carry_on(struct tutti_gpu *gpu) {
    tutti_staging_open_pools(&gpu->staging);
    return ncclSuccess;
}

static ncclResult_t detach(struct tutti_gpu *gpu) {
    struct tutti_gpu_suspension *suspension = &gpu->suspension;
    if (!suspension->is_detached)
        suspension->released_bytes = gpu->resources->device_bytes[true];
    suspension->is_detached = suspension->was_detached = true;
    add_setup_of_state(gpu, true);
    ncclResult_t result = run_setups(gpu);
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu)
        conn->own = conn->other = NULL;
    return result ? result : await_device(gpu, tutti_resources_detach);
}

static ncclResult_t release(struct tutti_gpu *gpu) {
    tutti_staging_deregister(gpu);
    return await_device(gpu, tutti_resources_release);
}

/* Every note is sent and taken whatever fails, so that none is left over for the next attempt. */
static ncclResult_t restore(struct tutti_gpu *gpu) {
    const struct tutti_gpu_connection *failed = NULL;
    struct tutti_suspend_note note;
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu) {
        note = (struct tutti_suspend_note){0};
        if (!(note.has_offer = tutti_gpu_connection_offer_anew(conn, &note.offer)))
            failed = conn;
        post_note(conn, &note);
    }
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu)
        if (take_note(conn, TUTTI_RESUME_MARK, &note) && note.has_offer &&
            !tutti_gpu_connection_attach_anew(conn, &note.offer))
            failed = conn;
    if (failed)
        return TUTTI_FAIL(ncclUnhandledCudaError,
                          "ncclCommResume: the GPU's connection with %s gets no memory, so the communicator stays "
                          "suspended: %s",
                          tutti_oob_name(gpu->peers->oob, failed->peer->rank).text,
                          failed->refusals[failed->transport].text);
    return tutti_resources_restore(gpu->resources);
}

/* Setups run newest first, so the rank stays broken until its connections are whole. */
static ncclResult_t restart(struct tutti_gpu *gpu) {
    ncclResult_t result = await_device(gpu, NULL);
    if (result || (result = tutti_relocations_apply(gpu)))
        return result;
    tutti_resources_end_moves(gpu->resources);
    tutti_staging_relocate(gpu);
    tutti_staging_open_pools(&gpu->staging);
    add_setup_of_state(gpu, false);
    FOR_EACH_CONNECTION_IN_HOST (conn, gpu)
        tutti_gpu_connection_add_setups(conn);
    if ((result = run_setups(gpu)))
        return result;
    gpu->suspension.is_detached = false;
    tutti_proxy_wake(gpu);
    return ncclSuccess;
}

ncclResult_t tutti_gpu_take_suspend_step(struct tutti_backend *backend, enum tutti_suspend_step step) {
    static ncclResult_t (*const steps[])(struct tutti_gpu *) = {
        [TUTTI_QUIESCE] = quiesce,   [TUTTI_CHECK_MESSAGES] = check_messages,
        [TUTTI_CARRY_ON] = carry_on, [TUTTI_DETACH] = detach,
        [TUTTI_RELEASE] = release,   [TUTTI_RESTORE] = restore,
        [TUTTI_RESTART] = restart};
    struct tutti_gpu *gpu = (struct tutti_gpu *)backend;
    return gpu->started ? TUTTI_ON_DEVICE(gpu->device.index, steps[step](gpu)) : ncclSuccess;
}

/* A replay that races with the end of a resume may show only afterwards. */
void tutti_gpu_watch_for_replay(struct tutti_gpu *gpu) {
    struct tutti_gpu_suspension *suspension = &gpu->suspension;
    if (!suspension->was_detached || !tutti_gpu_load(&gpu->kernel.status->gave_up))
        return;
    if (!suspension->gave_up_at)
        suspension->gave_up_at = tutti_now();
    if (suspension->is_detached || tutti_now() - suspension->gave_up_at > TIME_TO_REPORT)
        tutti_health_fail(gpu->health, ncclInvalidUsage,
                          "a graph was replayed while the communicator was suspended. Call ncclCommResume first");
}

uint64_t tutti_gpu_count_memory(const struct tutti_backend *backend, bool releasable) {
    const struct tutti_gpu *gpu = (const struct tutti_gpu *)backend;
    if (!gpu->started)
        return 0;
    return releasable && gpu->suspension.is_detached ? gpu->suspension.released_bytes
                                                     : gpu->resources->device_bytes[releasable];
}
