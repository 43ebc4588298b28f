#include "tools/tutti/bcast_writer.h"

#include "core/util/system.h"
#include "core/util/terms.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static const char *placed_name(const struct writer *writer, const struct entry *entry) {
    return entry->depth ? writer->list->text + entry->name : writer->names[entry != writer->list->entries];
}

static bool is_the_folder(const struct writer *writer, const struct entry *entry) {
    return strcmp(placed_name(writer, entry), ".") == 0;
}

static bool fail_at(const struct writer *writer, const char *path, const char *problem) {
    char host[64];
    tutti_host_name(host, sizeof host);
    complain("cannot write %s%s on %s: %s", writer->folder, path, host, problem);
    return false;
}

static bool fail(const struct writer *writer, const struct entry *entry, const char *problem) {
    char path[PATH_MAX] = "";
    for (uint32_t depth = 1; depth <= entry->depth; depth++)
        tutti_append(path, sizeof path, "%s/", placed_name(writer, writer->ancestry.levels[depth].entry));
    tutti_append(path, sizeof path, "%s", placed_name(writer, entry));
    return fail_at(writer, path, problem);
}

/* Whatever is missing of the folder, which ends in a slash. Opening it shows whether that worked. */
static void make_folder(char *folder) {
    for (char *slash = folder; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(folder, ACCESSPERMS);
    }
}

/* A tree goes straight into a directory that it is to be, which may be a mount point. */
static bool choose_names(struct writer *writer, const char *given) {
    const struct entry *source = writer->list->entries, *last = source + writer->list->count - 1;
    const char *own_name = writer->list->text + source->name;
    char destination[PATH_MAX] = "";
    struct stat status;
    size_t length = strlen(given);
    if (length + sizeof "/" > sizeof writer->folder - NAME_MAX)
        return false;
    bool makes_folder = given[length - 1] == '/';
    /* A directory's contents, with nothing to merge into, are a new tree. */
    if (strcmp(own_name, ".") == 0 && stat(given, &status) != 0 && errno == ENOENT)
        while (given[length - 1] == '/')
            length--;
    memcpy(destination, given, length);
    const char *slash = strrchr(destination, '/'), *name = slash ? slash + 1 : destination;
    if (*name && S_ISDIR(source->mode) && stat(destination, &status) == 0 && S_ISDIR(status.st_mode)) {
        tutti_append(writer->folder, sizeof writer->folder, "%s/", destination);
        name = ".";
    } else {
        tutti_append(writer->folder, sizeof writer->folder, "%.*s", slash ? (int)(name - destination) : 2,
                     slash ? destination : "./");
    }
    if (makes_folder)
        make_folder(writer->folder);
    name = *name ? name : own_name;
    tutti_append(writer->names[0], sizeof *writer->names, "%s", name);
    tutti_append(writer->names[1], sizeof *writer->names, "%s_libs", name);
    bool has_libraries = S_ISREG(source->mode) && last != source;
    return strlen(name) + (has_libraries ? strlen("_libs") : 0) <= NAME_MAX;
}

/* An earlier copy of a read-only tree needs this. */
static void unlock_folder(struct writer *writer) {
    struct stat status;
    if (is_the_folder(writer, writer->list->entries) && stat(writer->folder, &status) == 0 &&
        !(status.st_mode & S_IWUSR) && chmod(writer->folder, status.st_mode | S_IWUSR) == 0)
        writer->locked_mode = status.st_mode;
}

bool writer_open(struct writer *writer, const struct list *list, const char *destination) {
    *writer = (struct writer){.list = list, .folder_fd = -1, .new_fd = -1, .stage.fd = -1, .file = -1};
    if (!choose_names(writer, destination)) {
        complain("cannot write %s: %s", destination, strerror(ENAMETOOLONG));
        return false;
    }
    writer->folder_fd = open(writer->folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (writer->folder_fd < 0)
        return fail_at(writer, "", strerror(errno));
    unlock_folder(writer);
    /* The broadcast that made the folder had its stage beside it. */
    if (is_the_folder(writer, list->entries))
        remove_stale_stages(writer->folder_fd, "..");
    remove_stale_stages(writer->folder_fd, ".");
    if (!stage_make(&writer->stage, writer->folder_fd) ||
        (writer->new_fd = openat(writer->stage.fd, "new", OPEN_FOLDER)) < 0)
        return fail_at(writer, "", strerror(errno));
    writer->claim = (struct claim){.stage = writer->stage.id, .names = tutti_hash_text(0, *writer->names)};
    return true;
}

void writer_spare_source(struct writer *writer) {
    const struct list *list = writer->list;
    struct stat source, copy;
    if (stat(list->text + list->entries->path, &source) != 0 ||
        fstatat(writer->folder_fd, *writer->names, &copy, AT_SYMLINK_NOFOLLOW) != 0 || source.st_dev != copy.st_dev ||
        source.st_ino != copy.st_ino)
        return;
    do
        writer->bytes_to_pass += list->entries[writer->next++].size;
    while (writer->next < list->count && list->entries[writer->next].depth);
    writer->claim.first = writer->next;
}

bool writer_defer_to(struct writer *writer, const struct claim *other) {
    writer->defers = other->names == writer->claim.names && stage_is_in(writer->folder_fd, other->stage);
    if (writer->defers)
        writer->claim.first = other->first;
    return writer->defers;
}

/* A copy is the writer's own, and must not lend out the writer's rights where the source lent another's. */
static bool set_attributes(int fd, const struct entry *entry) {
    struct stat copy;
    if (fstat(fd, &copy) != 0)
        return false;
    mode_t dropped = (entry->owner == copy.st_uid ? 0 : S_ISUID) | (entry->group == copy.st_gid ? 0 : S_ISGID);
    if (S_ISDIR(entry->mode))
        dropped = 0;
    return fchmod(fd, entry->mode & ALLPERMS & ~dropped) == 0 &&
           futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, entry->modified}) == 0;
}

/* Staged directories get their modes last, since those may forbid writing. The destination itself keeps its own. */
static bool climb_to(struct writer *writer, uint32_t depth, bool sets_attributes) {
    bool ok = true;
    for (struct ancestry *ancestry = &writer->ancestry; ancestry->depth > (int)depth; ancestry->depth--) {
        const struct level *level = &ancestry->levels[ancestry->depth];
        if (ok && sets_attributes && !is_the_folder(writer, level->entry) && !set_attributes(level->fd, level->entry))
            ok = fail(writer, level->entry, strerror(errno));
        if (level->fd >= 0)
            close(level->fd);
    }
    return ok;
}

static bool descend(struct writer *writer, int parent, const struct entry *entry) {
    int fd = openat(parent, placed_name(writer, entry), OPEN_FOLDER);
    writer->ancestry.levels[++writer->ancestry.depth] = (struct level){fd, entry};
    return fd >= 0;
}

static int parent_of(const struct writer *writer, const struct entry *entry, int top) {
    return entry->depth ? writer->ancestry.levels[entry->depth].fd : top;
}

static bool is_protected(int parent, uid_t owner) {
    struct stat folder;
    return geteuid() != 0 && owner != geteuid() && fstat(parent, &folder) == 0 && folder.st_mode & S_ISVTX &&
           folder.st_uid != geteuid();
}

static const char *find_conflict(const struct writer *writer, int parent, const struct entry *entry) {
    struct statx old;
    struct stat folder;
    if (parent < 0 || is_the_folder(writer, entry))
        return NULL;
    if (statx(parent, placed_name(writer, entry), AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &old) != 0)
        return errno == ENOENT ? NULL : strerror(errno);
    if (S_ISDIR(old.stx_mode) && !S_ISDIR(entry->mode))
        return entry->depth ? "it is a directory" : "it is a directory. To copy into one, end DEST in a slash";
    if (old.stx_attributes & STATX_ATTR_MOUNT_ROOT ||
        (S_ISDIR(old.stx_mode) && fstat(writer->folder_fd, &folder) == 0 &&
         folder.st_dev != makedev(old.stx_dev_major, old.stx_dev_minor)))
        return "another file system is mounted there";
    if (old.stx_attributes & (STATX_ATTR_IMMUTABLE | STATX_ATTR_APPEND))
        return "it is immutable or append-only";
    if (!S_ISDIR(entry->mode) && is_protected(parent, old.stx_uid))
        return "it is another user's";
    if (!S_ISDIR(entry->mode))
        return S_ISREG(old.stx_mode) || S_ISLNK(old.stx_mode) ? NULL : "it is not an ordinary file";
    if (!S_ISDIR(old.stx_mode))
        return S_ISLNK(old.stx_mode) ? "it is a symbolic link, and not a directory" : "it is not a directory";
    return old.stx_uid == geteuid() || geteuid() == 0 ? NULL : "the directory is another user's";
}

/* Opening each directory, as the walk does, also ends what an NFS client has cached of it. */
static const char *find_absence(const struct writer *writer, int parent, const struct entry *entry) {
    struct stat copy;
    if (entry->depth && !S_ISDIR(entry->mode))
        return NULL;
    bool is_there = fstatat(parent, placed_name(writer, entry), &copy, 0) == 0 &&
                    (S_ISDIR(entry->mode) ? S_ISDIR(copy.st_mode) : (uint64_t)copy.st_size == entry->size);
    return is_there ? NULL : "this rank does not see the copy that was made";
}

static bool check_entries(struct writer *writer, int top, uint64_t first,
                          const char *(*find_problem)(const struct writer *, int parent, const struct entry *)) {
    bool ok = true;
    for (const struct entry *entry = writer->list->entries + first;
         ok && entry < writer->list->entries + writer->list->count; entry++) {
        climb_to(writer, entry->depth, false);
        int parent = parent_of(writer, entry, top);
        const char *problem = find_problem(writer, parent, entry);
        ok = !problem || fail(writer, entry, problem);
        if (S_ISDIR(entry->mode))
            descend(writer, parent, entry);
    }
    climb_to(writer, 0, false);
    return ok;
}

static bool may_have_mounts_below(const char *folder) {
    char path[PATH_MAX];
    FILE *mounts = realpath(folder, path) ? setmntent("/proc/self/mounts", "re") : NULL;
    if (!mounts)
        return true;
    size_t length = strcmp(path, "/") == 0 ? 0 : strlen(path);
    const struct mntent *mount;
    while ((mount = getmntent(mounts)) && (strncmp(mount->mnt_dir, path, length) != 0 || mount->mnt_dir[length] != '/'))
        continue;
    endmntent(mounts);
    return mount;
}

/* Only a mount can make a rank see other files than the one that it defers to. */
bool writer_check_places(struct writer *writer) {
    return (writer->defers && !may_have_mounts_below(writer->folder)) ||
           check_entries(writer, writer->folder_fd, writer->claim.first, find_conflict);
}

/* The folder is looked up anew, since it may have been moved meanwhile. */
bool writer_check_copy(struct writer *writer) {
    int folder = open(writer->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0 && errno != EACCES)
        return fail_at(writer, "", strerror(errno));
    bool ok = check_entries(writer, folder < 0 ? writer->folder_fd : folder, 0, find_absence);
    if (folder >= 0)
        close(folder);
    return ok;
}

/* Where the file system allows, a file has no name until it is whole, so that not even a kill leaves a part. */
static bool begin_file(struct writer *writer, int parent, const char *name) {
    writer->file_done = 0;
    writer->file = access("/proc/self/fd", F_OK) ? -1 : openat(parent, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    writer->file_has_name = writer->file < 0;
    if (writer->file_has_name)
        writer->file = openat(parent, name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, 0600);
    return writer->file >= 0;
}

static bool end_file(struct writer *writer, const struct entry *entry) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", writer->file);
    bool ok = set_attributes(writer->file, entry) && (writer->list->count > 1 || fsync(writer->file) == 0) &&
              (writer->file_has_name || linkat(AT_FDCWD, path, parent_of(writer, entry, writer->new_fd),
                                               placed_name(writer, entry), AT_SYMLINK_FOLLOW) == 0);
    int error = errno;
    if (close(writer->file) != 0 && ok) {
        ok = false;
        error = errno;
    }
    writer->file = -1;
    return ok || fail(writer, entry, strerror(error));
}

/* A file that has content is left open. */
static bool stage_next(struct writer *writer) {
    const struct entry *entry = &writer->list->entries[writer->next++];
    if (!climb_to(writer, entry->depth, true))
        return false;
    const char *name = placed_name(writer, entry);
    int parent = parent_of(writer, entry, writer->new_fd);
    bool ok = S_ISDIR(entry->mode) ? (is_the_folder(writer, entry) || mkdirat(parent, name, S_IRWXU) == 0) &&
                                         descend(writer, parent, entry)
              : S_ISLNK(entry->mode) ? symlinkat(writer->list->text + entry->path, parent, name) == 0
                                     : begin_file(writer, parent, name);
    if (!ok)
        return fail(writer, entry, strerror(errno));
    return writer->file < 0 || entry->size || end_file(writer, entry);
}

bool writer_write(struct writer *writer, const char *data, size_t size) {
    size_t passed = tutti_min(size, writer->bytes_to_pass);
    writer->bytes_to_pass -= passed;
    for (data += passed, size -= passed; size;) {
        while (writer->file < 0)
            if (!stage_next(writer))
                return false;
        const struct entry *entry = &writer->list->entries[writer->next - 1];
        ssize_t written = write(writer->file, data, tutti_min(size, entry->size - writer->file_done));
        if (written <= 0)
            return fail(writer, entry, strerror(written ? errno : ENOSPC));
        /* The disk then works while the next frame comes. */
        if (entry->size > (uint64_t)written)
            sync_file_range(writer->file, (off_t)writer->file_done, written, SYNC_FILE_RANGE_WRITE);
        data += written;
        size -= (size_t)written;
        if ((writer->file_done += (size_t)written) == entry->size && !end_file(writer, entry))
            return false;
    }
    return true;
}

/* One file has been synced by itself, which spares the wait for all that others have written. Not every file system can
 * sync a directory. */
static bool await_disk(const struct writer *writer) {
    return writer->claim.first == writer->list->count ||
           (writer->list->count == 1 ? fsync(writer->new_fd) == 0 || errno == EINVAL : syncfs(writer->new_fd) == 0) ||
           fail_at(writer, "", strerror(errno));
}

bool writer_finish(struct writer *writer) {
    while (writer->next < writer->list->count)
        if (!stage_next(writer))
            return false;
    return climb_to(writer, 0, true) && (writer->list->count == 1 || await_disk(writer));
}

bool writer_commit(struct writer *writer) {
    char path[PATH_MAX];
    if (writer->claim.first < writer->list->count && !stage_commit(&writer->stage, writer->folder_fd, path))
        return fail_at(writer, path, strerror(errno));
    return await_disk(writer) && writer_drop_stage(writer);
}

bool writer_drop_stage(struct writer *writer) {
    if (writer->new_fd >= 0)
        close(writer->new_fd);
    writer->new_fd = -1;
    /* A rank that has failed may have made the folder read-only again. */
    if (writer->stage.fd >= 0)
        unlock_folder(writer);
    stage_remove(&writer->stage, writer->folder_fd);
    return true;
}

void writer_close(struct writer *writer) {
    if (!writer->list)
        return;
    if (writer->file >= 0)
        close(writer->file);
    climb_to(writer, 0, false);
    writer_drop_stage(writer);
    if (writer->folder_fd >= 0)
        close(writer->folder_fd);
    if (writer->locked_mode)
        chmod(writer->folder, writer->locked_mode);
    writer->list = NULL;
}
