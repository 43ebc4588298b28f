/* The shared libraries that a program needs, as ldd finds them. */
#include "tools/tutti/bcast_list.h"
#include "tools/tutti/output.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_below(const char *path, const char *folder) {
    size_t length = strlen(folder);
    while (length && folder[length - 1] == '/')
        length--;
    return strncmp(path, folder, length) == 0 && path[length] == '/';
}

/* By its name as given, or as resolved. */
static bool is_excluded(const char *path, const char *folders) {
    char real_path[PATH_MAX], folder[PATH_MAX], real_folder[PATH_MAX];
    bool is_resolved = realpath(path, real_path);
    for (; *(folders += strspn(folders, ",")); folders += strcspn(folders, ",")) {
        snprintf(folder, sizeof folder, "%.*s", (int)strcspn(folders, ","), folders);
        if ((is_below(path, folder) && !strstr(path, "/../")) ||
            (is_resolved && realpath(folder, real_folder) && is_below(real_path, real_folder)))
            return true;
    }
    return false;
}

/* A line is "NAME => PATH (ADDRESS)", or "NAME => not found". What is named by its path has no arrow. */
static bool add_library(struct list *list, char *line, const char *program, const char *excluded) {
    char *name = line + strspn(line, "\t "), *arrow = strstr(name, " => "), *address = strstr(name, " (0x");
    const char *path = arrow ? arrow + strlen(" => ") : name;
    struct stat status;
    if (arrow)
        *arrow = '\0';
    if (arrow && !address) {
        complain("%s needs %s, which is not found", program, name);
        return false;
    }
    if (!address)
        return true;
    *address = '\0';
    if (!strchr(path, '/') || strstr(name, "/ld-") || is_excluded(path, excluded))
        return true;
    if (strchr(name, '/')) {
        complain("cannot send %s: %s asks for it by that path. If the nodes have it there, --exclude its directory",
                 name, program);
        return false;
    }
    if (stat(path, &status) == 0)
        return list_add(list, path, name, &status, 1);
    complain("cannot read %s: %s", path, strerror(errno));
    return false;
}

/* Gives its output and its complaints, or null with errno set. */
static FILE *start_ldd(const char *program, pid_t *child) {
    int ends[2];
    posix_spawn_file_actions_t actions;
    if (pipe2(ends, O_CLOEXEC) != 0)
        return NULL;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    /* If it is ignored, ldd's status is lost. */
    signal(SIGCHLD, SIG_DFL);
    setenv("LC_ALL", "C", 1);
    int error = posix_spawnp(child, "ldd", &actions, NULL, (char *[]){"ldd", "--", (char *)program, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (!error)
        return fdopen(ends[0], "r");
    close(ends[0]);
    errno = error;
    return NULL;
}

bool list_libraries(struct list *list, const char *program, const char *excluded) {
    struct stat folder = {.st_mode = S_IFDIR | 0755, .st_mtim = list->entries->modified};
    if (!S_ISREG(list->entries->mode)) {
        complain("--send-libs needs a program, and %s is a directory", program);
        return false;
    }
    pid_t child;
    FILE *output = start_ldd(program, &child);
    if (!output) {
        complain("--send-libs needs ldd: %s", strerror(errno));
        return false;
    }
    bool ok = list_add(list, program, "libraries", &folder, 0), is_static = false;
    char line[2 * PATH_MAX] = "";
    while (fgets(line, sizeof line, output)) {
        is_static |= strstr(line, "not a dynamic executable") != NULL;
        ok = ok && add_library(list, line, program, excluded);
    }
    fclose(output);
    int status = 0;
    waitpid(child, &status, 0);
    if (ok && status && !is_static)
        complain("ldd failed on %s: %.*s", program, (int)strcspn(line, "\n"), line);
    return ok && (!status || is_static);
}
