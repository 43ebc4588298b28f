/* Reads the NCCL_IB_* settings, which each communicator's context and each connection keep a copy of. */
#ifndef TUTTI_NET_IB_SETTINGS_H
#define TUTTI_NET_IB_SETTINGS_H

#include "plugins/common/nccl_number.h"
#include "plugins/common/retry.h"
#include "plugins/net-ib/gid.h"

enum { IB_MAX_QUEUE_PAIRS = TUTTI_IB_MAX_QUEUE_PAIRS };

struct ib_settings {
    struct ib_gid_request gid;
    int service_level, traffic_class, advert_traffic_class; /* -1 if not set */
    int timeout, retry_count, queue_pairs, relaxed_ordering, partition;
    int strict_gpu_receives, flush_disabled, ece;
    int adaptive_routing; /* negative if not set */
    int adaptive_threshold;
    int comm_traffic_class; /* the communicator's: a service level on InfiniBand, a traffic class on RoCE */
    struct tutti_retry_policy join_retries;
};

/* Call it from init only. It fails only if the plugin is switched off. */
ncclResult_t ib_settings_read(const ncclNetCommConfig_v12_t *config, struct ib_settings *settings);

#endif
