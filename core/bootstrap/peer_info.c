#include "core/bootstrap/peer_info.h"

#include "core/bootstrap/names.h"
#include "core/util/system.h"

#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t identify_machine(const char *host) {
    char boot_id[64];
    bool known = tutti_read_line(boot_id, sizeof boot_id, "/proc/sys/kernel/random/boot_id");
    return tutti_hash_text(0, known ? boot_id : host);
}

/* A pid alone can repeat in another namespace. */
static uint64_t identify_process(void) {
    static _Atomic uint64_t token;
    uint64_t none = 0, drawn = (uint64_t)tutti_real_time();
    if (!token && getentropy(&drawn, sizeof drawn) != 0)
        drawn ^= (uintptr_t)&token;
    atomic_compare_exchange_strong(&token, &none, drawn | 1);
    return token + (uint64_t)getpid();
}

void tutti_peer_info_fill(struct tutti_peer_info *info, const struct tutti_settings *settings, const char *network) {
    struct stat network_namespace = {0};
    stat("/proc/thread-self/ns/net", &network_namespace);
    *info = (struct tutti_peer_info){
        .sharing = tutti_hash_text(geteuid(), settings->host_id),
        .algorithms_hash = (uint32_t)tutti_hash(0, settings->algorithms, sizeof settings->algorithms),
        .links_hash = tutti_hash(tutti_hash(0, &settings->shm_link, sizeof settings->shm_link), &settings->net_link,
                                 sizeof settings->net_link),
        .deterministic = (uint8_t)settings->deterministic,
        .fp8 = (uint8_t)settings->fp8,
        .job_rank = TUTTI_NO_RANK,
        .pid = getpid(),
    };
    tutti_host_name(info->host, sizeof info->host);
    snprintf(info->network, sizeof info->network, "%s", network);
    info->machine = identify_machine(info->host);
    info->domain = tutti_hash(info->machine, &network_namespace.st_ino, sizeof network_namespace.st_ino);
    info->process = identify_process();
}

void tutti_peer_infos_check(const struct tutti_peer_info *peer_infos, int nranks, struct tutti_health *health) {
    const struct tutti_peer_info *first = &peer_infos[0];
    for (int rank = 1; rank < nranks && !tutti_health_result(health); rank++) {
        const struct tutti_peer_info *info = &peer_infos[rank];
        const char *setting = info->algorithms_hash != first->algorithms_hash ? "NCCL_ALGO"
                              : info->links_hash != first->links_hash ? "the cost model's figures (TUTTI_TUNING_FILE)"
                              : info->deterministic != first->deterministic ? "TUTTI_DETERMINISTIC"
                              : info->fp8 != first->fp8                     ? "TUTTI_FP8"
                                                                            : NULL;
        if (strcasecmp(info->network, first->network) != 0)
            tutti_health_fail(
                health, ncclInvalidUsage, "%s uses the network %s, but %s uses %s. Check NCCL_NET_PLUGIN and NCCL_NET",
                tutti_peer_name(first, 0).text, first->network, tutti_peer_name(info, rank).text, info->network);
        else if (setting)
            tutti_health_fail(health, ncclInvalidUsage, "%s and %s have different values of %s",
                              tutti_peer_name(first, 0).text, tutti_peer_name(info, rank).text, setting);
    }
}
