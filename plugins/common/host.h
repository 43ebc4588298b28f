/* Gives a plugin the logger and the settings of the library that loaded it. */
#ifndef TUTTI_COMMON_HOST_H
#define TUTTI_COMMON_HOST_H

#include <stdatomic.h>
#include <tutti/net.h>

/* Init stores the logger, and any thread may use it. */
extern _Atomic(ncclDebugLogger_t) tutti_plugin_logger;

/* By default NCCL and RCCL drop a message that is for NCCL_NET alone, even a warning. */
#define TUTTI_PLUGIN_LOG(level, ...)                                                                                   \
    atomic_load (&tutti_plugin_logger)(level,                                                                          \
                                       (unsigned long)((level) == NCCL_LOG_WARN ? NCCL_ALL : NCCL_INIT | NCCL_NET),    \
                                       __FILE__, __LINE__, __VA_ARGS__)
/* Logs the cause, and has the value of result. */
#define TUTTI_PLUGIN_FAIL(result, ...) (TUTTI_PLUGIN_LOG(NCCL_LOG_WARN, __VA_ARGS__), (result))

void tutti_plugin_set_logger(ncclDebugLogger_t logger);

/* Returns null if the setting is unset or empty. Call it from init only: it can race with the program's setenv. */
const char *tutti_plugin_setting(const char *name);

/* Leaves *value alone if the setting is unset. */
ncclResult_t tutti_plugin_number(const char *name, int least, int most, int *value);

/* If this is set, settings come from it and not from the environment. The core sets it for a plugin that is linked in,
 * so that config files need not be copied into the environment. */
extern const char *(*tutti_plugin_setting_source)(const char *name);

#endif
