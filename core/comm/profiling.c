#include "core/comm/profiling.h"

#include "core/comm/submit.h"

ncclResult_t tutti_comm_load_profiler(ncclComm_t comm) {
    struct tutti_context *context = &comm->context;
    ncclResult_t result = tutti_profiler_load(&comm->settings, comm->network.plugin.table, &context->profiler);
    if (context->profiler)
        tutti_profile_time_backend(comm->host, &comm->timed_host_table);
    context->is_observed = context->profiler || comm->settings.trace;
    return result;
}

void tutti_comm_start_profiler(ncclComm_t comm) {
    struct tutti_profiler *profiler = comm->context.profiler;
    if (!profiler || profiler->state != TUTTI_PROFILER_LOADED || tutti_on_library_thread())
        return;
    const struct tutti_profiled_comm description = {&comm->settings,
                                                    comm->id,
                                                    *comm->options.comm_name ? comm->options.comm_name : NULL,
                                                    comm->topology.hosts.count,
                                                    comm->nranks,
                                                    comm->rank};
    if (comm->gpu && comm->gpu->table->start_profiler)
        comm->gpu->table->start_profiler(comm->gpu, &description);
    else
        tutti_profiler_start(profiler, &description, false);
}

/* As in NCCL, a one-sided call has no events, and nor has an empty call that does nothing. */
ncclResult_t tutti_group_profile_call(struct tutti_group *group, ncclComm_t comm, struct tutti_operation *operation) {
    tutti_comm_start_profiler(comm);
    if (operation->skipped || tutti_is_one_sided(operation->call.collective) ||
        comm->context.profiler->state != TUTTI_PROFILER_STARTED)
        return ncclSuccess;
    struct tutti_call_profile *call = tutti_group_allocate(group, sizeof *call);
    if (!call)
        return ncclSystemError;
    tutti_profile_make(call, &group->batch, operation, tutti_group_depth(),
                       operation->on_gpu && TUTTI_ON_GPU(comm, is_capturing, operation->stream));
    return ncclSuccess;
}
