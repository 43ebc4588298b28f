/* The calls that join a launcher's job. They are not in init.c, so that only their callers link launcher/. */
#include "core/api/api.h"
#include "core/launcher/job.h"
#include "core/ras/ras.h"

ncclResult_t tuttiCommInitFromEnvOptions(ncclComm_t *comm, const tuttiOptions_t *options) {
    struct tutti_options checked = tutti_default_options(&tutti_ras);
    ncclResult_t result = tutti_check_pointer(comm, "tuttiCommInitFromEnv", "comm");
    if (result)
        return result;
    *comm = NULL;
    return (result = tutti_options_read_own(options, &checked)) ? result : tutti_job_join(&checked, comm);
}

ncclResult_t tuttiCommInitFromEnv(ncclComm_t *comm) {
    return tuttiCommInitFromEnvOptions(comm, NULL);
}
