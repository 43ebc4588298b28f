/* Moves a stage's `new` directory into the stage's folder, so that at every moment all paths give the old version or
 * all give the new. Directories stay the same inodes, and files that the copy lacks are not touched.
 *
 * One file, or one tree that was not there, is a single rename. Anything else takes four passes:
 * 1. The stage's `old` gets a hard link to each file that will be replaced. The link `current` points to `old`.
 * 2. Each name of the copy becomes a symbolic link through `current`.
 * 3. One rename points `current` to `new`.
 * 4. Each of those links is replaced by the file that it leads to, or removed if there is none.
 * The last pass also finishes or undoes the work of a writer that was killed. Exchanging directories would be simpler,
 * but cannot be done to a mount point, to two names at once, or on NFS, and strands whoever is inside.
 *
 * The caller holds the folder's lock. */
#ifndef TUTTI_COMMAND_BCAST_SWITCH_H
#define TUTTI_COMMAND_BCAST_SWITCH_H

#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>

enum { OPEN_FOLDER = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC };

/* The caller sets the first three fields, and zeroes the rest. A failure sets errno, and `path` names the entry. */
struct update {
    int folder, stage;
    const char *stage_name;

    char path[PATH_MAX]; /* from the folder */
    int depth;
    bool keeps_stage_private;
};

/* Runs passes 1 to 3. */
bool switch_versions(struct update *update);
/* Runs pass 4, if it is due. Until it has succeeded, the folder may depend on the stage. */
bool resolve_links(struct update *update);

#endif
