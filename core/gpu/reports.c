/* The proxy reads here what kernels report about their connections. */
#include "core/gpu/gpu.h"

static struct tutti_signature read_signature(const uint64_t *words) {
    struct tutti_signature signature;
    memcpy(&signature, (uint64_t[]){tutti_gpu_load(&words[0]), tutti_gpu_load(&words[1])}, sizeof signature);
    return signature;
}

static void fail_for(struct tutti_gpu *gpu, int rank, const struct tutti_gpu_watch *watch, uint64_t failure) {
    struct tutti_signature own = read_signature(watch->own), heard = read_signature(watch->heard);
    if (failure == TUTTI_GPU_MISMATCH) {
        gpu->peers->report_mismatch(gpu->peers, rank, &own, &heard);
    } else if (failure == TUTTI_GPU_REMAPPED) {
        tutti_health_fail(gpu->health, ncclInvalidUsage,
                          "%s has other data in its send buffer than this rank reads there, in %s. The buffer was "
                          "written during the call, or was mapped anew after it had been registered or captured. "
                          "NCCL_GRAPH_REGISTER=0 copies a graph's buffers",
                          tutti_oob_name(gpu->peers->oob, rank).text, tutti_call_describe(gpu->peers->oob, &own).text);
    } else {
        tutti_peers_await_cause(gpu->peers, rank);
        tutti_health_fail(gpu->health, ncclRemoteError, "%s gave up while its data was being read, in %s",
                          tutti_oob_name(gpu->peers->oob, rank).text, tutti_call_describe(gpu->peers->oob, &own).text);
    }
}

/* A peer says goodbye once its kernels have ended. A kernel that has kept polling since then will find nothing more. */
static bool has_peer_closed(const struct tutti_gpu_connection *conn, struct tutti_gpu_wait *wait, uint64_t reports) {
    enum { REPORTS_TO_BE_SURE = 8 };
    if (!conn->peer->has_left)
        return false;
    if (!wait->reports_at_goodbye || reports < wait->reports_at_goodbye)
        wait->reports_at_goodbye = reports;
    return reports > wait->reports_at_goodbye + REPORTS_TO_BE_SURE;
}

void tutti_gpu_add_long_wait(struct tutti_waits *waits, struct tutti_call_entry entry, int64_t since) {
    if (tutti_now() - since < TUTTI_LONG_WAIT) {
        waits->has_brief = true;
        return;
    }
    for (int i = 0; i < tutti_waits_listed(waits); i++)
        if (waits->entries[i].peer == entry.peer && waits->entries[i].sends == entry.sends)
            return;
    if (!waits->count || since < waits->since)
        waits->since = since;
    tutti_waits_add(waits, entry);
}

static void read_watch(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, uint32_t index, bool stopped,
                       struct tutti_waits *waits) {
    const struct tutti_gpu_watch *watch = &conn->watches[index];
    struct tutti_gpu_wait *wait = &conn->waits[index / 2][index % 2];
    const uint64_t reports = tutti_gpu_load(&watch->reports), failure = stopped ? tutti_gpu_load(&watch->failure) : 0;
    int rank = conn->peer->rank;
    if (failure) {
        fail_for(gpu, rank, watch, failure);
        return;
    }
    bool waiting = reports > 0;
    uint64_t frame = tutti_gpu_load(&watch->frame);
    struct tutti_signature call = read_signature(watch->own);
    /* A report may be read while it changes, so it counts only when it has stayed the same. */
    if (!waiting || !wait->since || frame != wait->frame || !tutti_signatures_match(&call, &wait->call)) {
        waits->has_brief |= waiting;
        wait->call = call;
        wait->since = waiting ? tutti_now() : 0;
        wait->frame = frame;
        wait->reports_at_goodbye = 0;
    } else if (has_peer_closed(conn, wait, reports)) {
        tutti_peer_fail_for_leaving(conn->peer, &call);
    } else {
        tutti_gpu_add_long_wait(waits, (struct tutti_call_entry){tutti_signature_of_call(call), rank, index % 2},
                                wait->since);
    }
}

/* Over the network, the proxy has the waits itself. */
static void read_connection(struct tutti_gpu *gpu, struct tutti_gpu_connection *conn, bool stopped,
                            struct tutti_waits *waits) {
    for (uint32_t index = 0; index < 2 * conn->channels && !tutti_health_result(gpu->health); index++)
        read_watch(gpu, conn, index, stopped, waits);
    for (int sends = 0; sends < 2 && conn->network; sends++) {
        const struct tutti_gpu_wait *wait = &conn->network->waits[sends];
        if (wait->since)
            tutti_gpu_add_long_wait(
                waits, (struct tutti_call_entry){tutti_signature_of_call(wait->call), conn->peer->rank, sends},
                wait->since);
    }
}

int64_t tutti_gpu_read_reports(struct tutti_gpu *gpu) {
    struct tutti_waits waits = {0};
    bool stopped = tutti_gpu_load(&gpu->kernel.status->stop);
    for (int i = 0, count = gpu->connections.open_count; i < count; i++)
        read_connection(gpu, gpu->connections.open[i], stopped, &waits);
    if (gpu->one_sided)
        tutti_mailboxes_read_reports(gpu->one_sided, stopped, &waits);
    if (stopped)
        tutti_health_fail(gpu->health, ncclInternalError, "a kernel gave up, and did not say why");
    tutti_gpu_watch_for_replay(gpu);
    tutti_context_set_waits(gpu->backend.context, TUTTI_DEVICE, &waits);
    return waits.count ? waits.since : TUTTI_NEVER;
}
