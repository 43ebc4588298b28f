#include "tools/tutti/bcast_switch.h"

#include "tools/tutti/bcast_list.h"
#include "tools/tutti/output.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Is given each entry of `new`, and the directory where that belongs. */
typedef bool visitor(struct update *update, int placed, const char *name, const struct stat *staged);

/* The result lasts until the next call. One that is cut short is still too long for the kernel. */
static const char *in_stage(const struct update *update, const char *version) {
    static char path[PATH_MAX + 16];
    snprintf(path, sizeof path, "%s/%s", version, update->path);
    return path;
}

static int is_not_dots(const struct dirent *found) {
    return strcmp(found->d_name, ".") != 0 && strcmp(found->d_name, "..") != 0;
}

static bool visit_entries(struct update *update, int placed, visitor *visit) {
    struct dirent **found = NULL;
    struct stat staged;
    size_t length = strlen(update->path);
    int count = scandirat(update->stage, in_stage(update, "new"), &found, is_not_dots, NULL);
    bool ok = count >= 0;
    for (int i = 0; i < count; i++) {
        if (ok) {
            tutti_append(update->path, sizeof update->path, "%s%s", length ? "/" : "", found[i]->d_name);
            ok = fstatat(update->stage, in_stage(update, "new"), &staged, AT_SYMLINK_NOFOLLOW) == 0 &&
                 visit(update, placed, found[i]->d_name, &staged);
        }
        if (ok)
            update->path[length] = '\0';
        free(found[i]);
    }
    free(found);
    return ok;
}

static bool make_writable(int parent, const char *name, const struct stat *status) {
    return status->st_mode & S_IWUSR || fchmodat(parent, name, status->st_mode | S_IWUSR, 0) == 0;
}

/* Goes into a directory of the folder. It gets the attributes of `after`, unless that is null. */
static bool visit_placed(struct update *update, int parent, const char *name, visitor *visit, bool writes,
                         const struct stat *after) {
    struct stat status;
    int placed = openat(parent, name, OPEN_FOLDER);
    if (placed < 0)
        return false;
    update->depth++;
    bool ok = (!writes || (fstat(placed, &status) == 0 && make_writable(placed, ".", &status))) &&
              visit_entries(update, placed, visit) &&
              (!after || (fchmod(placed, after->st_mode & ALLPERMS) == 0 &&
                          futimens(placed, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, after->st_mtim}) == 0));
    update->depth--;
    close(placed);
    return ok;
}

static bool set_attributes_at(int parent, const char *name, const struct stat *status) {
    return fchmodat(parent, name, status->st_mode & ALLPERMS, 0) == 0 &&
           utimensat(parent, name, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, status->st_mtim}, 0) == 0;
}

/* These give texts of symbolic links, which last until the next call. */

static char *read_link(int parent, const char *name) {
    static char text[PATH_MAX + 1];
    ssize_t length = readlinkat(parent, name, text, PATH_MAX);
    if (length < 0)
        return NULL;
    text[length] = '\0';
    return text;
}

static const char *lead_up(int levels, const char *first, int first_length, const char *second, const char *third) {
    static char text[PATH_MAX + 16];
    *text = '\0';
    while (levels--)
        tutti_append(text, sizeof text, "../");
    tutti_append(text, sizeof text, "%.*s%s%s", first_length, first, second, third);
    return text;
}

static const char *through_current(const struct update *update) {
    return lead_up(update->depth, update->stage_name, NAME_MAX, "/current/", update->path);
}

/* What makes a link in the stage lead where `text` leads from the entry's own directory. */
static const char *rebased(const struct update *update, const char *name, const char *text) {
    int length = (int)(strlen(update->path) - strlen(name));
    return *text == '/' ? text : lead_up(update->depth + 2, update->path, length, text, "");
}

static bool keep_old(struct update *update, int placed, const char *name, const struct stat *staged) {
    struct stat old;
    if (fstatat(placed, name, &old, AT_SYMLINK_NOFOLLOW) != 0)
        return errno == ENOENT;
    if (S_ISDIR(staged->st_mode)) {
        if (mkdirat(update->stage, in_stage(update, "old"), S_IRWXU) != 0 ||
            !visit_placed(update, placed, name, keep_old, false, NULL))
            return false;
        /* With another group, the same mode would let other people in. */
        update->keeps_stage_private |= fchownat(update->stage, in_stage(update, "old"), old.st_uid, old.st_gid, 0) != 0;
        return set_attributes_at(update->stage, in_stage(update, "old"), &old);
    }
    if (S_ISDIR(old.st_mode)) {
        errno = EISDIR;
        return false;
    }
    if (!S_ISLNK(old.st_mode))
        return linkat(placed, name, update->stage, in_stage(update, "old"), 0) == 0;
    const char *text = read_link(placed, name);
    /* A killed writer on another host left that, and its stage may be removed before this one. */
    if (text && leads_into_stage(text) && fstatat(placed, name, &old, 0) == 0 && S_ISREG(old.st_mode))
        return linkat(placed, name, update->stage, in_stage(update, "old"), AT_SYMLINK_FOLLOW) == 0;
    return text && symlinkat(rebased(update, name, text), update->stage, in_stage(update, "old")) == 0;
}

static bool rebase_new(struct update *update, int placed, const char *name, const struct stat *staged) {
    if (S_ISDIR(staged->st_mode)) {
        update->depth++;
        bool ok =
            make_writable(update->stage, in_stage(update, "new"), staged) && visit_entries(update, -1, rebase_new);
        update->depth--;
        return ok && set_attributes_at(update->stage, in_stage(update, "new"), staged);
    }
    if (!S_ISLNK(staged->st_mode))
        return true;
    const char *text = read_link(update->stage, in_stage(update, "new"));
    return text && unlinkat(update->stage, in_stage(update, "new"), 0) == 0 &&
           symlinkat(rebased(update, name, text), update->stage, in_stage(update, "new")) == 0;
}

static bool replace_by_link(const struct update *update, int parent, const char *name, const char *text) {
    return symlinkat(text, update->stage, "spare") == 0 && renameat(update->stage, "spare", parent, name) == 0;
}

static bool make_directory(int placed, const char *name, const struct stat *staged) {
    return mkdirat(placed, name, (staged->st_mode & ALLPERMS) | S_IRWXU) == 0 || errno == EEXIST;
}

static bool redirect(struct update *update, int placed, const char *name, const struct stat *staged) {
    if (S_ISDIR(staged->st_mode))
        return make_directory(placed, name, staged) && visit_placed(update, placed, name, redirect, true, NULL);
    return replace_by_link(update, placed, name, through_current(update));
}

/* What is no longer this stage's link is someone else's doing, and stays. */
static bool resolve(struct update *update, int placed, const char *name, const struct stat *staged) {
    struct stat found, current;
    if (fstatat(placed, name, &found, AT_SYMLINK_NOFOLLOW) != 0)
        return errno == ENOENT;
    bool stays = fstatat(update->stage, in_stage(update, "current"), &current, AT_SYMLINK_NOFOLLOW) == 0;
    if (!stays && errno != ENOENT)
        return false;
    if (S_ISDIR(staged->st_mode) && S_ISDIR(found.st_mode))
        return visit_placed(update, placed, name, resolve, true, stays ? &current : NULL) &&
               (stays || unlinkat(placed, name, AT_REMOVEDIR) == 0 || errno == ENOTEMPTY || errno == EEXIST);
    if (!S_ISLNK(found.st_mode))
        return true;
    const char *text = read_link(placed, name);
    if (!text || strcmp(text, through_current(update)) != 0)
        return text;
    if (!stays)
        return unlinkat(placed, name, 0) == 0;
    if (!S_ISLNK(current.st_mode))
        return linkat(update->stage, in_stage(update, "current"), update->stage, "spare", 0) == 0 &&
               renameat(update->stage, "spare", placed, name) == 0;
    text = read_link(update->stage, in_stage(update, "current"));
    return text &&
           replace_by_link(update, placed, name, *text == '/' ? text : text + strlen(rebased(update, name, "")));
}

static bool remove_old(struct update *update, int placed, const char *name, const struct stat *staged) {
    return (S_ISDIR(staged->st_mode) ? visit_placed(update, placed, name, remove_old, true, NULL)
                                     : unlinkat(placed, name, 0) == 0) ||
           errno == ENOENT;
}

/* To move a directory, or what is in it, one must be able to write to it. */
static bool move_new(struct update *update, int placed, const char *name, const struct stat *staged) {
    struct stat old;
    bool is_directory = S_ISDIR(staged->st_mode);
    if (is_directory && !make_writable(update->stage, in_stage(update, "new"), staged))
        return false;
    if (is_directory && fstatat(placed, name, &old, AT_SYMLINK_NOFOLLOW) == 0)
        return visit_placed(update, placed, name, move_new, true, staged);
    return renameat(update->stage, in_stage(update, "new"), placed, name) == 0 &&
           (!is_directory || staged->st_mode & S_IWUSR || set_attributes_at(placed, name, staged));
}

static bool needs_one_rename(const struct update *update) {
    struct dirent **found = NULL;
    struct stat old;
    int count = scandirat(update->stage, "new", &found, is_not_dots, NULL);
    bool is_one =
        count == 1 && (fstatat(update->folder, (*found)->d_name, &old, AT_SYMLINK_NOFOLLOW) == 0 ? !S_ISDIR(old.st_mode)
                                                                                                 : errno == ENOENT);
    while (count > 0)
        free(found[--count]);
    free(found);
    return is_one;
}

bool switch_versions(struct update *update) {
    int folder = update->folder, stage = update->stage;
    if (needs_one_rename(update))
        return visit_entries(update, folder, move_new);
    /* The hard link of the symbolic one shows that the file system has both kinds. */
    if (mkdirat(stage, "old", S_IRWXU) != 0 || symlinkat("old", stage, "first") != 0 ||
        linkat(stage, "first", stage, "second", 0) != 0 || !visit_entries(update, folder, keep_old)) {
        if (errno != EPERM && errno != EOPNOTSUPP && errno != ENOSYS)
            return false;
        /* Without links, a kill can leave part of one version, but still no mix of two. */
        *update->path = '\0';
        return visit_entries(update, folder, remove_old) && visit_entries(update, folder, move_new);
    }
    mode_t passable = S_IRWXU | S_IXGRP | S_IXOTH;
    return visit_entries(update, -1, rebase_new) && fchmodat(stage, "old", passable, 0) == 0 &&
           fchmodat(stage, "new", passable, 0) == 0 && (update->keeps_stage_private || fchmod(stage, passable) == 0) &&
           renameat(stage, "first", stage, "current") == 0 && visit_entries(update, folder, redirect) &&
           replace_by_link(update, stage, "current", "new");
}

bool resolve_links(struct update *update) {
    *update->path = '\0';
    if (!read_link(update->stage, "current"))
        return errno == ENOENT;
    return (unlinkat(update->stage, "spare", 0) == 0 || errno == ENOENT) &&
           visit_entries(update, update->folder, resolve) && unlinkat(update->stage, "current", 0) == 0;
}
