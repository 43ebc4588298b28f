#include "core/api/export.h"
#include "core/comm/comm.h"
#include "core/gpu/gpu.h"

#include <tutti.h>

/* It does not report the failure, since that would let a held stream go on. */
ncclResult_t tuttiCommTestGpu(ncclComm_t comm) {
    ncclResult_t result = tutti_comm_keep_open(comm, "tuttiCommTestGpu");
    if (result)
        return result;
    if (tutti_gpu_has_unfinished_work(comm->executor.gpu)) {
        tutti_gpu_heed(comm->executor.gpu);
        result = tutti_health_result(&comm->health);
        if (result)
            tutti_set_last_error(comm->health.message);
        else
            result = ncclInProgress;
    }
    tutti_comm_allow_close(comm);
    return result;
}
