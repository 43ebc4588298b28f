#include "tests/support/gpu.h"

#include "core/comm/comm.h"
#include "core/gpu/gpu.h"

bool kernel_gave_up(ncclComm_t comm) {
    return tutti_gpu_load(&((const struct tutti_gpu *)comm->gpu)->kernel.status->gave_up);
}
