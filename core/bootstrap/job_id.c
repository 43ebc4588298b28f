#include "core/bootstrap/job_id.h"

#include "core/util/log.h"
#include "core/util/system.h"

const char *tutti_job_variable(const char *name) {
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    const char *value = name ? getenv(name) : NULL;
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    return value && *value ? value : NULL;
}

bool tutti_job_id_add(struct tutti_job_id *id, const char *variable) {
    const char *value = tutti_job_variable(variable);
    if (!value)
        return false;
    id->hash = tutti_hash_text(id->hash, value);
    tutti_append(id->text, sizeof id->text, "%s%s=%s", *id->text ? " " : "", variable, value);
    return true;
}

struct tutti_job_id tutti_job_id_from_scheduler(const struct tutti_settings *settings) {
    /* Flux may run inside any of the others. Each component of a heterogeneous job has its own SLURM_JOB_ID. */
    static const char *const variables[] = {"FLUX_JOB_ID", "SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID", "PBS_JOBID",
                                            "LSB_JOBID"};
    struct tutti_job_id id = {0};
    for (size_t i = 0; i < TUTTI_LENGTH(variables) && !settings->job_key; i++)
        if (tutti_job_id_add(&id, variables[i]))
            break;
    return id;
}
