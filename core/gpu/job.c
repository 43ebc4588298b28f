#include "core/gpu/gpu.h"

/* A kernel has at most this many frames under way in a round of a collective that only sends or only receives. */
enum { WIDEST_ONE_WAY_ROUND = TUTTI_GPU_MAX_WIDTH };

struct tutti_run *tutti_job_add_run(struct tutti_gpu *gpu, size_t flow_count) {
    struct tutti_job *job = gpu->program.job ? gpu->program.job : (gpu->program.job = calloc(1, sizeof *job));
    if (!job || !TUTTI_RESERVE(job->runs, job->run_capacity, job->run_count + 1) ||
        !TUTTI_RESERVE(job->flows, job->flow_capacity, job->flow_count + flow_count + 1))
        return NULL;
    /* NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): room for at least one has been reserved */
    memset(job->flows + job->flow_count, 0, flow_count * sizeof *job->flows);
    job->runs[job->run_count] = (struct tutti_run){(uint32_t)job->flow_count, .flow_count = (uint32_t)flow_count};
    job->flow_count += flow_count;
    return &job->runs[job->run_count++];
}

struct tutti_flow *tutti_job_add_flow(struct tutti_gpu *gpu, struct tutti_flow flow) {
    struct tutti_job *job = gpu->program.job;
    struct tutti_run *run = &job->runs[job->run_count - 1];
    const bool is_one_way = tutti_has_root(flow.signature.collective) && flow.signature.algorithm == TUTTI_DIRECT;
    if (!TUTTI_RESERVE(job->flows, job->flow_capacity, job->flow_count + 1))
        return NULL;
    if (!is_one_way || run->counted_flows[tutti_flow_on_device(&flow)]++ < WIDEST_ONE_WAY_ROUND) {
        job->round_bytes[tutti_flow_on_device(&flow)][flow.sends] +=
            tutti_ring_space(tutti_min(flow.bytes, (size_t)flow.frame_bytes * run->channels));
        job->round_pieces += (run->channels - 1) / run->piece_channels + 1;
    }
    run->flow_count++;
    job->flows[job->flow_count] = flow;
    return &job->flows[job->flow_count++];
}

void tutti_job_end_round(struct tutti_job *job) {
    if (!job || !job->round_pieces)
        return;
    job->flows[job->flow_count - 1].ends_round = true;
    job->is_past_first_sends = true;
    job->widest_round = tutti_max(job->widest_round, job->round_pieces);
    for (int i = 0; i < 4; i++)
        job->ring_bytes[i / 2][i % 2] = tutti_max(job->ring_bytes[i / 2][i % 2], job->round_bytes[i / 2][i % 2]);
    memset(job->round_bytes, 0, sizeof job->round_bytes);
    job->round_pieces = 0;
}

/* A ring holds two rounds: the one that the kernel is in, and the one that the network is in. See is_pipelined too. */
static ncclResult_t provide_rings(struct tutti_gpu *gpu, struct tutti_job *job) {
    for (int i = 0; i < 4; i++) {
        const bool on_device = i / 2, sends = i % 2;
        const size_t bytes = (job->is_pipelined ? 4 : 2) * job->ring_bytes[on_device][sends];
        ncclResult_t result = job->collective_count && (bytes || !on_device)
                                  ? tutti_staging_grow_ring(gpu, on_device, sends, bytes)
                                  : ncclSuccess;
        if (result)
            return on_device ? tutti_staging_lack_gpu_memory(bytes) : result;
        job->rings[on_device][sends] = gpu->staging.rings[on_device][sends];
    }
    return gpu->staging.handoffs || !job->collective_count
               ? ncclSuccess
               : tutti_resources_allocate(gpu->resources, TUTTI_PINNED_RESOURCE,
                                          sizeof(struct tutti_gpu_handoff[TUTTI_GPU_HANDOFFS]) * gpu->kernel.channels,
                                          &gpu->staging.handoffs);
}

ncclResult_t tutti_job_submit(struct tutti_gpu *gpu, hipGraph_t graph, bool is_isolated) {
    struct tutti_job *job = gpu->program.job;
    size_t queues[2] = {0};
    for (const struct tutti_run *run = job->runs; run < job->runs + job->run_count; run++) {
        bool has_slots = false;
        for (struct tutti_flow *flow = &job->flows[run->first_flow];
             flow < &job->flows[run->first_flow + run->flow_count]; flow++) {
            if (flow->address && tutti_flow_on_device(flow) && (is_isolated || !run->passes))
                flow->memory = tutti_staging_find_buffer(gpu, flow->address, flow->bytes);
            queues[tutti_flow_on_device(flow)] += !run->passes && flow->is_bulk && !has_slots;
            has_slots |= flow->is_bulk;
        }
    }
    ncclResult_t result = provide_rings(gpu, job);
    for (int on_device = 0; on_device < 2 && !result; on_device++)
        result = tutti_staging_add_queues(gpu, on_device, queues[on_device]);
    if (result)
        return result;
    job->is_captured = graph;
    job->watch = graph ? tutti_graph_watch_create(graph) : NULL;
    gpu->program.job = NULL;
    tutti_proxy_add_job(gpu, job);
    return ncclSuccess;
}

void tutti_job_retire(struct tutti_gpu *gpu, struct tutti_job *job) {
    for (size_t i = 0; i < job->flow_count; i++) {
        tutti_net_memory_release(gpu->peers->registry, job->flows[i].memory);
        job->flows[i].memory = NULL;
    }
    tutti_graph_watch_free(job->watch);
    job->watch = NULL;
    job->is_retired = true;
}

void tutti_job_free(struct tutti_gpu *gpu, struct tutti_job *job) {
    tutti_job_retire(gpu, job);
    free(job->flows);
    free(job->runs);
    free(job);
}
