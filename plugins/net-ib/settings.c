#include "plugins/net-ib/settings.h"

#include "plugins/common/host.h"

#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>

enum { NCCLS_UNSET = -2, DEFAULT_ADAPTIVE_THRESHOLD = 8192, MAX_WARNINGS = 16, WARNING_BYTES = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char warnings[MAX_WARNINGS][WARNING_BYTES];
static int warnings_kept, warnings_given;

void ib_keep_warning(const char *format, ...) {
    char text[WARNING_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments); /* NOLINT(clang-analyzer-valist.Uninitialized) */
    va_end(arguments);
    pthread_mutex_lock(&lock);
    int place = 0;
    while (place < warnings_kept && strcmp(warnings[place], text) != 0)
        place++;
    if (place == warnings_kept && place < MAX_WARNINGS)
        memcpy(warnings[warnings_kept++], text, sizeof text);
    pthread_mutex_unlock(&lock);
}

void ib_give_kept_warnings(void) {
    pthread_mutex_lock(&lock);
    while (warnings_given < warnings_kept)
        TUTTI_PLUGIN_LOG(NCCL_LOG_WARN, "%s", warnings[warnings_given++]);
    pthread_mutex_unlock(&lock);
}

static void read_tuning(const char *name, int least, int most, int *value) {
    if (tutti_plugin_number(name, least, most, value))
        ib_keep_warning("%s=%.64s is not a whole number from %d to %d, and is ignored", name,
                        tutti_plugin_setting(name), least, most);
}

static void read_addresses(struct ib_gid_request *request) {
    const char *family = tutti_plugin_setting("NCCL_IB_ADDR_FAMILY"),
               *range = tutti_plugin_setting("NCCL_IB_ADDR_RANGE");
    request->prefers_ipv6 = family && strcasecmp(family, "AF_INET6") == 0;
    if (family && !request->prefers_ipv6 && strcasecmp(family, "AF_INET") != 0)
        ib_keep_warning("NCCL_IB_ADDR_FAMILY=%.64s is not AF_INET or AF_INET6, and is ignored", family);
    request->has_range = range && ib_subnet_parse(range, &request->range);
    if (range && !request->has_range)
        ib_keep_warning("NCCL_IB_ADDR_RANGE=%.64s is not ADDRESS/BITS, and is ignored", range);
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
                             .adaptive_routing = NCCLS_UNSET,
                             .adaptive_threshold = NCCLS_UNSET,
                             .join_retries = TUTTI_DEFAULT_RETRY_POLICY,
                             .comm_traffic_class = config ? config->trafficClass : NCCL_NET_TRAFFIC_CLASS_UNDEF};
    const struct {
        const char *name;
        int least, most, *value;
    } numbers[] = {
        {"NCCL_IB_DISABLE", 0, 1, &disabled},
        {"NCCL_IB_GID_INDEX", -1, 255, &settings->gid.index},
        {"NCCL_IB_TIMEOUT", 0, 31, &settings->timeout},
        {"NCCL_IB_RETRY_CNT", 0, 7, &settings->retry_count},
        {"NCCL_IB_PKEY", 0, UINT16_MAX, &settings->partition},
        {"NCCL_IB_SL", -1, 15, &settings->service_level},
        {"NCCL_IB_TC", -1, 255, &settings->traffic_class},
        {"NCCL_IB_QPS_PER_CONNECTION", 1, IB_MAX_QUEUE_PAIRS, &settings->queue_pairs},
        {"NCCL_IB_PCI_RELAXED_ORDERING", 0, 2, &settings->relaxed_ordering},
        {"RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", 0, 1, &settings->strict_gpu_receives},
        {"NCCL_GDR_FLUSH_DISABLE", 0, 1, &settings->flush_disabled},
        {"NCCL_IB_MQP_RETRY_CNT", 0, INT_MAX, &settings->join_retries.count},
        {"NCCL_IB_MQP_RETRY_SLEEP_MSEC", 0, INT_MAX, &settings->join_retries.pause_ms},
    };
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        ncclResult_t result = tutti_plugin_number(numbers[i].name, numbers[i].least, numbers[i].most, numbers[i].value);
        if (result)
            return result;
        if (disabled)
            return TUTTI_PLUGIN_FAIL(ncclSystemError, "NCCL_IB_DISABLE is 1");
    }
    read_tuning("NCCL_IB_FIFO_TC", -1, 255, &settings->advert_traffic_class);
    read_tuning("NCCL_IB_ECE_ENABLE", 0, 1, &settings->ece);
    read_tuning("NCCL_IB_ADAPTIVE_ROUTING", NCCLS_UNSET, 1, &settings->adaptive_routing);
    read_tuning("NCCL_IB_AR_THRESHOLD", NCCLS_UNSET, INT_MAX, &settings->adaptive_threshold);
    if (settings->adaptive_threshold < 0)
        settings->adaptive_threshold = DEFAULT_ADAPTIVE_THRESHOLD;
    read_addresses(&settings->gid);
    return ncclSuccess;
}
