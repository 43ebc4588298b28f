#include "plugins/net-ib/subnet.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/tcp.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <linux/rtnetlink.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GID_BITS = 128, INFINIBAND_PREFIX_BITS = 64, DUMP_BYTES = 32768 };
static const union ibv_gid ipv4_base = {.raw = {[10] = 0xff, 0xff}};

bool ib_gid_is_ipv4(const union ibv_gid *gid) {
    return memcmp(gid, &ipv4_base, IB_IPV4_AT) == 0;
}

static struct ib_subnet subnet_of(union ibv_gid gid, int bits) {
    for (int bit = bits; bit < GID_BITS; bit++)
        gid.raw[bit / 8] &= (uint8_t) ~(0x80 >> bit % 8);
    return (struct ib_subnet){gid, bits};
}

bool ib_subnet_contains(const struct ib_subnet *subnet, const union ibv_gid *gid) {
    struct ib_subnet other = subnet_of(*gid, subnet->bits);
    return memcmp(other.base.raw, subnet->base.raw, sizeof gid->raw) == 0;
}

bool ib_subnet_parse(const char *text, struct ib_subnet *subnet) {
    char address[INET6_ADDRSTRLEN], *end;
    union ibv_gid gid = ipv4_base;
    size_t length = strcspn(text, "/");
    if (length >= sizeof address || !text[length] || !isdigit((unsigned char)text[length + 1]))
        return false;
    snprintf(address, sizeof address, "%.*s", (int)length, text);
    bool is_ipv4 = inet_pton(AF_INET, address, gid.raw + IB_IPV4_AT) == 1;
    long skipped = is_ipv4 ? 8 * IB_IPV4_AT : 0, bits = strtol(text + length + 1, &end, 10);
    if ((!is_ipv4 && inet_pton(AF_INET6, address, gid.raw) != 1) || end[strspn(end, " \t\r\n")] ||
        bits > GID_BITS - skipped)
        return false;
    *subnet = subnet_of(gid, (int)(skipped + bits));
    return true;
}

struct route {
    struct ib_subnet destination;
    bool uses_interface, has_gateway;
};

static bool has_hop_on(const struct rtattr *hops, uint32_t interface) {
    int left = (int)RTA_PAYLOAD(hops);
    for (const struct rtnexthop *hop = RTA_DATA(hops); left >= (int)sizeof *hop && RTNH_OK(hop, left);
         left -= RTNH_ALIGN(hop->rtnh_len), hop = RTNH_NEXT(hop))
        if ((uint32_t)hop->rtnh_ifindex == interface)
            return true;
    return false;
}

static struct route read_route(const struct nlmsghdr *message, uint32_t interface) {
    const struct rtmsg *header = NLMSG_DATA(message);
    size_t skipped = header->rtm_family == AF_INET ? IB_IPV4_AT : 0;
    struct route route = {
        .destination = {skipped ? ipv4_base : (union ibv_gid){.raw = {0}}, 8 * (int)skipped + header->rtm_dst_len}};
    int left = header->rtm_type == RTN_UNICAST ? (int)RTM_PAYLOAD(message) : 0;
    for (const struct rtattr *field = RTM_RTA(header); RTA_OK(field, left); field = RTA_NEXT(field, left)) {
        int type = field->rta_type;
        if (type == RTA_DST && RTA_PAYLOAD(field) == sizeof(union ibv_gid) - skipped)
            memcpy(route.destination.base.raw + skipped, RTA_DATA(field), RTA_PAYLOAD(field));
        route.uses_interface |= (type == RTA_OIF && memcmp(RTA_DATA(field), &interface, sizeof interface) == 0) ||
                                (type == RTA_MULTIPATH && has_hop_on(field, interface));
        route.has_gateway |= type == RTA_GATEWAY || type == RTA_VIA || type == RTA_MULTIPATH;
    }
    /* Every interface has a route to IPv6's link-local addresses, and older kernels list multicast as unicast. */
    const uint8_t *raw = route.destination.base.raw;
    route.uses_interface &= raw[0] != 0xff && !tutti_ipv6_is_link_local(raw);
    return route;
}

/* The kernel writes each part of a dump during the call that asks for it, so the non-blocking socket never waits. */
static bool read_routes(int fd, char *buffer, const struct ibv_gid_entry *entry, struct ib_subnet *widest) {
    for (int left; (left = (int)recv(fd, buffer, DUMP_BYTES, 0)) > 0;) {
        for (const struct nlmsghdr *message = (void *)buffer; NLMSG_OK(message, (unsigned)left) && left > 0;
             message = NLMSG_NEXT(message, left)) {
            if (message->nlmsg_type != RTM_NEWROUTE)
                return message->nlmsg_type == NLMSG_DONE && widest->bits < GID_BITS;
            struct route route = read_route(message, entry->ndev_ifindex);
            if (route.uses_interface && (route.has_gateway || !ib_subnet_contains(&route.destination, &entry->gid)))
                return false;
            if (route.uses_interface && route.destination.bits < widest->bits)
                *widest = route.destination;
        }
    }
    return false;
}

bool ib_subnet_confining(const struct ibv_gid_entry *entry, struct ib_subnet *subnet) {
    if (entry->gid_type == IBV_GID_TYPE_IB) {
        *subnet = subnet_of(entry->gid, INFINIBAND_PREFIX_BITS);
        return true;
    }
    const struct {
        struct nlmsghdr header;
        struct rtmsg route;
    } request = {{.nlmsg_len = sizeof request, .nlmsg_type = RTM_GETROUTE, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP},
                 {.rtm_family = ib_gid_is_ipv4(&entry->gid) ? AF_INET : AF_INET6}};
    struct ib_subnet widest = {.bits = GID_BITS};
    char *buffer = entry->ndev_ifindex ? malloc(DUMP_BYTES) : NULL;
    int fd = buffer ? tutti_fd_socket(AF_NETLINK, SOCK_RAW) : -1; /* protocol 0 is NETLINK_ROUTE */
    bool found = fd >= 0 && send(fd, &request, sizeof request, 0) > 0 && read_routes(fd, buffer, entry, &widest);
    tutti_fd_close(fd);
    free(buffer);
    if (found)
        *subnet = widest;
    return found;
}
