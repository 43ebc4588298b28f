#include "tools/tutti/bcast_list.h"

#include "core/util/system.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static uint64_t round_up(uint64_t size) {
    return size <= 2 ? 2 : (uint64_t)2 << (63 - __builtin_clzll(size - 1));
}

/* An array's capacity is the next power of two. */
static bool grow(void **array, uint64_t size, uint64_t more) {
    void *larger = !*array || round_up(size + more) > round_up(size) ? realloc(*array, round_up(size + more)) : *array;
    if (larger)
        *array = larger;
    else
        complain("out of memory for the list of files");
    return larger;
}

static bool add_text(struct list *list, const char *text, uint64_t *offset) {
    size_t size = strlen(text) + 1;
    if (!grow((void **)&list->text, list->text_size, size))
        return false;
    *offset = list->text_size;
    memcpy(list->text + *offset, text, size);
    list->text_size += size;
    return true;
}

uint64_t version_of(const struct stat *status) {
    int64_t marks[] = {status->st_size, status->st_mtim.tv_sec, status->st_mtim.tv_nsec, status->st_ctim.tv_sec,
                       status->st_ctim.tv_nsec};
    return tutti_hash(0, marks, sizeof marks);
}

bool leads_into_stage(const char *text) {
    return strncmp(text + strspn(text, "./"), &STAGE_PREFIX[1], strlen(STAGE_PREFIX) - 1) == 0 && *text == '.';
}

/* Files in /proc have a size of 0 all the same. */
static bool has_content(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    bool has = read(fd, &(char){0}, 1) > 0;
    close(fd);
    return has;
}

bool list_add(struct list *list, const char *path, const char *name, const struct stat *status, int depth) {
    char target[PATH_MAX] = "";
    struct entry entry = {.size = S_ISREG(status->st_mode) ? (uint64_t)status->st_size : 0,
                          .version = version_of(status),
                          .modified = status->st_mtim,
                          .mode = status->st_mode,
                          .owner = status->st_uid,
                          .group = status->st_gid,
                          .depth = (uint32_t)depth};
    const char *problem = NULL;
    if (depth >= DEEPEST)
        problem = "it lies too deep";
    else if (!S_ISREG(entry.mode) && !S_ISDIR(entry.mode) && !S_ISLNK(entry.mode))
        problem = "it is not a file, a directory or a symbolic link";
    else if (S_ISLNK(entry.mode) && readlink(path, target, sizeof target - 1) < 0)
        problem = strerror(errno);
    else if (leads_into_stage(target))
        problem = "a broadcast to there is under way, or was killed and must be repeated";
    else if (S_ISREG(entry.mode) && !entry.size && has_content(path))
        problem = "its size is given as 0, but it is not empty";
    if (problem) {
        complain("cannot copy %s: %s", path, problem);
        return false;
    }
    if (!add_text(list, name, &entry.name) || !add_text(list, S_ISLNK(entry.mode) ? target : path, &entry.path) ||
        !grow((void **)&list->entries, list->count * sizeof entry, sizeof entry))
        return false;
    list->entries[list->count++] = entry;
    list->bytes += entry.size;
    return true;
}

/* As for cp, "dir/." names what is in the directory. */
static void name_source(const char *source, char name[NAME_MAX + 1]) {
    size_t end = strlen(source), start;
    while (end && source[end - 1] == '/')
        end--;
    for (start = end; start && source[start - 1] != '/';)
        start--;
    *name = '\0';
    tutti_append(name, NAME_MAX + 1, "%.*s", (int)(end - start), source + start);
    if (!*name || strcmp(name, "..") == 0)
        memcpy(name, ".", sizeof ".");
}

bool list_source(struct list *list, const char *source) {
    char name[NAME_MAX + 1];
    name_source(source, name);
    FTS *walk = fts_open((char *[]){(char *)source, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    bool ok = walk;
    for (FTSENT *found; ok && (errno = 0, found = fts_read(walk));) {
        if (found->fts_level && strncmp(found->fts_name, STAGE_PREFIX, strlen(STAGE_PREFIX)) == 0) {
            fts_set(walk, found, FTS_SKIP);
            continue;
        }
        int kind = found->fts_info;
        ok = kind != FTS_DNR && kind != FTS_ERR && kind != FTS_NS && kind != FTS_SLNONE && kind != FTS_DC;
        if (!ok)
            complain("cannot read %s: %s", found->fts_path,
                     strerror(kind == FTS_SLNONE ? ENOENT
                              : kind == FTS_DC   ? ELOOP
                                                 : found->fts_errno));
        else if (kind != FTS_DP)
            ok = list_add(list, found->fts_path, found->fts_level ? found->fts_name : name, found->fts_statp,
                          found->fts_level);
    }
    if (!walk || (ok && errno)) {
        complain("cannot read %s: %s", source, strerror(errno));
        ok = false;
    }
    if (walk)
        fts_close(walk);
    return ok;
}

/* In any order. Directories do not count, since the stage and the destination may be inside the source. */
static uint64_t sum_versions(const struct list *list) {
    uint64_t sum = 0;
    for (uint64_t i = 0; i < list->count && (!i || list->entries[i].depth); i++)
        if (!S_ISDIR(list->entries[i].mode))
            sum += tutti_hash_text(list->entries[i].version, list->text + list->entries[i].path);
    return sum;
}

bool source_is_unchanged(const struct list *list, const char *source) {
    struct list again = {0};
    bool is_listed = list_source(&again, source), is_same = is_listed && sum_versions(&again) == sum_versions(list);
    if (is_listed && !is_same)
        complain("cannot read %s: it changed during the copy", source);
    list_free(&again);
    return is_same;
}

bool list_is_sound(const struct list *list) {
    uint64_t bytes = 0, deepest = 0;
    if (!list->count || !list->text_size || list->text[list->text_size - 1])
        return false;
    for (const struct entry *entry = list->entries; entry < list->entries + list->count; entry++) {
        if (entry->name >= list->text_size || entry->path >= list->text_size || entry->depth > deepest ||
            entry->depth >= DEEPEST)
            return false;
        const char *name = list->text + entry->name;
        if (!*name || strchr(name, '/') || strcmp(name, "..") == 0)
            return false;
        deepest = entry->depth + S_ISDIR(entry->mode);
        bytes += entry->size;
    }
    return bytes == list->bytes;
}

void list_free(struct list *list) {
    free(list->entries);
    free(list->text);
}
