#include "core/topo/cpus.h"

#include "core/util/system.h"
#include "core/util/terms.h"

#include <glob.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

enum { MASK_BITS = 64 * TUTTI_CPU_WORDS, MOST_CPUS = 8192 /* Linux's limit */, LIST_BYTES = 4096 };

void tutti_cpus_read_affinity(struct tutti_peer_info *info) {
    uint64_t words[MOST_CPUS / 64];
    bool is_known = sched_getaffinity(0, sizeof words, (cpu_set_t *)words) == 0;
    for (size_t word = 0; word < TUTTI_LENGTH(words); word++)
        info->cpus[word % TUTTI_CPU_WORDS] |= is_known ? words[word] : UINT64_MAX;
}

static void parse(const char *list, uint64_t *mask, long bits) {
    memset(mask, 0, (size_t)bits / 8);
    for (char *end; *list >= '0' && *list <= '9'; list = end + (*end == ',')) {
        long first = strtol(list, &end, 10), last = *end == '-' ? strtol(end + 1, &end, 10) : first;
        for (long cpu = first; cpu <= last && cpu < MOST_CPUS; cpu++)
            mask[cpu % bits / 64] |= (uint64_t)1 << cpu % 64;
    }
}

void tutti_cpus_parse(const char *list, uint64_t mask[TUTTI_CPU_WORDS]) {
    parse(list, mask, MASK_BITS);
}

/* Narrows the mask to the CPUs that are local to the device. Returns whether any are left. */
static bool keep_local(const struct tutti_nic *nic, uint64_t *mask, long bits) {
    char list[LIST_BYTES];
    uint64_t local[MOST_CPUS / 64], left = 0;
    if (!nic->pci_path || !tutti_read_line(list, sizeof list, "%s/local_cpulist", nic->pci_path))
        return false;
    parse(list, local, bits);
    for (long word = 0; word < bits / 64; word++)
        left |= mask[word] &= local[word];
    return left;
}

uint32_t tutti_cpus_near_rails(const struct tutti_nic *nics, int count, const struct tutti_peer_info *info) {
    uint32_t rails = 0;
    for (const struct tutti_nic *nic = nics; nic < nics + count; nic++) {
        uint64_t mask[TUTTI_CPU_WORDS];
        rails |= (uint32_t)keep_local(nic, memcpy(mask, info->cpus, sizeof mask), MASK_BITS) << nic->rail;
    }
    return rails;
}

void tutti_cpus_move_near(const struct tutti_nic *nic) {
    uint64_t mask[MOST_CPUS / 64];
    if (sched_getaffinity(0, sizeof mask, (cpu_set_t *)mask) == 0 && keep_local(nic, mask, MOST_CPUS))
        sched_setaffinity(0, sizeof mask, (cpu_set_t *)mask);
}

static bool list_covers(const char *list, const uint64_t *cpus) {
    uint64_t mask[TUTTI_CPU_WORDS], outside = 0;
    tutti_cpus_parse(list, mask);
    for (int word = 0; word < TUTTI_CPU_WORDS; word++)
        outside |= cpus[word] & ~mask[word];
    return !outside;
}

void tutti_cpus_locate(const char *sysfs, struct tutti_peer_info *info) {
    char list[LIST_BYTES], pattern[PATH_MAX];
    int cpu = 0;
    glob_t nodes;
    while (cpu < MASK_BITS && !(info->cpus[cpu / 64] >> cpu % 64 & 1))
        cpu++;
    info->numa_node = info->cache = -1;
    /* The indices rise with the cache's level, so the last one decides. */
    for (int index = 0; tutti_read_line(list, sizeof list, "%s/devices/system/cpu/cpu%d/cache/index%d/shared_cpu_list",
                                        sysfs, cpu, index);
         index++)
        info->cache = (int16_t)(list_covers(list, info->cpus) ? strtol(list, NULL, 10) : -1);
    snprintf(pattern, sizeof pattern, "%s/devices/system/cpu/cpu%d/node[0-9]*", sysfs, cpu);
    if (glob(pattern, 0, NULL, &nodes) != 0)
        return;
    if (tutti_read_line(list, sizeof list, "%s/cpulist", *nodes.gl_pathv) && list_covers(list, info->cpus))
        info->numa_node = (int16_t)strtol(strrchr(*nodes.gl_pathv, '/') + strlen("/node"), NULL, 10);
    globfree(&nodes);
}

int tutti_cpus_count(const struct tutti_peer_info *info) {
    int count = 0;
    for (int word = 0; word < TUTTI_CPU_WORDS; word++)
        count += __builtin_popcountll(info->cpus[word]);
    return count;
}

static int count_rivals(const struct tutti_peer_info *infos, int nranks, int rank) {
    const struct tutti_peer_info *own = &infos[rank];
    int rivals = 0;
    for (const struct tutti_peer_info *other = infos; other < infos + nranks; other++) {
        uint64_t common = 0;
        for (int word = 0; word < TUTTI_CPU_WORDS && other->machine == own->machine; word++)
            common |= own->cpus[word] & other->cpus[word];
        rivals += common != 0;
    }
    return rivals;
}

double tutti_ranks_per_cpu(const struct tutti_peer_info *infos, int nranks, int rank) {
    const int rivals = count_rivals(infos, nranks, rank);
    return rivals ? (double)rivals / tutti_cpus_count(&infos[rank]) : 0;
}

/* Returns how many CPUs' worth of time the container may use, or 0 if it has no limit. */
static double read_quota(void) {
    char line[64], *period;
    if (!tutti_read_line(line, sizeof line, "/sys/fs/cgroup/cpu.max"))
        return 0;
    const double quota = strtod(line, &period);
    return quota > 0 ? quota / strtod(period, NULL) : 0;
}

/* A few cores take all the bandwidth that a cache has to memory. */
int tutti_cpus_to_use(const struct tutti_peer_info *infos, int nranks, int rank) {
    enum { MOST_USEFUL = 4 };
    int neighbours = 0, rivals = count_rivals(infos, nranks, rank);
    for (int other = 0; other < nranks; other++)
        neighbours += infos[other].machine == infos[rank].machine;
    const double quota = read_quota();
    const size_t own = (size_t)(tutti_cpus_count(&infos[rank]) / (rivals ? rivals : 1));
    return (int)tutti_min(tutti_min(own, MOST_USEFUL), quota > 0 && neighbours ? (size_t)(quota / neighbours) : own);
}
