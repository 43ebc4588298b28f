/* The parser for config files, which hold NAME=VALUE lines in the syntax of docs/settings.md. It adds the assignments
 * to a list that the caller owns. */
#ifndef TUTTI_UTIL_CONFIG_FILE_H
#define TUTTI_UTIL_CONFIG_FILE_H

#include "core/util/list.h"

#include <rccl/rccl.h>

/* An assignment and its strings are one allocation. */
struct tutti_assignment {
    TAILQ_ENTRY(tutti_assignment) node;
    const char *name, *value;
    const char *source; /* "PATH:LINE", or "environment" */
};

TAILQ_HEAD(tutti_assignments, tutti_assignment);

/* Both functions insert at the head of the list, so the latest assignment to a name is found first. */
ncclResult_t tutti_assignment_add(struct tutti_assignments *list, const char *name, size_t name_length,
                                  const char *value, const char *source);
/* A file that does not exist counts as empty. A line that is not an assignment is skipped with a warning. */
ncclResult_t tutti_config_file_read(const char *path, struct tutti_assignments *list);

const struct tutti_assignment *tutti_assignment_find(const struct tutti_assignments *list, const char *name);

#endif
