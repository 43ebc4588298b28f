/* Messages, and the last error. Whoever first sees a failure reports it here; callers only pass the result up. */
#ifndef TUTTI_UTIL_LOG_H
#define TUTTI_UTIL_LOG_H

#include <stdarg.h>
#include <tutti/net.h>

enum { TUTTI_MESSAGE_BYTES = 1024 };

#define TUTTI_PRINTF(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* Puts in the host name for %h, and the pid for %p. */
void tutti_expand_path(const char *pattern, char path[PATH_MAX]);
/* file is such a pattern. Null means stderr. */
void tutti_log_configure(ncclDebugLogLevel level, const char *file);

TUTTI_PRINTF(2) void tutti_log(ncclDebugLogLevel level, const char *format, ...);
/* Prints a given text once per process. */
TUTTI_PRINTF(1) void tutti_warn_once(const char *format, ...);

/* Warns, and makes the text the last error. */
TUTTI_PRINTF(1) __attribute__((cold)) void tutti_report(const char *format, ...);
/* The same, as an expression with the value of result. */
#define TUTTI_FAIL(result, ...) (tutti_report(__VA_ARGS__), (result))
#define TUTTI_OUT_OF_MEMORY(what) TUTTI_FAIL(ncclSystemError, "out of memory for " what)

/* For an error that has been printed already. */
void tutti_set_last_error(const char *text);
/* The calling thread's own, or else the newest of any thread. */
const char *tutti_last_error(void);

/* Adds to the text in a buffer, and cuts what does not fit. */
TUTTI_PRINTF(3) void tutti_append(char *buffer, size_t size, const char *format, ...);

#endif
