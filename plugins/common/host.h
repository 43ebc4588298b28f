/* What a plugin gets from the library that loaded it: a logger, and settings. */
#ifndef TUTTI_COMMON_HOST_H
#define TUTTI_COMMON_HOST_H

#include <stdatomic.h>
#include <tutti/net.h>

/* Stored by init, and used from any thread. */
extern _Atomic(ncclDebugLogger_t) tutti_plugin_logger;

#define TUTTI_PLUGIN_LOG(level, ...)                                                                                   \
    atomic_load (&tutti_plugin_logger)(level, NCCL_NET, __FILE__, __LINE__, __VA_ARGS__)
/* Logs the cause, and has the value of result. */
#define TUTTI_PLUGIN_FAIL(result, ...) (TUTTI_PLUGIN_LOG(NCCL_LOG_WARN, __VA_ARGS__), (result))

void tutti_plugin_set_logger(ncclDebugLogger_t logger);

/* Null if unset or empty. Call it from init only: on other threads it could race with the program's setenv. */
const char *tutti_plugin_setting(const char *name);

/* Leaves *value alone if the setting is unset. */
ncclResult_t tutti_plugin_number(const char *name, int least, int most, int *value);

/* Where settings come from, if not from the environment. The core sets this for a plugin that is linked in, which
 * spares it from copying config files into the environment. */
extern const char *(*tutti_plugin_setting_source)(const char *name);

#endif
