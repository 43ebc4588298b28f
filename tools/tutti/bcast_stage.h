/* A stage is the hidden directory in which a rank builds its copy, in the folder where that belongs. Its owner holds a
 * lock on it, so one without a lock was left by a rank that was killed. These set errno when they fail. */
#ifndef TUTTI_COMMAND_BCAST_STAGE_H
#define TUTTI_COMMAND_BCAST_STAGE_H

#include "tools/tutti/bcast_switch.h"

#include <stdint.h>

struct stage_id {
    uint64_t host, chance;
};

struct stage {
    struct stage_id id;
    char name[64];
    int fd; /* or -1 */
};

/* It starts with an empty directory, `new`. */
bool stage_make(struct stage *stage, int folder);
/* Whether another rank's stage is in this folder. That shows, as no name of a host or device can, that they share it.
 */
bool stage_is_in(int folder, struct stage_id id);
/* Puts what is in `new` into the folder. After a failure, `path` is the entry at fault. */
bool stage_commit(const struct stage *stage, int folder, char path[PATH_MAX]);
/* It stays for the next broadcast if links into it cannot be resolved. */
void stage_remove(struct stage *stage, int folder);
void remove_stale_stages(int parent, const char *folder_name);

#endif
