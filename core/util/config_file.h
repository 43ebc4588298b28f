/* Reads files of NAME=VALUE lines, as people type them. The syntax is in docs/settings.md. */
#ifndef TUTTI_UTIL_CONFIG_FILE_H
#define TUTTI_UTIL_CONFIG_FILE_H

#include "core/util/list.h"

#include <rccl/rccl.h>

/* One allocation, with its strings. */
struct tutti_assignment {
    TAILQ_ENTRY(tutti_assignment) node;
    const char *name, *value;
    const char *source; /* "PATH:LINE", or "environment" */
};

TAILQ_HEAD(tutti_assignments, tutti_assignment);

/* These put their assignments at the head of the list, so the last one made is found first. */
ncclResult_t tutti_assignment_add(struct tutti_assignments *list, const char *name, size_t name_length,
                                  const char *value, const char *source);
/* A file that does not exist is empty. A line that assigns nothing gets a warning. */
ncclResult_t tutti_config_file_read(const char *path, struct tutti_assignments *list);

const struct tutti_assignment *tutti_assignment_find(const struct tutti_assignments *list, const char *name);

#endif
