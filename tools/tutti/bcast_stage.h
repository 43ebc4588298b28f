/* A stage is the hidden directory in which a rank builds its copy, inside the destination folder. The rank holds a lock
 * on it, so an unlocked stage was left by a rank that was killed. These functions set errno when they fail. */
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

/* Makes a stage that holds one empty directory, `new`. */
bool stage_make(struct stage *stage, int folder);
/* Returns true if another rank's stage is in this folder. Unlike a host's name, that proves that the two share it. */
bool stage_is_in(int folder, struct stage_id id);
/* Puts what is in `new` into the folder. After a failure, `path` is the entry at fault. */
bool stage_commit(const struct stage *stage, int folder, char path[PATH_MAX]);
/* Removes the stage. If symbolic links still lead into it, it stays for the next broadcast to resolve them. */
void stage_remove(struct stage *stage, int folder);
void remove_stale_stages(int parent, const char *folder_name);

#endif
