/* Which job a rank belongs to. Where anyone can work out the rendezvous, a root compares this, and so keeps out the
 * ranks of another job that was given the same address. It guards against accidents, and is no secret. */
#ifndef TUTTI_BOOTSTRAP_JOB_ID_H
#define TUTTI_BOOTSTRAP_JOB_ID_H

#include "core/util/settings.h"

struct tutti_job_id {
    uint64_t hash; /* 0 if the job is not known */
    char text[48]; /* for messages */
};

/* Null if it is unset or empty. */
const char *tutti_job_variable(const char *name);

/* Adds a variable's value to the id. False if it is unset. */
bool tutti_job_id_add(struct tutti_job_id *id, const char *variable);
/* The batch system's job. Ranks with a TUTTI_JOB_KEY have none, since the key says who belongs together. */
struct tutti_job_id tutti_job_id_from_scheduler(const struct tutti_settings *settings);

/* A rank with no id may be any job's: one that a batch script starts through ssh inherits no variable. */
static inline bool tutti_job_ids_differ(const struct tutti_job_id *a, const struct tutti_job_id *b) {
    return a->hash && b->hash && a->hash != b->hash;
}

#endif
