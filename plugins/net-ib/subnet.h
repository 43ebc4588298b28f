/* Subnets, as prefixes of GIDs. An IPv4 subnet is a prefix of the IPv4-mapped addresses, ::ffff:0:0/96. */
#ifndef TUTTI_NET_IB_SUBNET_H
#define TUTTI_NET_IB_SUBNET_H

#include <infiniband/verbs.h>
#include <stdbool.h>

enum { IB_IPV4_AT = 12 }; /* where a GID has its IPv4 address */

struct ib_subnet {
    union ibv_gid base; /* is zero after the prefix */
    int bits;
};

bool ib_gid_is_ipv4(const union ibv_gid *gid);

/* Reads ADDRESS/BITS, of either IP version. */
bool ib_subnet_parse(const char *text, struct ib_subnet *subnet);
bool ib_subnet_contains(const struct ib_subnet *subnet, const union ibv_gid *gid);

/* Finds the subnet outside which a GID can reach nothing. Returns false if there is none or it is not known: on RoCE,
 * unless the routes of the GID's interface, in all tables, lead to one subnet and through no gateway. */
bool ib_subnet_confining(const struct ibv_gid_entry *entry, struct ib_subnet *subnet);

#endif
