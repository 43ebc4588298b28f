#include "plugins/net-ib/settings.h"

#include "plugins/common/host.h"
#include "plugins/common/tuning.h"

#include <stdio.h>
#include <string.h>

static void read_addresses(struct ib_gid_request *request) {
    const char *family = tutti_plugin_setting("NCCL_IB_ADDR_FAMILY"),
               *range = tutti_plugin_setting("NCCL_IB_ADDR_RANGE");
    request->prefers_ipv6 = tutti_plugin_setting_is("NCCL_IB_ADDR_FAMILY", "AF_INET6");
    if (family && !request->prefers_ipv6 && !tutti_plugin_setting_is("NCCL_IB_ADDR_FAMILY", "AF_INET"))
        tutti_plugin_keep_warning("NCCL_IB_ADDR_FAMILY=%.64s is not AF_INET or AF_INET6, and is ignored", family);
    if (!range)
        return;
    char bare[64];
    const char *start = range + strspn(range, TUTTI_PADDING);
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(start, TUTTI_PADDING), start);
    request->has_range = ib_subnet_parse(bare, &request->range);
    if (!request->has_range)
        tutti_plugin_keep_warning("NCCL_IB_ADDR_RANGE=%.64s is not ADDRESS/BITS, and is ignored", range);
}

ncclResult_t ib_settings_read(const ncclNetCommConfig_v12_t *config, struct ib_settings *settings) {
    int disabled = 0;
    *settings =
        (struct ib_settings){.gid.index = -1,
                             .service_level = -1,
                             .traffic_class = -1,
                             .advert_traffic_class = -1,
                             .timeout = 20,
                             .retry_count = 7,
                             .queue_pairs = 1,
                             .relaxed_ordering = 1,
                             .strict_gpu_receives = 1,
                             .ece = 1,
                             .adaptive_routing = -1,
                             .adaptive_threshold = 8192,
                             .join_retries = TUTTI_DEFAULT_RETRY_POLICY,
                             .comm_traffic_class = config ? config->trafficClass : NCCL_NET_TRAFFIC_CLASS_UNDEF};
    tutti_plugin_tune("NCCL_IB_DISABLE", &disabled);
    if (disabled)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "NCCL_IB_DISABLE is 1");
    tutti_plugin_tune("NCCL_IB_GID_INDEX", &settings->gid.index);
    tutti_plugin_tune("NCCL_IB_TIMEOUT", &settings->timeout);
    tutti_plugin_tune("NCCL_IB_RETRY_CNT", &settings->retry_count);
    tutti_plugin_tune("NCCL_IB_PKEY", &settings->partition);
    tutti_plugin_tune("NCCL_IB_SL", &settings->service_level);
    tutti_plugin_tune("NCCL_IB_TC", &settings->traffic_class);
    tutti_plugin_tune("NCCL_IB_FIFO_TC", &settings->advert_traffic_class);
    tutti_plugin_tune("NCCL_IB_QPS_PER_CONNECTION", &settings->queue_pairs);
    tutti_plugin_tune("NCCL_IB_PCI_RELAXED_ORDERING", &settings->relaxed_ordering);
    tutti_plugin_tune("RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", &settings->strict_gpu_receives);
    tutti_plugin_tune("NCCL_GDR_FLUSH_DISABLE", &settings->flush_disabled);
    tutti_plugin_tune("NCCL_IB_MQP_RETRY_CNT", &settings->join_retries.count);
    tutti_plugin_tune("NCCL_IB_MQP_RETRY_SLEEP_MSEC", &settings->join_retries.pause_ms);
    tutti_plugin_tune("NCCL_IB_ECE_ENABLE", &settings->ece);
    tutti_plugin_tune("NCCL_IB_ADAPTIVE_ROUTING", &settings->adaptive_routing);
    tutti_plugin_tune("NCCL_IB_AR_THRESHOLD", &settings->adaptive_threshold);
    read_addresses(&settings->gid);
    return ncclSuccess;
}
