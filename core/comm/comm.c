#include "core/comm/comm.h"

#include "core/bootstrap/fixed_rendezvous.h"
#include "core/bootstrap/names.h"
#include "core/bootstrap/peer_info.h"
#include "core/bootstrap/rpc.h"
#include "core/comm/profiling.h"
#include "core/gpu/backend.h"
#include "core/host/backend.h"
#include "core/topo/cpus.h"
#include "core/transport/credit.h"
#include "core/transport/plugin/folders.h"

#include <unistd.h>

static void announce_version(const struct tutti_settings *settings) {
    static atomic_bool announced;
    if (settings->debug != NCCL_LOG_WARN && !atomic_exchange(&announced, true))
        tutti_log(NCCL_LOG_VERSION, "Tutti " TUTTI_VERSION ", with the API of RCCL %d.%d.%d, built for %s", NCCL_MAJOR,
                  NCCL_MINOR, NCCL_PATCH, tutti_prefix());
}

/* A plugin's init may set environment variables for the library, so the settings are loaded again after it. */
static ncclResult_t start_network(ncclComm_t comm) {
    struct tutti_network_request request = {&comm->settings, *comm->options.net_name ? comm->options.net_name : NULL,
                                            comm->id, comm->options.traffic_class};
    ncclResult_t result = tutti_settings_load(&comm->settings);
    if (result)
        return result;
    announce_version(&comm->settings);
    result = tutti_network_choose(&request, &comm->network);
    tutti_settings_free(&comm->settings);
    return result ? result : tutti_settings_load(&comm->settings);
}

static void learn_topology(void *owner) {
    ncclComm_t comm = owner;
    const struct tutti_peer_info *infos = comm->control.oob.peer_infos, *own = &infos[comm->rank];
    const struct tutti_hosts *hosts = &comm->topology.hosts;
    if (!tutti_topology_build(&comm->topology, infos, comm->nranks, &comm->settings, false) ||
        (comm->gpu && !tutti_topology_build(&comm->gpu_topology, infos, comm->nranks, &comm->settings, true))) {
        tutti_health_fail(&comm->health, ncclSystemError, "out of memory for the topology of %d ranks", comm->nranks);
        return;
    }
    comm->context.oversubscribed |= tutti_ranks_per_cpu(infos, comm->nranks, comm->rank) > 1;
    for (int rank = 0; rank < comm->nranks; rank++)
        comm->skips_empty_calls |= infos[rank].device != 0;
    tutti_plan_cache_init(&comm->host->plans, comm->rank, &comm->topology, &comm->settings);
    if (comm->gpu)
        tutti_plan_cache_init(&comm->gpu->plans, comm->rank, &comm->gpu_topology, &comm->settings);
    tutti_log(NCCL_LOG_INFO,
              "rank %d is local rank %d on host %d of %d, with %d%s CPUs (NUMA node %d, cache %d, rails %#x)",
              comm->rank, hosts->local_index[comm->rank], hosts->host_of[comm->rank], hosts->count,
              tutti_cpus_count(own), comm->context.oversubscribed ? " oversubscribed" : "", own->numa_node, own->cache,
              (comm->gpu ? &comm->gpu_topology : &comm->topology)->rails.devices[comm->rank]);
}

static int64_t try_to_flush_trace(void *context) {
    tutti_trace_flush(((struct tutti_context *)context)->trace, true);
    return TUTTI_NEVER;
}

static void flush_trace(void *context, enum tutti_leave how) {
    tutti_trace_flush(((struct tutti_context *)context)->trace, false);
}

static ncclResult_t equip(ncclComm_t comm, int device) {
    static const struct tutti_service topology_service = {.on_peer_infos = learn_topology};
    static const struct tutti_service trace_service = {.advance = try_to_flush_trace, .on_leave = flush_trace};
    struct tutti_comm_name name = {0};
    memcpy(name.given, comm->options.comm_name, sizeof name.given);
    tutti_health_init(&comm->health);
    tutti_health_set_name(&comm->health, &name);
    comm->peers = (struct tutti_peers){&comm->control.oob, &comm->settings,       &comm->network,
                                       &comm->registry,    &comm->topology.hosts, .first_dead = TUTTI_NO_RANK};
    comm->context = (struct tutti_context){&comm->peers, &comm->health, &comm->settings, .control = &comm->control};
    tutti_host_queue_init(&comm->queue, &comm->context);
    tutti_control_add_service(&comm->control, &topology_service, comm);
    if (comm->settings.trace)
        tutti_control_add_service(&comm->control, &trace_service, &comm->context);
    tutti_control_add_service(&comm->control, &tutti_peers_service, &comm->peers);
    tutti_control_add_service(&comm->control, &tutti_credit_service, &comm->peers);
    ncclResult_t result = tutti_host_backend.create(&comm->context, -1, 0, &comm->host);
    if (!result)
        result = tutti_comm_load_profiler(comm);
    if (!result)
        result = comm->options.ras->attach(comm);
    if (!result)
        result = tutti_gpu_backend.create(&comm->context, device, comm->options.max_ctas, &comm->gpu);
    return result ? result
                  : tutti_rma_create(&comm->context, comm->options.rma_contexts, comm->options.rma_signals, comm->gpu,
                                     tutti_gpu_rma, &comm->rma);
}

ncclResult_t tutti_comm_create(const struct tutti_options *options, uint64_t id, int device, ncclComm_t *created) {
    ncclComm_t comm = calloc(1, sizeof *comm);
    if (!comm)
        return TUTTI_OUT_OF_MEMORY("a communicator");
    comm->options = *options;
    comm->options.thread = options->thread ? options->thread : gettid();
    comm->id = id;
    comm->references = 1;
    comm->later_timeout = -1;
    ncclResult_t result = start_network(comm);
    if (!result) {
        tutti_options_override(options, &comm->settings);
        result = equip(comm, device);
    }
    if (result) {
        tutti_network_close(&comm->network);
        tutti_comm_unref(comm);
        return result;
    }
    if (comm->settings.blocking >= 0)
        comm->options.blocking = comm->settings.blocking;
    comm->magic = TUTTI_COMM_MAGIC;
    comm->device = comm->gpu ? comm->gpu->device : device;
    comm->fork_depth = tutti_fork_depth;
    *created = comm;
    return ncclSuccess;
}

static ncclResult_t open_control(ncclComm_t comm, const struct tutti_join_args *args) {
    struct tutti_contact contact;
    const struct tutti_address *towards = &args->rendezvous_list[tutti_join_own_root(args)].root.address;
    ncclResult_t result = args->address ? tutti_contact_beside(args->address, &contact)
                                        : tutti_contact_create(&comm->settings, towards, &contact);
    if (!result)
        result = tutti_control_open(&comm->control, &contact, comm->rank, comm->nranks, &comm->health);
    comm->control.oob.loop.host_timeout = tutti_network_host_timeout(&comm->network, &comm->settings);
    return result;
}

static ncclResult_t start_control(ncclComm_t comm, const struct tutti_join_args *args) {
    struct tutti_control *control = &comm->control;
    struct tutti_peer_info info;
    tutti_peer_info_fill(&info, &comm->settings, comm->network.name);
    tutti_cpus_read_affinity(&info);
    tutti_cpus_locate("/sys", &info);
    TUTTI_ON_GPU(comm, describe, &info);
    info.contact = control->oob.loop.contact;
    info.job_rank = comm->options.job_rank;
    info.has_parent = comm->options.has_parent;
    ncclResult_t result = tutti_peers_open(
        &comm->peers, (const struct tutti_topology *[]){&comm->topology, comm->gpu ? &comm->gpu_topology : NULL},
        &info);
    if (!result && comm->settings.trace)
        result = tutti_trace_open(comm->settings.trace, &control->oob, comm->id, &comm->context.trace);
    if (result)
        return result;
    tutti_log(NCCL_LOG_INFO, "rank %d of %d uses the network %s (%s) and the %s kernels", comm->rank, comm->nranks,
              comm->network.name, comm->network.origin, tutti_choose_cpu_kernels(&comm->settings)->name);
    tutti_join_begin(&control->join, &control->oob, &info, args, comm->settings.timeout);
    return tutti_control_start(control);
}

ncclResult_t tutti_comm_join(ncclComm_t comm, const struct tutti_join_args *args) {
    ncclResult_t result = tutti_context_acquire(&comm->context);
    if (result) {
        tutti_root_stop(args->root);
        return result;
    }
    comm->rank = args->rank;
    comm->nranks = args->nranks;
    comm->control.root = args->root;
    tutti_health_set_rank(&comm->health, comm->options.has_parent ? comm->options.job_rank : comm->rank);
    struct tutti_rendezvous rendezvous = *args->rendezvous_list;
    struct tutti_join_args hosted = *args;
    if (rendezvous.origin == TUTTI_FROM_COMM_ID && args->rank == 0) {
        result = tutti_rendezvous_host(&comm->settings, &rendezvous, &comm->control.root);
        hosted.rendezvous_list = &rendezvous;
        args = &hosted;
    }
    bool has_root = !result; /* otherwise the root at that address may be another job's */
    if (!result && !(result = open_control(comm, args)))
        result = start_control(comm, args);
    if (result)
        tutti_health_escalate(&comm->health, result);
    if (result && has_root)
        tutti_rpc_tell_root(&args->rendezvous_list[tutti_join_own_root(args)].root, tutti_health_rank(&comm->health),
                            result, tutti_last_error());
    tutti_context_release(&comm->context);
    return result;
}

ncclResult_t tutti_comm_set_names(ncclComm_t comm, const char *given, const int *job_ranks) {
    struct tutti_comm_name name = {0};
    ncclResult_t result =
        job_ranks ? tutti_job_ranks_set(comm->control.oob.peer_infos, comm->nranks, job_ranks) : ncclSuccess;
    if (!result && job_ranks)
        tutti_health_set_rank(&comm->health, job_ranks[comm->rank]);
    if (!result && given) {
        tutti_append(name.given, sizeof name.given, "%s", given);
        tutti_health_set_name(&comm->health, &name);
    }
    return result;
}

/* A background group ends for all its communicators at once, so that a program need poll only one. */
bool tutti_comm_is_pending(ncclComm_t comm) {
    if (!comm->pending)
        return false;
    tutti_lock(TUTTI_LOCK_PENDING);
    bool pending = comm->pending;
    tutti_unlock(TUTTI_LOCK_PENDING);
    return pending;
}

ncclResult_t tutti_comm_state(ncclComm_t comm) {
    TUTTI_ON_GPU(comm, collect_failure);
    /* A deferred call may still use the program's buffers after a failure. */
    if (tutti_deferral_is_running(&comm->deferral))
        return ncclInProgress;
    bool ready = !tutti_comm_is_pending(comm) && comm->control.joined;
    ncclResult_t result = comm->revoked ? ncclSuccess : tutti_health_result(&comm->health);
    return result || ready ? result : ncclInProgress;
}

ncclResult_t tutti_comm_check_handle(ncclComm_t comm, const char *function) {
    if (!comm)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: the communicator is null", function);
    if (comm->magic != TUTTI_COMM_MAGIC)
        return TUTTI_FAIL(ncclInvalidArgument, "%s: %p is not a communicator, or has been destroyed", function,
                          (void *)comm);
    if (comm->fork_depth != tutti_fork_depth)
        return TUTTI_FAIL(ncclInvalidUsage, "%s: the communicator was made before a fork, and is the parent's",
                          function);
    return ncclSuccess;
}

void tutti_comm_fail_if_any_died(ncclComm_t comm) {
    if (comm->peers.first_dead != TUTTI_NO_RANK)
        tutti_departure_fail(&comm->peers, comm->peers.first_dead, TUTTI_DIED, NULL);
}

/* A program that has not polled may have used a host call's buffers too early, however long it has waited since. */
static inline ncclResult_t check_state(ncclComm_t comm, const char *function, bool may_be_suspended,
                                       bool is_collective) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result)
        return result;
    if (comm->death_reported)
        tutti_comm_fail_if_any_died(comm);
    if (tutti_deferral_is_running(&comm->deferral) ||
        (comm->deferral.needs_poll && !tutti_health_result(&comm->health))) {
        if (is_collective)
            tutti_comm_next_sequence(comm);
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: the communicator's last call returned ncclInProgress. Poll ncclCommGetAsyncError until "
                          "that call has ended",
                          function);
    }
    result = tutti_comm_state(comm);
    if (result == ncclInProgress)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: the communicator is not ready. End its group, or poll ncclCommGetAsyncError", function);
    if (result)
        return tutti_health_report(&comm->health);
    if (comm->finalized || comm->revoked)
        return TUTTI_FAIL(ncclInvalidUsage, "%s: the communicator has been %s", function,
                          comm->revoked ? "revoked" : "finalized");
    if (comm->suspended && !may_be_suspended)
        return TUTTI_FAIL(ncclInvalidUsage, "%s: the communicator is suspended. Call ncclCommResume first", function);
    return ncclSuccess;
}

ncclResult_t tutti_comm_check_alive(ncclComm_t comm, const char *function) {
    return check_state(comm, function, true, false);
}

ncclResult_t tutti_comm_check_ready(ncclComm_t comm, const char *function) {
    return check_state(comm, function, false, false);
}

ncclResult_t tutti_comm_check_collective(ncclComm_t comm, const char *function) {
    return check_state(comm, function, false, true);
}

ncclResult_t tutti_comm_keep_open(ncclComm_t comm, const char *function) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (!result && !comm->control.joined)
        result = tutti_comm_check_ready(comm, function);
    if (result || tutti_comm_try_keep_open(comm))
        return result;
    return TUTTI_FAIL(ncclInvalidUsage, "%s: another thread is ending the communicator", function);
}

bool tutti_comm_try_keep_open(ncclComm_t comm) {
    comm->keepers++;
    if (!comm->context.ended)
        return true;
    tutti_comm_allow_close(comm);
    return false;
}
