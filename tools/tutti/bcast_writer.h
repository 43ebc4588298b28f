/* Puts a list's entries in place in this rank's view of the destination. They are made in a stage first, and committed
 * only when the whole job has all of them. No link below the destination is followed, and nothing but a file of the
 * same name is replaced. Every rank opens a writer, but of those that share a folder only one goes on to write.
 *
 * These complain of what goes wrong. */
#ifndef TUTTI_COMMAND_BCAST_WRITER_H
#define TUTTI_COMMAND_BCAST_WRITER_H

#include "tools/tutti/bcast_list.h"
#include "tools/tutti/bcast_stage.h"

#include <stddef.h>

/* An entry's directories, open in the stage or where they belong. One of the latter may be -1. */
struct ancestry {
    int depth;
    struct level {
        int fd;
        const struct entry *entry;
    } levels[DEEPEST + 1];
};

/* What a writer means to make in its folder. */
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
/* Leaves the source alone, if that is where its copy belongs. Only the root can tell. */
void writer_spare_source(struct writer *writer);
/* Leaves it all to the other, if that is writing the same in the same folder. */
bool writer_defer_to(struct writer *writer, const struct claim *other);
/* Finds what is in the way, before anything has been replaced. */
bool writer_check_places(struct writer *writer);
/* Takes the next bytes of the files' contents. */
bool writer_write(struct writer *writer, const char *data, size_t size);
/* After the last: makes the remaining entries, and waits for the disk. */
bool writer_finish(struct writer *writer);
bool writer_commit(struct writer *writer);
/* When all have committed: checks that the copy can be seen from here. */
bool writer_check_copy(struct writer *writer);
/* Removes the stage, with whatever has not been committed. */
bool writer_drop_stage(struct writer *writer);
/* It is also for a writer that did not open. */
void writer_close(struct writer *writer);

#endif
