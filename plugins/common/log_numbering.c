#include "plugins/common/log_numbering.h"

#include <dlfcn.h>
#include <link.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { RCCL_WARN = NCCL_LOG_WARN + 1, MESSAGE_BYTES = 1024 };

static _Atomic(ncclDebugLogger_t) renumbered_logger;

__attribute__((format(printf, 5, 6))) static void log_one_higher(ncclDebugLogLevel level, unsigned long flags,
                                                                 const char *file, int line, const char *format, ...) {
    char text[MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    atomic_load (&renumbered_logger)(level + 1, flags, file, line, "%s", text);
}

/* RCCL 2.27.7 exists with both numberings, so its version does not tell. But a library keeps each warning as its last
 * error, and prints no message that is for no subsystem. The earlier error is put back. */
static bool warns_at_three(ncclDebugLogger_t logger) {
    static const char probe[] = "Which level is this?";
    char earlier[MESSAGE_BYTES];
    Dl_info holder;
    struct link_map *map = NULL;
    void *library = dladdr1((void *)logger, &holder, (void **)&map, RTLD_DL_LINKMAP)
                        ? dlopen(*map->l_name ? map->l_name : NULL, RTLD_LAZY | RTLD_NOLOAD)
                        : NULL;
    __typeof__(ncclGetLastError) *get_last_error = library ? dlsym(library, "ncclGetLastError") : NULL;
    if (library)
        dlclose(library);
    if (!get_last_error)
        return false;
    snprintf(earlier, sizeof earlier, "%s", get_last_error(NULL));
    logger((ncclDebugLogLevel)RCCL_WARN, 0, __FILE__, __LINE__, "%s", probe);
    if (!strstr(get_last_error(NULL), probe))
        return false;
    logger((ncclDebugLogLevel)RCCL_WARN, 0, __FILE__, __LINE__, "%s", earlier);
    return true;
}

ncclDebugLogger_t tutti_plugin_adapt_logger(ncclDebugLogger_t logger) {
    if (!logger || (logger != renumbered_logger && !warns_at_three(logger)))
        return logger;
    renumbered_logger = logger;
    return log_one_higher;
}
