/* NIC affinity: which network devices are nearest to a GPU in the PCI tree, and which rail they are on. A rail is the
 * set of devices, one on each host, that have the same rail number. `sysfs` is "/sys", or a made-up tree in a test.
 * `topo_file` is NCCL_TOPO_FILE, or null. Each call reads both anew. */
#ifndef TUTTI_TOPO_NICS_H
#define TUTTI_TOPO_NICS_H

#include <stdint.h>

enum { TUTTI_MAX_NET_DEVICES = 32 };

/* NCCL's PCI distances: the same device, one switch, several switches, a host bridge or a NUMA node, and further. */
enum tutti_pci_level { TUTTI_LOC, TUTTI_PIX, TUTTI_PXB, TUTTI_PHB, TUTTI_SYS, TUTTI_PCI_LEVEL_COUNT };
extern const char *const tutti_pci_level_names[TUTTI_PCI_LEVEL_COUNT];

/* This describes a network device as its plugin reports it. */
struct tutti_nic {
    const char *pci_path; /* null if it is not known */
    int rail;             /* negative if the plugin gives none. The device's place in the list is then its rail. */
};

struct tutti_nic_affinity {
    int count, nics[TUTTI_MAX_NET_DEVICES]; /* the places in the list of the nearest devices, all equally near */
    enum tutti_pci_level level;
    int rail; /* of the first of them; -1 if the list is empty */
};

/* `bus_id` is the GPU's, such as 0000:c1:00.0. The result is rotated by `gpu_index`, so that GPUs which are equally
 * near to several devices start with different ones. */
struct tutti_nic_affinity tutti_nics_nearest(const char *sysfs, const char *topo_file, const char *bus_id,
                                             int gpu_index, const struct tutti_nic *nics, int count);
enum tutti_pci_level tutti_nic_level(const char *sysfs, const char *topo_file, const char *bus_id,
                                     const struct tutti_nic *nic);

#endif
