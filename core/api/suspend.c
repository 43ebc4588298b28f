/* The calls that give a communicator's memory back, take it again, and say how much it is. */
#include "core/comm/suspend.h"
#include "core/api/api.h"

ncclResult_t pncclCommSuspend(ncclComm_t comm, int flags) {
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_comm_check_alive(comm, "ncclCommSuspend");
    /* As in NCCL, other flags ask for nothing. */
    return tutti_group_leave(result || !(flags & NCCL_SUSPEND_MEM) ? result : tutti_suspension_add(group, comm, true));
}
TUTTI_EXPORT(ncclCommSuspend);

ncclResult_t pncclCommResume(ncclComm_t comm) {
    struct tutti_group *group = tutti_group_enter();
    ncclResult_t result = tutti_comm_check_alive(comm, "ncclCommResume");
    return tutti_group_leave(result ? result : tutti_suspension_add(group, comm, false));
}
TUTTI_EXPORT(ncclCommResume);

static ncclResult_t read_statistic(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value) {
    const uint64_t releasable = TUTTI_ON_GPU(comm, count_memory, true),
                   lasting = TUTTI_ON_GPU(comm, count_memory, false);
    const uint64_t values[] = {[ncclStatGpuMemSuspend] = releasable,
                               [ncclStatGpuMemSuspended] = comm->suspended,
                               [ncclStatGpuMemPersist] = lasting,
                               [ncclStatGpuMemTotal] = releasable + lasting};
    if ((unsigned)stat >= TUTTI_LENGTH(values))
        return TUTTI_FAIL(ncclInvalidArgument, "ncclCommMemStats: stat %d is not one of 0 to %d", (int)stat,
                          ncclStatGpuMemTotal);
    *value = values[stat];
    return ncclSuccess;
}

ncclResult_t pncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value) {
    static const char function[] = "ncclCommMemStats";
    ncclResult_t result = tutti_check_pointer(value, function, "value");
    return result ? result : TUTTI_KEPT_OPEN(comm, function, read_statistic(comm, stat, value));
}
TUTTI_EXPORT(ncclCommMemStats);
