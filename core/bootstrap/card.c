#include "core/bootstrap/card.h"

#include "core/util/system.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static uint64_t identify_machine(const char *host) {
    char boot_id[64];
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool known = file && fgets(boot_id, sizeof boot_id, file);
    if (file)
        fclose(file);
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

static void describe_cpus(struct tutti_card *card) {
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) {
        card->cpu_count = card->last_cpu = UINT16_MAX;
        return;
    }
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &cpus))
            continue;
        if (!card->cpu_count++)
            card->first_cpu = (uint16_t)cpu;
        card->last_cpu = (uint16_t)cpu;
    }
}

void tutti_card_fill(struct tutti_card *card, const struct tutti_settings *settings, const char *network) {
    struct stat network_namespace = {0};
    stat("/proc/thread-self/ns/net", &network_namespace);
    *card = (struct tutti_card){
        .sharing = tutti_hash_text(geteuid(), settings->host_id),
        .algorithms_hash = (uint32_t)tutti_hash(0, settings->algorithms, sizeof settings->algorithms),
        .links_hash = tutti_hash(tutti_hash(0, &settings->shm_link, sizeof settings->shm_link), &settings->net_link,
                                 sizeof settings->net_link),
        .deterministic = (uint8_t)settings->deterministic,
        .fp8 = (uint8_t)settings->fp8,
    };
    tutti_host_name(card->host, sizeof card->host);
    snprintf(card->network, sizeof card->network, "%s", network);
    card->machine = identify_machine(card->host);
    card->domain = tutti_hash(card->machine, &network_namespace.st_ino, sizeof network_namespace.st_ino);
    card->process = identify_process();
    describe_cpus(card);
}

void tutti_roster_check(const struct tutti_card *roster, int nranks, struct tutti_health *health) {
    const struct tutti_card *first = &roster[0];
    for (int rank = 1; rank < nranks && !tutti_health_result(health); rank++) {
        const struct tutti_card *card = &roster[rank];
        const char *setting = card->algorithms_hash != first->algorithms_hash ? "NCCL_ALGO"
                              : card->links_hash != first->links_hash ? "the cost model's figures (TUTTI_TUNING_FILE)"
                              : card->deterministic != first->deterministic ? "TUTTI_DETERMINISTIC"
                              : card->fp8 != first->fp8                     ? "TUTTI_FP8"
                                                                            : NULL;
        if (strcasecmp(card->network, first->network) != 0)
            tutti_health_fail(
                health, ncclInvalidUsage,
                "rank 0 (%s) uses the network %s, but rank %d (%s) uses %s. Check NCCL_NET_PLUGIN and NCCL_NET",
                first->host, first->network, rank, card->host, card->network);
        else if (setting)
            tutti_health_fail(health, ncclInvalidUsage, "rank 0 (%s) and rank %d (%s) have different values of %s",
                              first->host, rank, card->host, setting);
    }
}

static bool are_neighbours(const struct tutti_card *a, const struct tutti_card *b) {
    return tutti_cards_may_share(a, b) && a->domain == b->domain;
}

int tutti_roster_neighbours(const struct tutti_card *roster, int nranks, int rank) {
    int count = 0;
    for (int other = 0; other < nranks; other++)
        count += other != rank && are_neighbours(&roster[rank], &roster[other]);
    return count;
}

int tutti_roster_node_size(const struct tutti_card *roster, int nranks) {
    int size = tutti_roster_neighbours(roster, nranks, 0) + 1;
    for (int rank = 1; rank < nranks; rank++)
        if (are_neighbours(&roster[rank - 1], &roster[rank]) != (rank % size != 0))
            return 0;
    return nranks % size ? 0 : size;
}

double tutti_roster_ranks_per_cpu(const struct tutti_card *roster, int nranks, int rank) {
    const struct tutti_card *own = &roster[rank];
    int rivals = 0;
    for (const struct tutti_card *card = roster; card < roster + nranks; card++)
        rivals += card->machine == own->machine && card->first_cpu <= own->last_cpu && card->last_cpu >= own->first_cpu;
    return own->cpu_count ? (double)rivals / own->cpu_count : rivals;
}
