#include "tools/tutti/bcast_stage.h"

#include "core/util/log.h"
#include "core/util/system.h"
#include "tools/tutti/bcast_list.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { MOST_TRIES = 100, ID_DIGITS = 16 };

static uint64_t identify_host(void) {
    char host[256];
    tutti_host_name(host, sizeof host);
    return tutti_hash_text(geteuid(), host);
}

static struct stage name_stage(struct stage_id id) {
    struct stage stage = {.id = id, .fd = -1};
    snprintf(stage.name, sizeof stage.name, STAGE_PREFIX "%016" PRIx64 "-%016" PRIx64, id.host, id.chance);
    return stage;
}

/* Until it has its lock, another rank may take it for stale and remove it. */
bool stage_make(struct stage *stage, int folder) {
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        struct stage_id id = {.host = identify_host()};
        tutti_random(&id.chance, sizeof id.chance);
        *stage = name_stage(id);
        if (mkdirat(folder, stage->name, S_IRWXU) != 0)
            return false;
        stage->fd = openat(folder, stage->name, OPEN_FOLDER);
        if (stage->fd >= 0)
            flock(stage->fd, LOCK_EX);
        if (stage->fd >= 0 && mkdirat(stage->fd, "new", S_IRWXU) == 0)
            return true;
        if (errno != ENOENT && errno != ESTALE)
            return false;
        if (stage->fd >= 0)
            close(stage->fd);
        stage->fd = -1;
    }
    return false;
}

bool stage_is_in(int folder, struct stage_id id) {
    struct stage other = name_stage(id);
    return faccessat(folder, other.name, F_OK, 0) == 0;
}

static bool is_own(int fd) {
    struct stat status;
    return fstat(fd, &status) == 0 && status.st_uid == geteuid();
}

/* A user's jobs take turns at changing a folder. The lock is on a file of its own, since anybody can lock a directory.
 * It is not to be had on some file systems. */
struct folder_lock {
    char name[64];
    int fd;
};

/* Each holder removes the file, perhaps while the next waits for it. */
static bool was_removed(int folder, const struct folder_lock *lock) {
    struct stat held, named;
    if (fstat(lock->fd, &held) == 0 && fstatat(folder, lock->name, &named, 0) == 0)
        return held.st_ino != named.st_ino;
    return errno == ENOENT || errno == ESTALE;
}

static struct folder_lock lock_folder(int folder) {
    struct folder_lock lock;
    snprintf(lock.name, sizeof lock.name, STAGE_PREFIX "lock-%u", geteuid());
    while ((lock.fd = openat(folder, lock.name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)) >= 0) {
        if (!is_own(lock.fd) || flock(lock.fd, LOCK_EX) != 0 || !was_removed(folder, &lock))
            break;
        close(lock.fd);
    }
    return lock;
}

static void unlock_folder(int folder, const struct folder_lock *lock) {
    int error = errno;
    if (lock->fd >= 0) {
        unlinkat(folder, lock->name, 0);
        close(lock->fd);
    }
    errno = error;
}

bool stage_commit(const struct stage *stage, int folder, char path[PATH_MAX]) {
    struct update update = {.folder = folder, .stage = stage->fd, .stage_name = stage->name};
    struct folder_lock lock = lock_folder(folder);
    bool ok = switch_versions(&update) && resolve_links(&update);
    memcpy(path, update.path, PATH_MAX);
    if (!ok) {
        int error = errno;
        resolve_links(&update);
        errno = error;
    }
    unlock_folder(folder, &lock);
    return ok;
}

/* NOLINTNEXTLINE(misc-no-recursion): a copy is at most DEEPEST levels deep. */
static void remove_tree(int parent, const char *name) {
    if (unlinkat(parent, name, 0) == 0)
        return;
    int fd = openat(parent, name, OPEN_FOLDER);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (folder) {
        fchmod(fd, S_IRWXU);
        for (const struct dirent *found; (found = readdir(folder));)
            if (strcmp(found->d_name, ".") != 0 && strcmp(found->d_name, "..") != 0)
                remove_tree(fd, found->d_name);
        closedir(folder);
    }
    unlinkat(parent, name, AT_REMOVEDIR);
}

void stage_remove(struct stage *stage, int folder) {
    struct stat link;
    if (stage->fd < 0)
        return;
    if (fstatat(stage->fd, "current", &link, AT_SYMLINK_NOFOLLOW) != 0 && errno == ENOENT)
        remove_tree(folder, stage->name);
    close(stage->fd);
    stage->fd = -1;
}

/* On others, a lock may not show on another host. */
static bool is_local(int folder) {
    struct statfs system;
    return fstatfs(folder, &system) == 0 &&
           (system.f_type == TMPFS_MAGIC || system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
            system.f_type == BTRFS_SUPER_MAGIC || system.f_type == OVERLAYFS_SUPER_MAGIC);
}

static void remove_if_stale(int folder, const char *name) {
    struct stage stage = {.fd = openat(folder, name, OPEN_FOLDER)};
    if (stage.fd < 0)
        return;
    if (!is_own(stage.fd) || flock(stage.fd, LOCK_EX | LOCK_NB) != 0) {
        close(stage.fd);
        return;
    }
    tutti_append(stage.name, sizeof stage.name, "%s", name);
    struct folder_lock lock = lock_folder(folder);
    resolve_links(&(struct update){.folder = folder, .stage = stage.fd, .stage_name = name});
    unlock_folder(folder, &lock);
    stage_remove(&stage, folder);
}

void remove_stale_stages(int parent, const char *folder_name) {
    int fd = openat(parent, folder_name, OPEN_FOLDER);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder)
        return;
    struct stage model = name_stage((struct stage_id){.host = identify_host()});
    size_t compared = strlen(STAGE_PREFIX) + (is_local(fd) ? 0 : ID_DIGITS);
    for (const struct dirent *found; (found = readdir(folder));)
        if (strlen(found->d_name) == strlen(model.name) && strncmp(found->d_name, model.name, compared) == 0)
            remove_if_stale(fd, found->d_name);
    closedir(folder);
}
