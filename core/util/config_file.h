/* The parser for config files, which hold NAME=VALUE lines in the syntax of docs/settings.md. It adds the assignments
 * to a list that the caller owns. */
#ifndef TUTTI_UTIL_CONFIG_FILE_H
#define TUTTI_UTIL_CONFIG_FILE_H

#include "core/util/list.h"

#include <rccl/rccl.h>
#include <stdbool.h>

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
/* A file that does not exist counts as empty. NCCL runs with any config file, so a file or a line that cannot be
 * understood is skipped with a warning. The exception is an ambiguous line that has a TUTTI_* name. */
ncclResult_t tutti_config_file_read(const char *path, struct tutti_assignments *list);
/* For a file that only Tutti reads. Only a line that is no assignment at all is skipped. */
ncclResult_t tutti_config_file_read_strictly(const char *path, struct tutti_assignments *list);

/* Removes a pair of quotes that encloses the whole value. */
void tutti_assignment_unquote(struct tutti_assignment *assignment);

/* A name is Tutti's own if it starts with TUTTI_. The other prefixes are NCCL_ and RCCL_. */
bool tutti_is_own_setting(const char *name);
bool tutti_has_setting_prefix(const char *name);

const struct tutti_assignment *tutti_assignment_find(const struct tutti_assignments *list, const char *name);

#endif
