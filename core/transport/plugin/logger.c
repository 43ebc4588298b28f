#include "core/transport/plugin/logger.h"

#include "core/util/log.h"

#include <stdatomic.h>

enum numbering { UNKNOWN, NCCL, RCCL };
enum { RCCL_ERROR = 1, RCCL_WARN = 3, RCCL_INFO = 4 };

#define LOGGERS(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
enum { LOGGER_COUNT = 8 };

static struct listener {
    const void *table;
    tutti_log_sink *_Atomic sink;
    _Atomic enum numbering numbering;
} listeners[LOGGER_COUNT];

/* The first warning at 2 or information at 4 shows the numbering. Level 3 is NCCL's INFO and RCCL's WARN, and until the
 * numbering is known the flags decide, since a warning names all subsystems. */
static enum numbering infer_numbering(int level, unsigned long flags) {
    if (level == NCCL_LOG_WARN || (level == NCCL_LOG_INFO && (int)flags != NCCL_ALL))
        return NCCL;
    return level == RCCL_INFO ? RCCL : UNKNOWN;
}

/* No plugin logs at NCCL's ABORT, so RCCL's INFO overrules an earlier guess. Until the numbering is known, level 1 is
 * taken for NCCL's VERSION, with which some plugins begin. */
static ncclDebugLogLevel translate(struct listener *listener, int level, unsigned long flags) {
    if (listener->numbering == UNKNOWN || level == RCCL_INFO)
        listener->numbering = infer_numbering(level, flags);
    const enum numbering known = listener->numbering;
    if (known != NCCL)
        return level == RCCL_WARN || (level == RCCL_ERROR && known == RCCL) ? NCCL_LOG_WARN
               : level <= RCCL_INFO                                         ? NCCL_LOG_INFO
                                                                            : NCCL_LOG_TRACE;
    return level == NCCL_LOG_WARN ? NCCL_LOG_WARN : level == NCCL_LOG_TRACE ? NCCL_LOG_TRACE : NCCL_LOG_INFO;
}

/* Information for no subsystem is never shown, as in NCCL. Tutti's plugins probe their library with such a message. */
__attribute__((format(printf, 4, 0), noinline)) static void
hear(struct listener *listener, int given, unsigned long flags, const char *format, va_list arguments) {
    char text[TUTTI_MESSAGE_BYTES];
    const ncclDebugLogLevel level = translate(listener, given, flags);
    vsnprintf(text, sizeof text, format, arguments);
    if (flags || level == NCCL_LOG_WARN)
        atomic_load (&listener->sink)(level, text);
}

#define DEFINE_LOGGER(index)                                                                                           \
    TUTTI_PRINTF(5)                                                                                                    \
    static void logger_##index(ncclDebugLogLevel level, unsigned long flags, const char *file, int line,               \
                               const char *format, ...) {                                                              \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        hear(&listeners[index], (int)level, flags, format, arguments);                                                 \
        va_end(arguments);                                                                                             \
    }
LOGGERS(DEFINE_LOGGER)

/* Further plugins share the last logger. */
ncclDebugLogger_t tutti_logger_for(const void *table, tutti_log_sink *sink) {
#define NAME_LOGGER(index) logger_##index,
    static const ncclDebugLogger_t loggers[LOGGER_COUNT] = {LOGGERS(NAME_LOGGER)};
    int index = 0;
    while (index < LOGGER_COUNT - 1 && listeners[index].table && listeners[index].table != table)
        index++;
    if (listeners[index].table != table)
        listeners[index].numbering = UNKNOWN;
    listeners[index].table = table;
    listeners[index].sink = sink;
    return loggers[index];
}
