#include "core/backend/profiler.h"

#include "core/transport/plugin/logger.h"
#include "core/util/log.h"
#include "core/util/system.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <strings.h>
#include <sys/auxv.h>

/* A process has one mask, as in NCCL: some plugins write it only in their first init, and some at any time. */
static int wanted_events;

/* RCCL's plugins take a kernel's clock to run at 100 MHz, and NCCL's take it to count nanoseconds. */
enum { RCCL_TICK = 10 };

struct search {
    struct tutti_profiler found;
    char problems[TUTTI_MESSAGE_BYTES];
    bool has_met_file; /* of a profiler's name */
};

static const struct tutti_profiler_table *find_table(void *library, int version) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
    return dlsym(library, symbol);
}

static const char *name_file(void *library) {
    struct link_map *map = NULL;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 && *map->l_name ? map->l_name : "the program";
}

/* Closes the library, unless it has a table. */
static bool take_table(void *library, struct tutti_profiler *profiler) {
    for (int version = TUTTI_NEWEST_PROFILER; version >= TUTTI_OLDEST_PROFILER; version--) {
        const struct tutti_profiler_table *table = find_table(library, version);
        if (!table || !table->init)
            continue;
        profiler->library = library;
        profiler->table = table;
        profiler->version = version;
        return true;
    }
    dlclose(library);
    return false;
}

/* A null name is the program. The dynamic linker starts its message with a bare name only if it found no such file. */
static bool try_file(struct search *search, const char *name) {
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    const char *error = library ? NULL : dlerror();
    if (library && take_table(library, &search->found))
        return true;
    search->has_met_file |= !error || !name || strncmp(error, name, strlen(name)) != 0;
    if (error)
        tutti_append(search->problems, sizeof search->problems, " [%s]", error);
    else
        tutti_append(search->problems, sizeof search->problems, " [%s exports none of ncclProfiler_v%d to _v%d]",
                     name ? name : "the program", TUTTI_OLDEST_PROFILER, TUTTI_NEWEST_PROFILER);
    return false;
}

static bool try_names(struct search *search, const char *given) {
    if (given && strcasecmp(given, "STATIC_PLUGIN") == 0)
        return try_file(search, NULL);
    if (given && try_file(search, given))
        return true;
    for (const char *vendor = "rn"; *vendor && !(given && strchr(given, '/')); vendor++) {
        char name[PATH_MAX];
        snprintf(name, sizeof name, "lib%cccl-profiler%s%s.so", *vendor, given ? "-" : "", given ? given : "");
        if (try_file(search, name))
            return true;
    }
    return false;
}

static bool try_network(struct search *search, const void *network_table) {
    Dl_info holder;
    struct link_map *map = NULL;
    void *library = dladdr1(network_table, &holder, (void **)&map, RTLD_DL_LINKMAP) && *map->l_name
                        ? dlopen(map->l_name, RTLD_NOW | RTLD_NOLOAD)
                        : NULL;
    return library && take_table(library, &search->found);
}

/* A fully static program loads a file only if the user names it. */
ncclResult_t tutti_profiler_load(const struct tutti_settings *settings, const void *network_table,
                                 struct tutti_profiler **loaded) {
    const char *given = settings->profiler_plugin;
    struct search search = {0};
    if (given ? strcasecmp(given, "none") == 0 : !getauxval(AT_BASE))
        return ncclSuccess;
    tutti_lock(TUTTI_LOCK_ENVIRONMENT); /* for its constructors */
    const bool has_named = try_names(&search, given), has_any = has_named || try_network(&search, network_table);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    if (!has_named && (given || search.has_met_file))
        tutti_warn_once("the profiler plugin%s%s is not used:%s", given ? " " : "", given ? given : "",
                        search.problems);
    if (!has_any)
        return ncclSuccess;
    if (!(*loaded = malloc(sizeof **loaded))) {
        dlclose(search.found.library);
        return TUTTI_OUT_OF_MEMORY("a profiler");
    }
    memcpy(*loaded, &search.found, sizeof search.found);
    return ncclSuccess;
}

static void log_for_profiler(ncclDebugLogLevel level, const char *text) {
    tutti_log(level, "%s", text);
}

static bool call_init(struct tutti_profiler *profiler, const struct tutti_profiled_comm *comm, bool has_amd_gpu) {
    const struct tutti_profiler_table *table = profiler->table;
    const char *file = name_file(profiler->library);
    ncclDebugLogger_t logger = tutti_logger_for(table, log_for_profiler);
    tutti_settings_export(comm->settings);
    profiler->rank = comm->rank;
    profiler->host_tick = has_amd_gpu || strncmp(basename(file), "librccl", strlen("librccl")) == 0 ? RCCL_TICK : 1;
    ncclResult_t result = profiler->version == 4
                              ? table->init_v4(&profiler->context, &wanted_events, comm->name, comm->id, comm->hosts,
                                               comm->nranks, comm->rank, logger)
                              : table->init(&profiler->context, comm->id, &wanted_events, comm->name, comm->hosts,
                                            comm->nranks, comm->rank, logger);
    if (result)
        tutti_warn_once("the profiler plugin %s is not used: its init returned error %d", file, (int)result);
    else
        tutti_log(NCCL_LOG_INFO, "rank %d uses the profiler %s (%s, version %d), which wants the events %#x",
                  comm->rank, table->name ? table->name : "", file, profiler->version,
                  __atomic_load_n(&wanted_events, __ATOMIC_RELAXED));
    return !result;
}

void tutti_profiler_start(struct tutti_profiler *profiler, const struct tutti_profiled_comm *comm, bool has_amd_gpu) {
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    if (profiler->state == TUTTI_PROFILER_LOADED)
        profiler->state = call_init(profiler, comm, has_amd_gpu) ? TUTTI_PROFILER_STARTED : TUTTI_PROFILER_REFUSED;
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
}

/* As NCCL does, this finalizes only a context that is not null, and unloads the plugin with its last communicator. */
void tutti_profiler_free(struct tutti_profiler *profiler) {
    if (!profiler)
        return;
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    if (profiler->state == TUTTI_PROFILER_STARTED && profiler->context)
        profiler->table->finalize(profiler->context);
    dlclose(profiler->library);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    free(profiler);
}

int tutti_profiler_mask(const struct tutti_profiler *profiler) {
    return profiler->state == TUTTI_PROFILER_STARTED ? __atomic_load_n(&wanted_events, __ATOMIC_RELAXED) : 0;
}

/* Version 4 has no events for the API, so the parent of a Coll or a P2p is its Group. */
static bool adapt_to_v4(struct tutti_event *event) {
    const uint64_t type = event->type;
    if (type == TUTTI_EVENT_COLL || type == TUTTI_EVENT_P2P)
        event->parent = type == TUTTI_EVENT_COLL ? event->coll.group : event->p2p.group;
    event->type_v4 = (uint8_t)type;
    return type < TUTTI_EVENT_GROUP_API;
}

void *tutti_profiler_start_event(const struct tutti_profiler *profiler, struct tutti_event event) {
    void *handle = NULL;
    event.rank = profiler->rank;
    if (profiler->version > 4 || adapt_to_v4(&event))
        profiler->table->start_event(profiler->context, &handle, &event);
    return handle;
}

void tutti_profiler_record_state(const struct tutti_profiler *profiler, void *handle, enum tutti_event_state state,
                                 uint64_t clock) {
    if (handle)
        profiler->table->record_state(handle, state, &(union tutti_event_state_arguments){clock});
}

void tutti_profiler_stop_event(const struct tutti_profiler *profiler, void *handle) {
    if (handle)
        profiler->table->stop_event(handle);
}
