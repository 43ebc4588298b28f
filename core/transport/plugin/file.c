/* Loads the shared object that an item of NCCL_NET_PLUGIN names, and finds its newest ncclNetPlugin_vN table. */
#include "core/transport/plugin/folders.h"
#include "core/transport/plugin/network.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { NEWEST_CONCEIVABLE_VERSION = 20 };

/* A program may link a plugin in without exporting it. */
#define IF_LINKED_IN __attribute__((weak, visibility("default")))
extern const char ncclNetPlugin_v6[] IF_LINKED_IN, ncclNetPlugin_v7[] IF_LINKED_IN, ncclNetPlugin_v8[] IF_LINKED_IN,
    ncclNetPlugin_v9[] IF_LINKED_IN, ncclNetPlugin_v10[] IF_LINKED_IN, ncclNetPlugin_v11[] IF_LINKED_IN,
    ncclNetPlugin_v12[] IF_LINKED_IN;

static const void *find_table(void *library, int version) {
    const void *const linked_in[NEWEST_CONCEIVABLE_VERSION + 1] = {[TUTTI_OLDEST_ABI] = ncclNetPlugin_v6,
                                                                   ncclNetPlugin_v7,
                                                                   ncclNetPlugin_v8,
                                                                   ncclNetPlugin_v9,
                                                                   ncclNetPlugin_v10,
                                                                   ncclNetPlugin_v11,
                                                                   ncclNetPlugin_v12};
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    return library == RTLD_DEFAULT && linked_in[version] ? linked_in[version] : dlsym(library, symbol);
}

static void explain_missing_table(void *library, struct tutti_plugin_file *file) {
    tutti_append(file->problem, sizeof file->problem, "%s exports none of ncclNetPlugin_v%d to _v%d", file->origin,
                 TUTTI_OLDEST_ABI, file->newest_version);
    for (int version = NEWEST_CONCEIVABLE_VERSION; version > 0; version--)
        if (find_table(library, version))
            tutti_append(file->problem, sizeof file->problem, "; it has version %d", version);
}

/* The symbol counts only if the plugin itself defines it, and not a library that the plugin depends on. */
static bool promises_to_end_requests(void *library, const void *table) {
    const int *promise = dlsym(library, "tuttiNetCloseEndsRequests");
    Dl_info promiser, plugin;
    return promise && *promise && dladdr(promise, &promiser) && dladdr(table, &plugin) &&
           promiser.dli_fbase == plugin.dli_fbase;
}

static void take_table(void *library, struct tutti_plugin_file *file) {
    struct tutti_plugin plugin = {.version = file->newest_version};
    file->exists = true;
    *file->problem = '\0';
    while (plugin.version >= TUTTI_OLDEST_ABI && !(plugin.table = find_table(library, plugin.version)))
        plugin.version--;
    plugin.close_ends_requests = promises_to_end_requests(library, plugin.table);
    const char *missing = plugin.table ? tutti_plugin_adapt(&plugin, false) : NULL;
    if (!plugin.table)
        explain_missing_table(library, file);
    else if (missing)
        tutti_append(file->problem, sizeof file->problem, "%s leaves the member `%s` of its table null", file->origin,
                     missing);
    else
        file->plugin = plugin;
}

static bool is_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && !S_ISDIR(status.st_mode);
}

/* The dynamic linker starts its message with the name as it was given only if its search found nothing. */
static bool was_found(const char *name, const char *error) {
    size_t length = strlen(name);
    return strchr(name, '/') ? is_file(name) : strncmp(error, name, length) != 0 || error[length] != ':';
}

static void open_file(const char *name, struct tutti_plugin_file *file) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library) {
        struct link_map *map = NULL;
        snprintf(file->origin, sizeof file->origin, "%s", dlinfo(library, RTLD_DI_LINKMAP, &map) ? name : map->l_name);
        take_table(library, file);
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

void tutti_plugin_file_load(const char *item, int newest_version, struct tutti_plugin_file *file) {
    *file = (struct tutti_plugin_file){.newest_version = newest_version};
    if (strcasecmp(item, "STATIC_PLUGIN") == 0) {
        snprintf(file->origin, sizeof file->origin, "the program");
        take_table(RTLD_DEFAULT, file);
        return;
    }
    search(item, file);
    if (file->exists || strchr(item, '/') || strstr(item, ".so"))
        return;
    *file->problem = '\0';
    for (const char *vendor = "rn"; *vendor && !file->exists; vendor++) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "lib%cccl-net-%s.so", *vendor, item);
        search(name, file);
    }
}
