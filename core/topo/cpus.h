/* This module finds a rank's CPU affinity mask, the NUMA node and the last-level cache that hold the mask, and how many
 * ranks compete for those CPUs. `sysfs` is "/sys", or a made-up tree in a test. */
#ifndef TUTTI_TOPO_CPUS_H
#define TUTTI_TOPO_CPUS_H

#include "core/bootstrap/protocol.h"
#include "core/topo/nics.h"

/* Sets info->cpus to the calling thread's affinity mask. */
void tutti_cpus_read_affinity(struct tutti_peer_info *info);
/* Sets info->numa_node and info->cache from info->cpus. A cache is named by its lowest CPU. Each is -1 if the mask
 * spans several, or if sysfs does not tell. */
void tutti_cpus_locate(const char *sysfs, struct tutti_peer_info *info);
/* Parses a list such as "0-7,64-71". */
void tutti_cpus_parse(const char *list, uint64_t mask[TUTTI_CPU_WORDS]);
/* Returns the rails of the devices that are local to any of the rank's CPUs, or 0 if sysfs does not tell. */
uint32_t tutti_cpus_near_rails(const struct tutti_nic *nics, int count, const struct tutti_peer_info *info);
/* Keeps the calling thread to the CPUs that are local to the device, if it may run on any of them. */
void tutti_cpus_move_near(const struct tutti_nic *nic);
int tutti_cpus_count(const struct tutti_peer_info *info);
/* Returns how many ranks may run on any of this rank's CPUs, divided by the number of those CPUs. A rank with a value
 * above 1 is oversubscribed. */
double tutti_ranks_per_cpu(const struct tutti_peer_info *infos, int nranks, int rank);
/* Returns how many threads the rank should use for a large call: its share of its CPUs and of the cgroup's quota. */
int tutti_cpus_to_use(const struct tutti_peer_info *infos, int nranks, int rank);

#endif
