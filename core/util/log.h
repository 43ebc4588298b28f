/* Logging, and the text that ncclGetLastError returns. The function that first sees a failure reports it here, and its
 * callers only pass the result up. */
#ifndef TUTTI_UTIL_LOG_H
#define TUTTI_UTIL_LOG_H

#include <stdarg.h>
#include <stdio.h>
#include <tutti/net.h>

enum { TUTTI_MESSAGE_BYTES = 1024 };

#define TUTTI_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
/* In a variadic function whose last named parameter is `format`, this formats the arguments into a buffer. */
#define TUTTI_FORMAT(text, size, format)                                                                               \
    do {                                                                                                               \
        va_list arguments;                                                                                             \
        va_start(arguments, format);                                                                                   \
        vsnprintf(text, size, format, arguments);                                                                      \
        va_end(arguments);                                                                                             \
    } while (0)

/* Expands %h in the pattern to the host name, and %p to the pid. */
void tutti_expand_path(const char *pattern, char path[PATH_MAX]);
/* Sets the log's level and its file, which is a pattern for tutti_expand_path. A null file means stderr. */
void tutti_log_configure(ncclDebugLogLevel level, const char *file);

TUTTI_PRINTF(2) void tutti_log(ncclDebugLogLevel level, const char *format, ...);
/* Prints a warning, unless the process has printed the same text among its last 64 such warnings. */
TUTTI_PRINTF(1) void tutti_warn_once(const char *format, ...);

/* Prints a warning, and makes its text the last error. */
TUTTI_PRINTF(1) __attribute__((cold)) void tutti_report(const char *format, ...);
/* Calls tutti_report, and evaluates to `result`. */
#define TUTTI_FAIL(result, ...) (tutti_report(__VA_ARGS__), (result))
#define TUTTI_OUT_OF_MEMORY(what) TUTTI_FAIL(ncclSystemError, "out of memory for " what)

/* Sets the last error without printing it. */
void tutti_set_last_error(const char *text);
/* Returns the calling thread's last error, or if it has none, the newest error of any thread. */
const char *tutti_last_error(void);

/* Appends to the string in a buffer, and truncates what does not fit. */
TUTTI_PRINTF(3) void tutti_append(char *buffer, size_t size, const char *format, ...);

#endif
