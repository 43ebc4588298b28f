#include "plugins/common/host.h"

#include <stdlib.h>

static void log_nothing(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format,
                        ...) {
}

_Atomic(ncclDebugLogger_t) tutti_plugin_logger = log_nothing;
const char *(*tutti_plugin_setting_source)(const char *name);

void tutti_plugin_set_logger(ncclDebugLogger_t logger) {
    tutti_plugin_logger = logger ? logger : log_nothing;
}

const char *tutti_plugin_setting(const char *name) {
    const char *value = tutti_plugin_setting_source ? tutti_plugin_setting_source(name) : getenv(name);
    return value && *value ? value : NULL;
}
