/* A writer puts a list's entries into this rank's view of the destination. It makes them in a stage, and commits them
 * only when the whole job has all of them. It follows no symbolic link below the destination, and replaces only files
 * of the same name. Every rank opens a writer, but of the ranks that share a folder only one writes.
 *
 * These functions print a message when they fail. */
#ifndef TUTTI_COMMAND_BCAST_WRITER_H
#define TUTTI_COMMAND_BCAST_WRITER_H

#include "tools/tutti/bcast_list.h"
#include "tools/tutti/bcast_stage.h"

#include <stddef.h>

/* These are an entry's open parent directories, in the stage or in the destination. One in the latter may be -1. */
struct ancestry {
    int depth;
    struct level {
        int fd;
        const struct entry *entry;
    } levels[DEEPEST + 1];
};

/* A claim tells other ranks what a writer will make in its folder. */
struct claim {
    struct stage_id stage;
    uint64_t names; /* their hash */
    uint64_t first; /* the entries before this one are in place already */
};

struct writer {
    const struct list *list;
    char folder[PATH_MAX];       /* in which the entries of depth 0 belong */
    char names[2][NAME_MAX + 1]; /* of those entries */
    int folder_fd, new_fd;       /* the latter is the stage's */
    mode_t locked_mode;          /* the folder's, if it has been made writable; or 0 */
    struct stage stage;
    struct claim claim;
    bool defers;
    uint64_t bytes_to_pass;
    struct ancestry ancestry;
    uint64_t next; /* entry */
    int file;      /* being written, or -1 */
    bool file_has_name;
    uint64_t file_done;
};

bool writer_open(struct writer *writer, const struct list *list, const char *destination);
/* Skips the source if it is its own destination. Only the root can tell that. */
void writer_spare_source(struct writer *writer);
/* Leaves the writing to the other rank, and returns true, if that rank writes the same names in the same folder. */
bool writer_defer_to(struct writer *writer, const struct claim *other);
/* Looks for conflicts with what is in the destination, before anything has been replaced. */
bool writer_check_places(struct writer *writer);
/* Takes the next bytes of the files' contents. */
bool writer_write(struct writer *writer, const char *data, size_t size);
/* Makes the remaining entries after the last write, and waits for the disk. */
bool writer_finish(struct writer *writer);
bool writer_commit(struct writer *writer);
/* Checks that this rank sees the copy, once all ranks have committed. */
bool writer_check_copy(struct writer *writer);
/* Removes the stage, with whatever has not been committed. */
bool writer_drop_stage(struct writer *writer);
/* This must also be called for a writer that failed to open. */
void writer_close(struct writer *writer);

#endif
