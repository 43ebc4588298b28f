/* Joining the job that a launcher describes in the environment. */
#include "core/api/export.h"
#include "core/api/init.h"
#include "core/launcher/meet.h"

#include <tutti.h>

static ncclResult_t join(struct tutti_settings *settings, const tuttiOptions_t *options, ncclComm_t *comm) {
    struct tutti_options checked = TUTTI_DEFAULT_OPTIONS;
    struct tutti_job job;
    ncclUniqueId id;
    ncclResult_t result = tutti_options_read_own(options, &checked);
    if (!result)
        result = tutti_job_find(settings, &job);
    if (result)
        return result;
    tutti_options_override(&checked, settings);
    if (job.nranks == 1 && !settings->unique_id)
        return tutti_init_alone(comm, &checked);
    result = tutti_job_meet(settings, &job, &id);
    return result ? result : tuttiCommInitRank(comm, job.nranks, id, job.rank, options);
}

ncclResult_t tuttiCommInitFromEnvOptions(ncclComm_t *comm, const tuttiOptions_t *options) {
    struct tutti_settings settings;
    ncclResult_t result = tutti_check_pointer(comm, "tuttiCommInitFromEnv", "comm");
    if (result)
        return result;
    *comm = NULL;
    result = tutti_settings_load(&settings);
    if (result)
        return result;
    result = join(&settings, options, comm);
    tutti_settings_free(&settings);
    return result;
}

ncclResult_t tuttiCommInitFromEnv(ncclComm_t *comm) {
    return tuttiCommInitFromEnvOptions(comm, NULL);
}
