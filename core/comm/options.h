/* What Tutti takes from an ncclConfig_t and a tuttiOptions_t. */
#ifndef TUTTI_COMM_OPTIONS_H
#define TUTTI_COMM_OPTIONS_H

#include "core/util/settings.h"

#include <stdbool.h>
#include <tutti.h>
#include <tutti/net.h>

struct tutti_options {
    bool blocking;
    int traffic_class;
    int max_ctas; /* 0 if not given */
    int timeout;  /* -1 if not given */
    bool host_only;
    char net_name[64], comm_name[64]; /* empty if not given */
};

#define TUTTI_DEFAULT_OPTIONS                                                                                          \
    ((struct tutti_options){.blocking = true, .traffic_class = NCCL_NET_TRAFFIC_CLASS_UNDEF, .timeout = -1})

/* Checks a config of any version. A null one leaves the options as they are. */
ncclResult_t tutti_options_read(const ncclConfig_t *given, struct tutti_options *options);
ncclResult_t tutti_options_read_own(const tuttiOptions_t *given, struct tutti_options *options);
void tutti_options_override(const struct tutti_options *options, struct tutti_settings *settings);

#endif
