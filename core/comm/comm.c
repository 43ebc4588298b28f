#include "core/comm/comm.h"

#include "core/bootstrap/fixed_rendezvous.h"
#include "core/bootstrap/peer_info.h"
#include "core/bootstrap/rpc.h"
#include "core/run/trace.h"
#include "core/transport/plugin/folders.h"
#include "core/util/backoff.h"

#include <search.h>
#include <stdlib.h>
#include <tutti.h>

static void announce_version(const struct tutti_settings *settings) {
    static atomic_bool announced;
    if (settings->debug != NCCL_LOG_WARN && !atomic_exchange(&announced, true))
        tutti_log(NCCL_LOG_VERSION, "Tutti " TUTTI_VERSION ", with the API of RCCL %d.%d.%d, built for %s", NCCL_MAJOR,
                  NCCL_MINOR, NCCL_PATCH, tutti_prefix());
}

/* A plugin's init may set variables for the library. All ranks must see them, also the first in its process. */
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

static ncclResult_t equip(ncclComm_t comm, int device) {
    tutti_health_init(&comm->health);
    tutti_registry_init(&comm->registry, &comm->network.plugin);
    comm->peers = (struct tutti_peers){.oob = &comm->control.oob,
                                       .settings = &comm->settings,
                                       .network = &comm->network,
                                       .registry = &comm->registry,
                                       .first_dead = TUTTI_NO_RANK};
    ncclResult_t result = tutti_executor_init(&comm->executor, &comm->peers, &comm->health, &comm->settings);
    tutti_control_init(&comm->control, &comm->executor, &comm->sequence, &comm->busy);
    comm->control.watchdog.times_gpu_calls =
        comm->options.timeout >= 0 || tutti_settings_find(&comm->settings, "TUTTI_TIMEOUT");
    return result ? result
                  : tutti_gpu_create(&comm->peers, &comm->health, device, comm->options.max_ctas, &comm->executor.gpu);
}

ncclResult_t tutti_comm_create(const struct tutti_options *options, uint64_t id, int device, ncclComm_t *created) {
    ncclComm_t comm = calloc(1, sizeof *comm);
    if (!comm)
        return TUTTI_OUT_OF_MEMORY("a communicator");
    comm->options = *options;
    comm->id = id;
    comm->queue = TUTTI_QUEUE_INITIALIZER;
    ncclResult_t result = start_network(comm);
    if (!result)
        tutti_options_override(options, &comm->settings);
    if (!result && (result = equip(comm, device)))
        tutti_settings_free(&comm->settings);
    if (result) {
        tutti_network_close(&comm->network);
        free(comm);
        return result;
    }
    if (comm->settings.blocking >= 0)
        comm->options.blocking = comm->settings.blocking;
    comm->magic = TUTTI_COMM_MAGIC;
    comm->device = comm->executor.gpu ? comm->executor.gpu->device.index : device;
    comm->fork_depth = tutti_fork_depth;
    comm->references = 1;
    *created = comm;
    return ncclSuccess;
}

static ncclResult_t open_oob(ncclComm_t comm, const struct tutti_join_args *args) {
    struct tutti_contact contact = {0};
    if (args->address) {
        contact.address = *args->address;
        contact.address.port = 0;
    }
    const struct tutti_address *towards = &args->rendezvous_list[tutti_join_own_root(args)].root.address;
    ncclResult_t result = args->address ? tutti_random(&contact.secret, sizeof contact.secret)
                                        : tutti_contact_create(&comm->settings, towards, &contact);
    if (!result)
        result = tutti_oob_open(&comm->control.oob, &contact, comm->rank, comm->nranks, &comm->health,
                                &tutti_control_handler, &comm->control);
    comm->has_oob = !result;
    comm->control.oob.loop.host_timeout = tutti_link_check_choose_timeout(&comm->peers);
    return result;
}

static ncclResult_t start_control(ncclComm_t comm, const struct tutti_join_args *args) {
    struct tutti_control *control = &comm->control;
    struct tutti_peer_info info;
    tutti_peer_info_fill(&info, &comm->settings, comm->network.name);
    if (comm->executor.gpu)
        tutti_gpu_fill_peer_info(comm->executor.gpu, &info);
    info.contact = control->oob.loop.contact;
    control->lost = calloc((size_t)comm->nranks, sizeof *control->lost);
    ncclResult_t result =
        control->lost ? tutti_peers_open(&comm->peers, &info) : TUTTI_OUT_OF_MEMORY("the list of ranks");
    if (!result && comm->settings.trace)
        result = tutti_trace_open(comm->settings.trace, &control->oob, comm->id, comm->options.comm_name,
                                  &comm->executor.trace);
    if (result)
        return result;
    tutti_log(NCCL_LOG_INFO, "rank %d of %d uses the network %s (%s) and the %s kernels", comm->rank, comm->nranks,
              comm->network.name, comm->network.origin, comm->executor.kernels->name);
    tutti_health_set_doorbell(&comm->health, control->oob.loop.doorbell);
    tutti_join_begin(&control->join, &control->oob, &info, args->rendezvous_list, args->rendezvous_count,
                     comm->settings.timeout, args->terms);
    return tutti_control_start(control);
}

ncclResult_t tutti_comm_join(ncclComm_t comm, const struct tutti_join_args *args) {
    ncclResult_t result = tutti_comm_acquire(comm);
    if (result) {
        tutti_root_stop(args->root);
        return result;
    }
    comm->rank = args->rank;
    comm->nranks = args->nranks;
    comm->control.root = args->root;
    tutti_health_set_rank(&comm->health, comm->rank, *comm->options.comm_name ? comm->options.comm_name : NULL);
    struct tutti_rendezvous rendezvous = *args->rendezvous_list;
    struct tutti_join_args hosted = *args;
    if (rendezvous.origin == TUTTI_FROM_COMM_ID && args->rank == 0) {
        result = tutti_rendezvous_host(&comm->settings, &rendezvous, &comm->control.root);
        hosted.rendezvous_list = &rendezvous;
        args = &hosted;
    }
    bool has_root = !result; /* or else another job's may be at that address */
    if (!result)
        result = open_oob(comm, args);
    if (!result)
        result = start_control(comm, args);
    if (result)
        tutti_health_escalate(&comm->health, result);
    if (result && has_root)
        tutti_rpc_tell_root(&args->rendezvous_list[tutti_join_own_root(args)].root, comm->rank, result,
                            tutti_last_error());
    tutti_comm_release(comm);
    return result;
}

/* A background group ends for all its communicators at once, so that a program need poll only one. */
static bool is_pending(ncclComm_t comm) {
    if (!comm->pending)
        return false;
    tutti_lock(TUTTI_LOCK_PENDING);
    bool pending = comm->pending;
    tutti_unlock(TUTTI_LOCK_PENDING);
    return pending;
}

ncclResult_t tutti_comm_state(ncclComm_t comm) {
    if (comm->executor.gpu)
        tutti_gpu_heed(comm->executor.gpu);
    bool ready = !is_pending(comm) && comm->control.joined;
    ncclResult_t result = comm->revoked ? ncclSuccess : tutti_health_result(&comm->health);
    return result || ready ? result : ncclInProgress;
}

/* A new communicator that has failed since its commit must not look like a failed shrink, or this rank would try again
 * on the old one while the others recover on the new. */
ncclResult_t tutti_comm_poll(ncclComm_t comm) {
    if (comm->outcome && is_pending(comm))
        return ncclInProgress;
    if (comm->outcome && atomic_exchange(&comm->outcome, TUTTI_OUTCOME_KNOWN) == TUTTI_COMMITTED && !comm->sequence &&
        !comm->peers.call_log.length && !comm->health.acknowledged)
        return ncclSuccess;
    ncclResult_t state = tutti_comm_state(comm);
    if (state && state != ncclInProgress)
        return tutti_health_report(&comm->health);
    return state || comm->revoked ? state : tutti_departures_report(&comm->control.departures);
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

ncclResult_t tutti_comm_check_ready(ncclComm_t comm, const char *function) {
    ncclResult_t result = tutti_comm_check_handle(comm, function);
    if (result)
        return result;
    if (comm->control.departures.reported)
        tutti_departures_escalate(&comm->control.departures);
    result = tutti_comm_state(comm);
    if (result == ncclInProgress)
        return TUTTI_FAIL(ncclInvalidArgument,
                          "%s: the communicator is not ready. End its group, or poll ncclCommGetAsyncError", function);
    if (result)
        return tutti_health_report(&comm->health);
    if (comm->finalized || comm->revoked)
        return TUTTI_FAIL(ncclInvalidUsage, "%s: the communicator has been %s", function,
                          comm->revoked ? "revoked" : "finalized");
    return ncclSuccess;
}

ncclResult_t tutti_comm_acquire(ncclComm_t comm) {
    bool was_busy = atomic_exchange_explicit(&comm->busy, true, memory_order_acquire);
    if (!tutti_health_result(&comm->health))
        return !was_busy     ? ncclSuccess
               : comm->ended ? TUTTI_FAIL(ncclRemoteError, "another thread has aborted the communicator")
                             : TUTTI_FAIL(ncclInvalidUsage, "two threads are using one communicator at once");
    ncclResult_t result = tutti_health_report(&comm->health);
    if (!was_busy)
        tutti_comm_release(comm);
    return result;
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
    comm->holders++;
    if (!comm->ended)
        return true;
    tutti_comm_allow_close(comm);
    return false;
}

void tutti_comm_allow_close(ncclComm_t comm) {
    comm->holders--;
}

/* Ends the calls on all ranks, at the program's wish. */
static void recall(ncclComm_t comm, const char *deed) {
    tutti_health_acknowledge(&comm->health);
    tutti_departures_escalate(&comm->control.departures);
    tutti_health_fail(&comm->health, ncclRemoteError, "%s", deed);
    comm->executor.recalled = true;
}

void tutti_comm_revoke(ncclComm_t comm) {
    struct tutti_backoff backoff = {0};
    recall(comm, "revoked the communicator");
    while (comm->busy && !comm->ended)
        tutti_backoff_wait(&backoff, true);
    comm->revoked = true;
}

/* The caller has set `busy`, and leaves it set. A group that still names the communicator finds it failed. */
static void close_comm(ncclComm_t comm) {
    struct tutti_control *control = &comm->control;
    struct tutti_backoff backoff = {0};
    comm->ended = true;
    while (comm->holders)
        tutti_backoff_wait(&backoff, true);
    comm->magic = 0;
    tutti_queue_stop(&comm->queue);
    struct tutti_gpu *gpu = comm->executor.gpu;
    if (gpu)
        tutti_gpu_halt(gpu);
    tutti_control_stop(control);
    tutti_health_set_doorbell(&comm->health, -1);
    if (control->aborts)
        recall(comm, "aborted the communicator");
    tutti_health_fail(&comm->health, ncclInvalidUsage, "the communicator was destroyed before its group ended");
    tutti_root_stop(control->root);
    tutti_root_stop(comm->invitation_root);
    tutti_peers_close(&comm->peers);
    tutti_trace_close(comm->executor.trace);
    comm->executor.trace = NULL;
    tutti_kvs_free(&control->kvs);
    if (comm->has_oob) {
        tutti_loop_close(&control->oob.loop);
        tutti_oob_free(&control->oob);
    }
    tutti_registry_clear(&comm->registry);
    tutti_network_close(&comm->network);
    comm->executor.gpu = NULL;
    if (gpu)
        tutti_gpu_free(gpu);
    tutti_executor_free(&comm->executor);
    tutti_comm_unref(comm);
}

/* The last chance to tell the program that a call which returned success did not do its work. A failure elsewhere,
 * after this rank's work was done, is not this rank's. */
static ncclResult_t report_unseen_failure(ncclComm_t comm) {
    bool is_affected = tutti_health_result(&comm->health) == ncclInvalidUsage || comm->queue.has_unseen_failure ||
                       tutti_gpu_has_unfinished_work(comm->executor.gpu);
    return is_affected && !comm->health.acknowledged ? tutti_health_report(&comm->health) : ncclSuccess;
}

static ncclResult_t destroy(ncclComm_t comm) {
    comm->holders++;
    tutti_queue_drain(&comm->queue);
    bool has_failed = comm->ended || tutti_comm_state(comm);
    ncclResult_t result = has_failed && !comm->ended ? report_unseen_failure(comm) : ncclSuccess;
    tutti_comm_allow_close(comm);
    if (has_failed) {
        tutti_comm_abort(comm);
        return result;
    }
    if (atomic_exchange(&comm->busy, true))
        return TUTTI_FAIL(ncclInvalidUsage,
                          "ncclCommDestroy: another thread has a call on the communicator. ncclCommAbort ends that");
    if (comm->executor.gpu)
        tutti_gpu_drain(comm->executor.gpu);
    result = report_unseen_failure(comm);
    /* Another thread may have ended that wait with an abort, and is then the one to close. */
    if (atomic_exchange(&comm->ended, true))
        tutti_comm_release(comm);
    else
        close_comm(comm);
    return result;
}

/* Another thread may abort it meanwhile, and give up the program's reference. */
ncclResult_t tutti_comm_destroy(ncclComm_t comm) {
    comm->references++;
    ncclResult_t result = destroy(comm);
    tutti_comm_unref(comm); /* NOLINT(clang-analyzer-unix.Malloc): it does not count references */
    return result;
}

/* With no call to end, an abort is a goodbye: the peers may yet finish theirs. */
void tutti_comm_abort(ncclComm_t comm) {
    struct tutti_backoff backoff = {0};
    if (atomic_exchange(&comm->ended, true))
        return;
    bool was_busy = atomic_exchange(&comm->busy, true);
    comm->control.aborts = true;
    if (was_busy || comm->left_peers_waiting || tutti_comm_state(comm) ||
        tutti_gpu_has_unfinished_work(comm->executor.gpu))
        recall(comm, "aborted the communicator");
    while (was_busy && atomic_exchange(&comm->busy, true))
        tutti_backoff_wait(&backoff, true);
    close_comm(comm);
}

void tutti_comm_unref(ncclComm_t comm) {
    if (--comm->references)
        return;
    tdestroy(comm->operators, free);
    tutti_settings_free(&comm->settings);
    free(comm->verdict);
    free(comm->shrinks_with);
    free(comm->shrink_terms);
    free(comm->control.lost);
    free(comm);
}
