/* Chooses the IP interfaces to use. The core's control connections and the socket plugin share this choice. */
#ifndef TUTTI_COMMON_INTERFACES_H
#define TUTTI_COMMON_INTERFACES_H

#include "plugins/common/tcp.h"

#include <net/if.h>
#include <tutti/net.h>

enum { TUTTI_MAX_INTERFACES = 16 };

struct tutti_interface_request {
    const char *filter;               /* NCCL_SOCKET_IFNAME, or null */
    int family;                       /* AF_UNSPEC for either, IPv4 first */
    const struct tutti_address *near; /* an address that the job is known to use, or null */
};

struct tutti_interface {
    char name[IF_NAMESIZE];
    struct tutti_address address;
};

struct tutti_interfaces {
    int count;
    struct tutti_interface list[TUTTI_MAX_INTERFACES];
    char problem[512]; /* why there is none; or on success a warning, if it is not empty */
};

/* Gives the equally good interfaces of the best class: ib*, then those on near's subnet, then ordinary ones, then
 * virtual ones and those in 169.254/16, then loopback. Success means at least one. If the filter leaves only IPv6
 * link-local addresses, the first becomes tutti_link_local_interface. */
ncclResult_t tutti_interfaces_choose(const struct tutti_interface_request *request, struct tutti_interfaces *chosen);

#endif
