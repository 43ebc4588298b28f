#include "plugins/common/host.h"

#include <stdlib.h>
#include <string.h>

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

ncclResult_t tutti_plugin_number(const char *name, int least, int most, int *value) {
    const char *text = tutti_plugin_setting(name);
    if (!text)
        return ncclSuccess;
    char *end;
    long number = strtol(text, &end, text[0] == '0' && (text[1] == 'x' || text[1] == 'X') ? 16 : 10);
    if (end == text || end[strspn(end, " \t\r\n")] || number < least || number > most)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "%s=%s is not a whole number from %d to %d", name, text, least,
                                 most);
    *value = (int)number;
    return ncclSuccess;
}
