/* Since ROCm 7.2, RCCL's log levels from VERSION on are one higher than NCCL's, which <tutti/net.h> has. */
#ifndef TUTTI_COMMON_LOG_NUMBERING_H
#define TUTTI_COMMON_LOG_NUMBERING_H

#include <tutti/net.h>

/* Takes a library's logger, or null, and returns one that takes NCCL's levels. */
ncclDebugLogger_t tutti_plugin_adapt_logger(ncclDebugLogger_t logger);

#endif
