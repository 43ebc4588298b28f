#include "tools/tutti/perf_worker.h"

#include "core/util/system.h"
#include "tools/tutti/perf_control.h"
#include "tools/tutti/perf_library.h"

#include <stdlib.h>
#include <string.h>

/* The workers of one color. */
struct group {
    int leader; /* the first */
    int number, count;
};

/* What each worker tells all others at the start. */
struct introduction {
    struct host_name host;
    ncclUniqueId id; /* from a group's leader */
    int group_ranks;
};

static bool calls_use_control(const struct worker *worker) {
    const struct perf_options *options = worker->options;
    return options->threads * options->ranks_per_thread == 1 && !library.is_loaded && !worker->variables->split &&
           options->cta_policy == PERF_UNSET;
}

static struct group find_group(const struct worker *worker) {
    int threads = worker->options->threads;
    unsigned long color = color_of(worker->variables, worker->number / threads);
    struct group group = {0};
    for (int other = worker->count - 1; other >= 0; other--) {
        if (color_of(worker->variables, other / threads) != color)
            continue;
        group.leader = other;
        group.number += other < worker->number;
        group.count++;
    }
    return group;
}

static ncclResult_t introduce(struct worker *worker, struct group group, ncclUniqueId *id) {
    struct introduction own = {.group_ranks = group.count * worker->bench_count};
    struct introduction *all = calloc((size_t)worker->count, sizeof *all);
    worker->hosts = calloc((size_t)worker->count, sizeof *worker->hosts);
    ncclResult_t result = all && worker->hosts ? ncclSuccess : TUTTI_OUT_OF_MEMORY("the list of hosts");
    tutti_host_name(own.host.text, sizeof own.host.text);
    if (!result && group.leader == worker->number && !calls_use_control(worker))
        result = LIBRARY_CALL(ncclGetUniqueId, &own.id);
    if (!result)
        result = share(worker->control, &own, all, sizeof own);
    worker->smallest_group = own.group_ranks;
    for (int other = 0; other < worker->count && !result; other++) {
        memcpy(worker->hosts[other].text, all[other].host.text, sizeof own.host.text - 1);
        if (all[other].group_ranks < worker->smallest_group)
            worker->smallest_group = all[other].group_ranks;
    }
    if (!result)
        *id = all[group.leader].id;
    free(all);
    return result;
}

static ncclResult_t init_rank(struct bench *bench, const ncclUniqueId *id) {
    struct call *call = &bench->call;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.CTAPolicy = bench->options->cta_policy;
    if (config.CTAPolicy == PERF_UNSET)
        return LIBRARY_CALL(ncclCommInitRank, &call->comm, call->nranks, *id, call->rank);
    return LIBRARY_CALL(ncclCommInitRankConfig, &call->comm, call->nranks, *id, call->rank, &config);
}

static ncclResult_t init_ranks(struct worker *worker, const ncclUniqueId *id) {
    if (calls_use_control(worker)) {
        worker->benches->call.comm = worker->control;
        return ncclSuccess;
    }
    ncclResult_t result = begin_calls(worker->bench_count > 1);
    FOR_EACH_BENCH (bench, worker)
        result = result
                     ?: worker->options->on_gpu ? TUTTI_ON_DEVICE(bench->gpu.device.index, init_rank(bench, id))
                                                : init_rank(bench, id);
    return end_calls(worker->bench_count > 1, result);
}

static ncclResult_t register_all_buffers(struct worker *worker) {
    bool grouped = worker->options->registration == SYMMETRIC;
    ncclResult_t result = begin_calls(grouped);
    FOR_EACH_BENCH (bench, worker)
        result = result ?: register_buffers(bench);
    return end_calls(grouped, result);
}

static ncclResult_t open_benches(struct worker *worker) {
    worker->benches = calloc((size_t)worker->options->ranks_per_thread, sizeof *worker->benches);
    ncclResult_t result = worker->benches ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a thread's ranks");
    for (; worker->bench_count < worker->options->ranks_per_thread && !result; worker->bench_count++)
        result =
            open_bench(&worker->benches[worker->bench_count], worker->options, worker->first_gpu + worker->bench_count);
    return result;
}

ncclResult_t join_job(struct worker *worker) {
    ncclResult_t result = open_benches(worker);
    if (!result && !worker->control)
        result = join_launcher(&worker->control, !calls_use_control(worker));
    if (!result)
        result = ncclCommUserRank(worker->control, &worker->number) ?: ncclCommCount(worker->control, &worker->count);
    if (result)
        return result;
    struct group group = find_group(worker);
    for (int i = 0; i < worker->bench_count && !result; i++) {
        worker->benches[i].call.rank = group.number * worker->bench_count + i;
        worker->benches[i].call.nranks = group.count * worker->bench_count;
        result = equip_bench(&worker->benches[i]);
    }
    ncclUniqueId id;
    result = result ?: introduce(worker, group, &id) ?: init_ranks(worker, &id);
    return result || !worker->options->registration ? result : register_all_buffers(worker);
}

/* NCCL's communicator waits, as it ends, until the graphs that captured its calls are gone. */
static ncclResult_t leave_communicator(struct bench *bench, bool failed) {
    if (library.is_loaded)
        drop_graph(&bench->gpu);
    return failed ? LIBRARY_CALL(ncclCommAbort, bench->call.comm) : LIBRARY_CALL(ncclCommDestroy, bench->call.comm);
}

ncclResult_t leave_job(struct worker *worker, bool failed) {
    ncclResult_t result = leave_control(worker->control, failed);
    for (int i = 0; i < worker->bench_count && !calls_use_control(worker); i++)
        if (worker->benches[i].call.comm)
            result = leave_communicator(&worker->benches[i], failed) ?: result;
    while (worker->bench_count)
        close_bench(&worker->benches[--worker->bench_count]);
    free(worker->benches);
    free(worker->hosts);
    return result;
}
