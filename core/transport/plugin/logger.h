/* The loggers that plugins are given. A plugin passes the levels of the header that it was built with, and there are
 * two numberings: NCCL's, and RCCL's since ROCm 7.2, which put ERROR at 1 and moved the others up. Nothing that a
 * plugin exports says which it has, so each plugin gets a logger of its own, which learns that from the messages. */
#ifndef TUTTI_TRANSPORT_PLUGIN_LOGGER_H
#define TUTTI_TRANSPORT_PLUGIN_LOGGER_H

#include <tutti/net.h>

/* The level is WARN, INFO or TRACE, by NCCL's numbers. */
typedef void tutti_log_sink(ncclDebugLogLevel level, const char *text);

/* Returns the logger for the plugin that has this table. The caller holds TUTTI_LOCK_ENVIRONMENT. */
ncclDebugLogger_t tutti_logger_for(const void *table, tutti_log_sink *sink);

#endif
