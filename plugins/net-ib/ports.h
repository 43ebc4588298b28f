/* Decides which of a host's working ports become devices, and in what order. The library pairs devices of two hosts by
 * their places in that order unless NCCL_IB_HCA gives rails, so hosts must reach the same order on their own. */
#ifndef TUTTI_NET_IB_PORTS_H
#define TUTTI_NET_IB_PORTS_H

#include "plugins/net-ib/hca_filter.h"
#include "plugins/net-ib/subnet.h"

struct ib_port {
    struct ibv_device *card;
    uint8_t number;
    bool is_roce, is_confined; /* to `subnet` */
    struct ib_subnet subnet;
    union ibv_gid gid;
    bool is_routable;
    uint64_t pci_address;
    int speed; /* in Mbit/s */
    uint32_t max_message;
    struct ib_placement placement;
};

/* Works like ibv_query_port, and also gives the speed in Mbit/s, or 0 if that is not known. */
int ib_port_query(struct ibv_context *context, uint8_t number, struct ibv_port_attr *attributes, int *speed);
bool ib_port_is_up(const struct ibv_port_attr *attributes);
/* Returns the card's folder in sysfs, which the caller frees, or null. */
char *ib_card_pci_path(const struct ibv_device *card);
/* Returns a number that sorts as PCI addresses do. A card that is not on PCI gets the largest. */
uint64_t ib_card_pci_address(const struct ibv_device *card);

/* Keeps the ports of one link layer and speed that have the most bandwidth together, and returns their count. */
size_t ib_ports_keep_fastest(struct ib_port *ports, size_t count);
/* Sorts by PCI address, and before that by subnet if every port is confined to one. */
void ib_ports_sort(struct ib_port *ports, size_t count);

#endif
