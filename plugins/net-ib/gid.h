/* Chooses the address that a connection uses, from a port's table of GIDs. */
#ifndef TUTTI_NET_IB_GID_H
#define TUTTI_NET_IB_GID_H

#include "plugins/net-ib/subnet.h"

#include <tutti/net.h>

/* What the settings ask for. It applies to RoCE only. */
struct ib_gid_request {
    int index; /* -1 for the entry that reaches furthest */
    bool prefers_ipv6, has_range;
    struct ib_subnet range; /* entries in it come before all others */
};

struct ib_gid_text {
    char text[48];
};

struct ib_gid_choice {
    struct ibv_gid_entry entry;
    const char *kind; /* such as "RoCE v2" */
    bool is_routable;
    char problem[224];
};

struct ib_gid_text ib_gid_format(const union ibv_gid *gid);

/* Logs nothing: a failure leaves its cause in `problem`. Tables change when a link does, so each connection asks
 * anew. */
ncclResult_t ib_gid_choose(struct ibv_context *context, uint8_t port, const struct ibv_port_attr *attributes,
                           const struct ib_gid_request *request, struct ib_gid_choice *choice);

#endif
