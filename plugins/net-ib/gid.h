/* Chooses the address that a connection uses, from a port's table of GIDs. */
#ifndef TUTTI_NET_IB_GID_H
#define TUTTI_NET_IB_GID_H

#include "plugins/net-ib/device.h"

struct ib_gid_text {
    char text[48];
};

struct ib_gid_text ib_gid_format(const union ibv_gid *gid);
bool ib_gid_is_ipv4(const union ibv_gid *gid);

/* `wanted` is NCCL_IB_GID_INDEX, or -1 for the entry that reaches furthest. Tables change when a link does, so each
 * connection asks anew. */
ncclResult_t ib_gid_choose(const struct ib_device *device, int table_length, int wanted, struct ibv_gid_entry *chosen);

#endif
