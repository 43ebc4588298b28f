/* Loads the shared object that an item of NCCL_NET_PLUGIN names, and finds its newest ncclNetPlugin_vN table. */
#include "core/transport/plugin/folders.h"
#include "core/transport/plugin/network.h"

#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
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
static void *find_own_symbol(void *library, const void *table, const char *symbol) {
    void *found = dlsym(library, symbol);
    Dl_info definer, plugin;
    return found && dladdr(found, &definer) && dladdr(table, &plugin) && definer.dli_fbase == plugin.dli_fbase ? found
                                                                                                               : NULL;
}

static bool declares(void *library, const void *table, const char *symbol) {
    const int *flag = find_own_symbol(library, table, symbol);
    return flag && *flag;
}

static void take_table(void *library, struct tutti_plugin_file *file) {
    struct tutti_plugin plugin = {.version = file->newest_version};
    file->exists = true;
    *file->problem = '\0';
    while (plugin.version >= TUTTI_OLDEST_ABI && !(plugin.table = find_table(library, plugin.version)))
        plugin.version--;
    plugin.close_ends_requests = declares(library, plugin.table, "tuttiNetCloseEndsRequests");
    *(void **)&plugin.find_socket = find_own_symbol(library, plugin.table, "tuttiNetFindSocket");
    file->is_own = declares(library, plugin.table, "tuttiNetIsOwnPlugin");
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

/* Replaces what `file` held, except for the first report of a missing file. Returns the library, if it loads. */
static void *open_file(const char *name, struct tutti_plugin_file *file) {
    if (file->exists)
        *file = (struct tutti_plugin_file){.newest_version = file->newest_version};
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (library) {
        struct link_map *map = NULL;
        snprintf(file->origin, sizeof file->origin, "%s", dlinfo(library, RTLD_DI_LINKMAP, &map) ? name : map->l_name);
        take_table(library, file);
        return library;
    }
    const char *error = dlerror();
    file->exists = was_found(name, error);
    if (file->exists)
        snprintf(file->problem, sizeof file->problem, "%.400s was found but does not load: %s", name, error);
    else if (!*file->problem)
        snprintf(file->problem, sizeof file->problem, "no such file: %s", error);
    return NULL;
}

static bool is_vendors(const struct tutti_plugin_file *file) {
    return file->exists && !file->is_own;
}

static void open_in_folder(const char *folder, const char *name, struct tutti_plugin_file *file) {
    char path[PATH_MAX] = "";
    tutti_append(path, sizeof path, "%s/%s", folder, name);
    open_file(path, file);
}

/* The dynamic linker stops at Tutti's own plugin if that is loaded already, or comes earlier on its path. */
static bool find_vendors(const char *name, struct tutti_plugin_file *file) {
    void *library = open_file(name, file);
    Dl_serinfo size, *path;
    if (!file->is_own || dlinfo(library, RTLD_DI_SERINFOSIZE, &size) != 0 || !(path = malloc(size.dls_size)))
        return is_vendors(file);
    *path = size;
    unsigned count = dlinfo(library, RTLD_DI_SERINFO, path) == 0 ? path->dls_cnt : 0;
    const Dl_serpath *folders = path->dls_serpath;
    for (unsigned i = 0; i < count && !is_vendors(file); i++)
        open_in_folder(folders[i].dls_name, name, file);
    free(path);
    return is_vendors(file);
}

/* Tutti's folders come last, and whatever is in them counts. */
static void search(const char *const *names, int count, bool own_only, struct tutti_plugin_file *file) {
    char folder[PATH_MAX];
    for (int i = 0; i < count && !own_only; i++)
        if (find_vendors(names[i], file))
            return;
    for (int i = 0; i < count; i++)
        if (open_file(names[i], file) && file->is_own)
            return;
    for (int i = 0; i < count; i++) {
        for (int index = 0; tutti_plugin_folder(index, folder); index++) {
            open_in_folder(folder, names[i], file);
            if (file->exists)
                return;
        }
    }
}

static void load(const char *item, int newest_version, bool own_only, struct tutti_plugin_file *file) {
    *file = (struct tutti_plugin_file){.newest_version = newest_version};
    if (strcasecmp(item, "STATIC_PLUGIN") == 0) {
        snprintf(file->origin, sizeof file->origin, "the program");
        take_table(RTLD_DEFAULT, file);
        return;
    }
    if (strchr(item, '/')) {
        open_file(item, file);
        return;
    }
    search(&item, 1, own_only, file);
    if (file->exists || strstr(item, ".so"))
        return;
    char rccl[NAME_MAX + 1], nccl[NAME_MAX + 1];
    snprintf(rccl, sizeof rccl, "librccl-net-%.200s.so", item);
    snprintf(nccl, sizeof nccl, "libnccl-net-%.200s.so", item);
    *file->problem = '\0';
    search((const char *[]){rccl, nccl}, 2, own_only, file);
}

void tutti_plugin_file_load(const char *item, int newest_version, struct tutti_plugin_file *file) {
    load(item, newest_version, false, file);
}

void tutti_plugin_file_load_own(const char *item, int newest_version, struct tutti_plugin_file *file) {
    load(item, newest_version, true, file);
}
