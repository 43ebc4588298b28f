#include "core/backend/profile.h"

#include "core/plan/cost.h"

/* A plugin that wants an event gets its ancestors too. */
enum {
    BELOW_TASK = TUTTI_EVENT_KERNEL_CH | TUTTI_EVENTS_OF_NETWORK,
    BELOW_GROUP = TUTTI_EVENT_COLL | TUTTI_EVENT_P2P | BELOW_TASK,
};

static const char *name_type(ncclDataType_t type) {
    static const char *const names[ncclNumTypes] = {"ncclInt8",    "ncclUint8",    "ncclInt32",      "ncclUint32",
                                                    "ncclInt64",   "ncclUint64",   "ncclFloat16",    "ncclFloat32",
                                                    "ncclFloat64", "ncclBfloat16", "ncclFloat8e4m3", "ncclFloat8e5m2"};
    return names[type];
}

static const char *name_function(const struct tutti_operation *operation) {
    const enum tutti_collective collective = operation->call.collective;
    return collective == TUTTI_SEND_RECV      ? (operation->sends ? "Send" : "Recv")
           : collective == TUTTI_ALL_TO_ALL   ? "AlltoAll"
           : collective == TUTTI_ALL_TO_ALL_V ? "AlltoAllv"
                                              : tutti_collective_names[collective];
}

/* An all-to-all-v counts all that it sends. */
static size_t count_elements(const struct tutti_operation *operation) {
    size_t count = 0;
    if (operation->call.collective != TUTTI_ALL_TO_ALL_V)
        return operation->call.count;
    for (int rank = 0; rank < operation->backend->plans.topology.nranks; rank++)
        count += operation->call.sent.counts[rank];
    return count;
}

static struct tutti_event describe_api_call(const struct tutti_operation *operation, bool is_captured) {
    const char *function = name_function(operation), *type = name_type(tutti_given_type(operation));
    const size_t count = count_elements(operation) >> tutti_type_log2((ncclDataType_t)operation->given_type);
    if (!tutti_is_collective(operation))
        return (struct tutti_event){
            .type = TUTTI_EVENT_P2P_API,
            .p2p_api = {function, count, type, operation->stream, is_captured, operation->profiler_tag}};
    return (struct tutti_event){.type = TUTTI_EVENT_COLL_API,
                                .coll_api = {function, count, type, operation->call.root, operation->stream,
                                             is_captured, operation->profiler_tag}};
}

/* A call that only moves data counts bytes here, as NCCL's all-gather does. */
static struct tutti_event describe_task(const struct tutti_operation *operation) {
    const struct tutti_call *call = &operation->call;
    const struct tutti_plan_cache *plans = &operation->backend->plans;
    const char *function = name_function(operation), *type = name_type(call->type);
    const size_t count = count_elements(operation);
    if (!tutti_is_collective(operation))
        return (struct tutti_event){.type = TUTTI_EVENT_P2P,
                                    .p2p = {function, operation->sends ? operation->input : operation->output, type,
                                            count, operation->peer, 1, .tag = operation->profiler_tag}};
    return (struct tutti_event){
        .type = TUTTI_EVENT_COLL,
        .coll = {0, function, operation->input, operation->output, count, call->root, type, 1,
                 .algorithm = tutti_algorithm_names[tutti_plan_choose(call, &plans->topology, &plans->policy)],
                 .protocol = "HOST", .kernel_variant = "", .tag = operation->profiler_tag}};
}

static bool wants_task(const struct tutti_call_profile *call) {
    return call->mask & ((int)call->task.type | BELOW_TASK);
}

bool tutti_profile_wants_schedule(const struct tutti_call_profile *call) {
    return call->mask & (TUTTI_EVENT_GROUP | BELOW_GROUP);
}

void tutti_profile_make(struct tutti_call_profile *call, struct tutti_batch *batch, struct tutti_operation *operation,
                        int depth, bool is_captured) {
    struct tutti_profiler *profiler = operation->backend->context->profiler;
    struct tutti_group_profile *group = &batch->profile;
    const int mask = tutti_profiler_mask(profiler);
    if (!group->profiler && mask) {
        group->profiler = profiler;
        group->handle = tutti_profiler_start_event(
            profiler, (struct tutti_event){.type = TUTTI_EVENT_GROUP_API, .group_api = {is_captured, depth}});
        tutti_profiler_record_state(profiler, group->handle, TUTTI_GROUP_START_API_STOP, 0);
    }
    const bool is_same_plugin = group->profiler && group->profiler->table == profiler->table;
    *call = (struct tutti_call_profile){.profiler = profiler,
                                        .mask = mask,
                                        .collective = operation->call.collective,
                                        .on_gpu = operation->on_gpu,
                                        .task = describe_task(operation),
                                        .group_api_handle = is_same_plugin ? group->handle : NULL};
    operation->profile = call;
    struct tutti_event api_call = describe_api_call(operation, is_captured);
    api_call.parent = call->group_api_handle;
    if (call->mask & (int)api_call.type || wants_task(call))
        call->task.parent = tutti_profiler_start_event(profiler, api_call);
    tutti_profiler_stop_event(profiler, call->task.parent);
}

static void note_group_end(struct tutti_group_profile *group) {
    if (!group->is_ending)
        tutti_profiler_record_state(group->profiler, group->handle, TUTTI_GROUP_END_API_START, 0);
    group->is_ending = true;
}

void tutti_profile_leave_group(struct tutti_batch *batch) {
    note_group_end(&batch->profile);
    tutti_profiler_stop_event(batch->profile.profiler, batch->profile.handle);
    batch->profile = (struct tutti_group_profile){0};
}

/* Every collective takes a number, so that ranks agree on them even if their plugins look at different times. */
static void start_task(struct tutti_call_profile *call, void *group) {
    if (call->collective == TUTTI_SEND_RECV) {
        call->task.p2p.group = group;
    } else {
        call->task.coll.group = group;
        call->task.coll.sequence = call->profiler->sequences[call->on_gpu][call->collective]++;
    }
    call->task_handle = wants_task(call) ? tutti_profiler_start_event(call->profiler, call->task) : NULL;
}

/* Each run of one communicator's calls gets a Group. */
void tutti_profile_schedule(struct tutti_call_profile *first) {
    while (first) {
        const struct tutti_profiler *profiler = first->profiler;
        struct tutti_call_profile *end = first;
        bool is_wanted = false;
        for (; end && end->profiler == profiler; end = end->next)
            is_wanted |= tutti_profile_wants_schedule(end);
        void *group =
            is_wanted ? tutti_profiler_start_event(profiler, (struct tutti_event){.type = TUTTI_EVENT_GROUP}) : NULL;
        for (struct tutti_call_profile *call = first; call != end; call = call->next)
            start_task(call, group);
        for (; first != end; first = first->next)
            tutti_profiler_stop_event(profiler, first->task_handle);
        tutti_profiler_stop_event(profiler, group);
    }
}

void tutti_profile_begin_run(struct tutti_call_profile *call, uint64_t clock) {
    call->is_running = true;
    if (call->mask & TUTTI_EVENT_KERNEL_CH)
        call->kernel_handle = tutti_profiler_start_event(
            call->profiler,
            (struct tutti_event){.type = TUTTI_EVENT_KERNEL_CH, .parent = call->task_handle, .kernel_ch.clock = clock});
}

void tutti_profile_end_run(struct tutti_call_profile *call, uint64_t clock) {
    if (clock)
        tutti_profiler_record_state(call->profiler, call->kernel_handle, TUTTI_KERNEL_CH_STOP, clock);
    tutti_profiler_stop_event(call->profiler, call->kernel_handle);
    call->kernel_handle = NULL;
    call->is_running = false;
}

/* Of a rank's send to itself and its receive, one does the copy. The other never runs, and so has no channel. */
void tutti_profile_begin_batch(struct tutti_batch *batch) {
    struct tutti_call_profile *first = NULL, **end = &first;
    note_group_end(&batch->profile);
    TUTTI_FOR_EACH (operation, &batch->operations, in_batch) {
        if (!operation->profile || (operation->on_gpu && !operation->finished))
            continue;
        if (operation->finished)
            operation->profile->task.p2p.channels = 0;
        *end = operation->profile;
        end = &operation->profile->next;
    }
    tutti_profile_schedule(first);
}

void tutti_profile_end_batch(const struct tutti_batch *batch) {
    TUTTI_FOR_EACH (operation, &batch->operations, in_batch)
        if (operation->profile)
            tutti_profile_end_run(operation->profile, 0);
}

static uint64_t read_host_clock(const struct tutti_call_profile *call) {
    return (uint64_t)(tutti_real_time() / call->profiler->host_tick);
}

static const struct tutti_backend_table *enter(struct tutti_operation *operation) {
    struct tutti_call_profile *call = operation->profile;
    if (call && !call->is_running)
        tutti_profile_begin_run(call, read_host_clock(call));
    return ((const struct tutti_timed_table *)operation->backend->table)->inner;
}

static void leave(struct tutti_operation *operation, bool has_ended) {
    if (operation->profile && has_ended)
        tutti_profile_end_run(operation->profile, read_host_clock(operation->profile));
}

static bool try_at_once(struct tutti_operation *operation) {
    const bool has_ended = enter(operation)->try_at_once(operation);
    leave(operation, has_ended);
    return has_ended;
}

static enum tutti_progress advance(struct tutti_operation *operation) {
    const enum tutti_progress progress = enter(operation)->advance(operation);
    leave(operation, operation->finished && progress != TUTTI_FAILED);
    return progress;
}

void tutti_profile_time_backend(struct tutti_backend *backend, struct tutti_timed_table *timed) {
    *timed = (struct tutti_timed_table){*backend->table, backend->table};
    timed->table.try_at_once = try_at_once;
    timed->table.advance = advance;
    backend->table = &timed->table;
}
