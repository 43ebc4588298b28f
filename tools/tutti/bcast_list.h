/* The list of the files that `tutti bcast` copies. Each entry follows its directory. It has only a base name and a
 * depth, so it cannot lead out of the destination. The entries of depth 0 are the source and its libraries'
 * directory. */
#ifndef TUTTI_COMMAND_BCAST_LIST_H
#define TUTTI_COMMAND_BCAST_LIST_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

enum { DEEPEST = 200 };
/* Names with this prefix are the command's own, and are not copied. */
#define STAGE_PREFIX ".tutti-bcast-"

struct entry {
    uint64_t size;    /* of a file's content; or 0 */
    uint64_t version; /* see version_of */
    struct timespec modified;
    uint32_t mode, owner, group, depth;
    uint64_t name, path; /* offsets in the list's text. The path is the source's, or else a link's text. */
};

struct list {
    struct entry *entries;
    char *text;
    uint64_t count, text_size, bytes;
};

/* These add entries, and print a message if they fail. `excluded` is a comma-separated list of directories. */
bool list_source(struct list *list, const char *source);
bool list_libraries(struct list *list, const char *program, const char *excluded);
bool list_add(struct list *list, const char *path, const char *name, const struct stat *status, int depth);
/* Looks at the source again, so that a copy is not a mix of what it was at different times. */
bool source_is_unchanged(const struct list *list, const char *source);
/* Returns a hash that changes with a file, even if its size and time of modification are put back. */
uint64_t version_of(const struct stat *status);
/* Returns true if a symbolic link with this text points into a stage. */
bool leads_into_stage(const char *text);
/* Validates a list that has come from another rank. */
bool list_is_sound(const struct list *list);
void list_free(struct list *list);

#endif
