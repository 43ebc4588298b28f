#include "core/link/plugin_file.h"

#include "core/link/plugin_folders.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define PLUGIN_SYMBOL "ncclNetPlugin_v12"
enum { NEWEST_CONCEIVABLE_VERSION = 20 };

/* A program may link a plugin in without exporting it. */
extern const ncclNet_v12_t ncclNetPlugin_v12 __attribute__((weak, visibility("default")));

static bool is_complete(const ncclNet_v12_t *p) {
    return p->name && p->init && p->devices && p->getProperties && p->listen && p->connect && p->accept && p->regMr &&
           p->deregMr && p->isend && p->irecv && p->test && p->closeSend && p->closeRecv && p->closeListen;
}

static void explain_missing_symbol(void *library, struct tutti_plugin_file *file) {
    tutti_append(file->problem, sizeof file->problem, "%s does not export " PLUGIN_SYMBOL, file->origin);
    for (int version = NEWEST_CONCEIVABLE_VERSION; version > 0; version--) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
        if (dlsym(library, symbol)) {
            tutti_append(file->problem, sizeof file->problem, ", only version %d of the ABI", version);
            return;
        }
    }
}

static void take_table(void *library, const ncclNet_v12_t *table, struct tutti_plugin_file *file) {
    file->exists = true;
    *file->problem = '\0';
    if (!table)
        explain_missing_symbol(library, file);
    else if (!is_complete(table))
        tutti_append(file->problem, sizeof file->problem, "%s leaves a required member of " PLUGIN_SYMBOL " null",
                     file->origin);
    else
        file->plugin = table;
}

static bool is_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode);
}

/* The dynamic linker starts its message with the bare name only if its search found nothing. */
static bool was_found(const char *name, const char *error) {
    size_t length = strlen(name);
    return strchr(name, '/') ? is_file(name) : strncmp(error, name, length) != 0 || error[length] != ':';
}

static void open_file(const char *name, struct tutti_plugin_file *file) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library) {
        struct link_map *map = NULL;
        snprintf(file->origin, sizeof file->origin, "%s", dlinfo(library, RTLD_DI_LINKMAP, &map) ? name : map->l_name);
        take_table(library, dlsym(library, PLUGIN_SYMBOL), file);
        return;
    }
    const char *error = dlerror();
    file->exists = was_found(name, error);
    if (file->exists)
        snprintf(file->problem, sizeof file->problem, "%.400s was found but does not load: %s", name, error);
    else if (!*file->problem)
        snprintf(file->problem, sizeof file->problem, "no such file: %s", error);
}

static void search(const char *name, struct tutti_plugin_file *file) {
    char path[PATH_MAX];
    open_file(name, file);
    for (int index = 0; !file->exists && !strchr(name, '/') && tutti_plugin_folder(index, path); index++) {
        tutti_append(path, sizeof path, "/%s", name);
        open_file(path, file);
    }
}

void tutti_plugin_file_load(const char *item, struct tutti_plugin_file *file) {
    *file = (struct tutti_plugin_file){0};
    if (strcasecmp(item, "STATIC_PLUGIN") == 0) {
        snprintf(file->origin, sizeof file->origin, "the program");
        take_table(RTLD_DEFAULT, &ncclNetPlugin_v12 ? &ncclNetPlugin_v12 : dlsym(RTLD_DEFAULT, PLUGIN_SYMBOL), file);
        return;
    }
    search(item, file);
    if (file->exists || strchr(item, '/') || strstr(item, ".so"))
        return;
    *file->problem = '\0';
    for (const char *family = "rn"; *family && !file->exists; family++) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "lib%cccl-net-%s.so", *family, item);
        search(name, file);
    }
}
