#include "tools/tutti/perf_control.h"

#include <tutti.h>

ncclResult_t join_launcher(ncclComm_t *control, bool host_only) {
    tuttiOptions_t options = TUTTI_OPTIONS_INITIALIZER;
    options.hostOnly = host_only;
    return tuttiCommInitFromEnvOptions(control, &options);
}

static ncclResult_t agree_on_id(ncclComm_t world, int *process, int *processes, ncclUniqueId *id) {
    ncclResult_t result = ncclCommUserRank(world, process) ?: ncclCommCount(world, processes);
    if (!result && *process == 0)
        result = ncclGetUniqueId(id);
    return result ?: ncclBroadcast(id, id, sizeof *id, ncclUint8, 0, world, NULL);
}

static ncclResult_t join_by_id(ncclComm_t *controls, int count, int process, int processes, const ncclUniqueId *id) {
    tuttiOptions_t options = TUTTI_OPTIONS_INITIALIZER;
    options.hostOnly = 1;
    ncclResult_t result = ncclGroupStart();
    for (int i = 0; i < count && !result; i++)
        result = tuttiCommInitRank(&controls[i], processes * count, *id, process * count + i, &options);
    ncclResult_t ending = ncclGroupEnd();
    return result ?: ending;
}

ncclResult_t join_threads(ncclComm_t *controls, int count) {
    ncclComm_t world = NULL;
    ncclUniqueId id = {""};
    int process = 0, processes = 0;
    ncclResult_t result = join_launcher(&world, true) ?: agree_on_id(world, &process, &processes, &id);
    if (!result)
        result = join_by_id(controls, count, process, processes, &id);
    ncclResult_t ending = leave_control(world, result != ncclSuccess);
    return result ?: ending;
}

ncclResult_t leave_control(ncclComm_t control, bool failed) {
    return control ? (failed ? ncclCommAbort : ncclCommDestroy)(control) : ncclSuccess;
}

ncclResult_t wait_for_all(ncclComm_t control) {
    uint8_t nothing = 0;
    return ncclAllReduce(&nothing, &nothing, 1, ncclUint8, ncclMax, control, NULL);
}

/* Gathering moves bytes only, so the library's kernels have no part in the verdict. */
ncclResult_t share(ncclComm_t control, const void *own, void *all, size_t bytes) {
    return ncclAllGather(own, all, bytes, ncclUint8, control, NULL);
}
