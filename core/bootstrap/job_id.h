/* A job id says which job a rank belongs to. At a rendezvous that anyone can work out, the root compares job ids to
 * keep out the ranks of another job that was given the same address. The id guards against accidents, and is no
 * secret. */
#ifndef TUTTI_BOOTSTRAP_JOB_ID_H
#define TUTTI_BOOTSTRAP_JOB_ID_H

#include "core/util/settings.h"

struct tutti_job_id {
    uint64_t hash; /* 0 if the job is not known */
    char text[48]; /* for messages */
};

/* Returns the value of an environment variable, or null if it is unset or empty. */
const char *tutti_job_variable(const char *name);

/* Adds an environment variable's value to the id. Returns false if the variable is unset. */
bool tutti_job_id_add(struct tutti_job_id *id, const char *variable);
/* Returns the batch system's job id. It is empty under TUTTI_JOB_KEY, since the key says which ranks belong
 * together. */
struct tutti_job_id tutti_job_id_from_scheduler(const struct tutti_settings *settings);

/* An empty id matches any job, because a rank that a batch script starts through ssh inherits no variables. */
static inline bool tutti_job_ids_differ(const struct tutti_job_id *a, const struct tutti_job_id *b) {
    return a->hash && b->hash && a->hash != b->hash;
}

#endif
