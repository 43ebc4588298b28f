#include "plugins/common/interfaces.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/name_filter.h"
#include "plugins/common/nccl_number.h"

#include <errno.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <string.h>

enum class { INFINIBAND, NEAR, ORDINARY, VIRTUAL, LOOPBACK, LINK_LOCAL, UNUSABLE };

static bool read_usable_address(const struct ifaddrs *entry, struct tutti_address *address) {
    return (entry->ifa_flags & IFF_UP) && tutti_address_from(entry->ifa_addr, address);
}

static bool on_subnet(const struct ifaddrs *entry, const struct tutti_address *own, const struct tutti_address *other) {
    struct tutti_address mask;
    if (!other || other->family != own->family || !tutti_address_from(entry->ifa_netmask, &mask))
        return false;
    for (size_t i = 0; i < sizeof mask.ip; i++)
        if ((own->ip[i] ^ other->ip[i]) & mask.ip[i])
            return false;
    return true;
}

/* Bridges and tunnels of containers and virtual machines, and links to the host's own management controller. */
static bool seems_host_local(const char *name, const struct tutti_address *address) {
    static const char prefixes[] =
        "docker,podman,virbr,veth,br-,lxc,lxd,cni,flannel,cali,cilium_,weave,kube-,nodelocaldns,tunl,vxlan,usb,idrac";
    return tutti_name_filter_accepts(prefixes, name) ||
           (address->family == AF_INET && address->ip[0] == 169 && address->ip[1] == 254);
}

/* Nearly every interface has such an address, so it counts only where a setting points to that interface. */
static enum class classify_link_local(const struct ifaddrs *entry, const struct tutti_interface_request *request) {
    const unsigned in_use = tutti_link_local_interface;
    if (in_use && in_use != if_nametoindex(entry->ifa_name)) return UNUSABLE;
    return request->filter ? LINK_LOCAL
           : in_use        ? NEAR
                           : UNUSABLE;
}

static enum class classify(const struct ifaddrs *entry, const struct tutti_address *address,
                           const struct tutti_interface_request *request) {
    if (request->family != AF_UNSPEC && address->family != request->family) return UNUSABLE;
    if (request->filter && !tutti_name_filter_accepts(request->filter, entry->ifa_name)) return UNUSABLE;
    if (tutti_address_is_link_local(address)) return classify_link_local(entry, request);
    /* Interfaces that the user named are all wanted alike. */
    if (request->filter && request->filter[strspn(request->filter, TUTTI_PADDING)] != '^') return ORDINARY;
    bool running = entry->ifa_flags & IFF_RUNNING;
    if (running && tutti_name_filter_accepts("ib", entry->ifa_name)) return INFINIBAND;
    if (on_subnet(entry, address, request->near)) return NEAR;
    if (entry->ifa_flags & IFF_LOOPBACK) return LOOPBACK;
    return !running || seems_host_local(entry->ifa_name, address) ? VIRTUAL : ORDINARY;
}

static void add(struct tutti_interfaces *chosen, const char *name, const struct tutti_address *address) {
    for (int i = 0; i < chosen->count; i++)
        if (strcmp(chosen->list[i].name, name) == 0)
            return;
    if (chosen->count == TUTTI_MAX_INTERFACES)
        return;
    struct tutti_interface *added = &chosen->list[chosen->count++];
    snprintf(added->name, sizeof added->name, "%s", name);
    added->address = *address;
}

static void explain_none(const struct ifaddrs *all, const struct tutti_interface_request *request,
                         struct tutti_interfaces *chosen) {
    size_t size = sizeof chosen->problem;
    const char *family = request->family == AF_INET ? "IPv4" : request->family == AF_INET6 ? "IPv6" : "IP";
    size_t used = (size_t)snprintf(
        chosen->problem, size, "no interface with an %s address%s%.100s. Those that are up:", family,
        request->filter ? " matches NCCL_SOCKET_IFNAME=" : " is up", request->filter ? request->filter : "");
    size_t heading = used;
    for (const struct ifaddrs *entry = all; entry && used < size; entry = entry->ifa_next) {
        struct tutti_address address;
        if (read_usable_address(entry, &address))
            used += (size_t)snprintf(chosen->problem + used, size - used, " %s (%s)", entry->ifa_name,
                                     tutti_address_format(&address).text);
    }
    if (used == heading)
        snprintf(chosen->problem + used, size - used, " none");
}

static void find_best(const struct ifaddrs *all, const struct tutti_interface_request *request,
                      struct tutti_interfaces *chosen) {
    int preferred_family = request->near ? request->near->family : AF_INET;
    int best = 2 * UNUSABLE;
    for (const struct ifaddrs *entry = all; entry; entry = entry->ifa_next) {
        struct tutti_address address;
        if (!read_usable_address(entry, &address))
            continue;
        int order = 2 * (int)classify(entry, &address, request) + (address.family != preferred_family);
        if (order >= 2 * UNUSABLE || order > best)
            continue;
        if (order < best)
            chosen->count = 0;
        best = order;
        add(chosen, entry->ifa_name, &address);
    }
    if (best / 2 == LINK_LOCAL) {
        chosen->count = 1;
        tutti_link_local_interface = if_nametoindex(chosen->list->name);
    }
}

/* NCCL drops what follows a colon in each name. It ignores a value that has no name, or only one character. */
static void find_as_nccl_does(const struct ifaddrs *all, struct tutti_interface_request request,
                              struct tutti_interfaces *chosen) {
    char names[256] = "";
    const char *given = request.filter;
    for (size_t used = 0; *request.filter && used + 1 < sizeof names;)
        if (*request.filter == ':')
            request.filter += strcspn(request.filter, ",");
        else
            names[used++] = *request.filter++;
    request.filter = strlen(given) > 1 && names[strspn(names, "=," TUTTI_PADDING)] ? names : NULL;
    find_best(all, &request, chosen);
    snprintf(chosen->problem, sizeof chosen->problem, "NCCL_SOCKET_IFNAME=%.100s matches no interface, and %s%s", given,
             request.filter ? "counts as " : "is ignored", request.filter ? names : "");
}

ncclResult_t tutti_interfaces_choose(const struct tutti_interface_request *request, struct tutti_interfaces *chosen) {
    struct ifaddrs *all;
    chosen->count = 0;
    *chosen->problem = '\0';
    if (getifaddrs(&all) != 0) {
        snprintf(chosen->problem, sizeof chosen->problem, "cannot list the network interfaces: %s",
                 tutti_errno_text(errno));
        return ncclSystemError;
    }
    find_best(all, request, chosen);
    if (!chosen->count && request->filter)
        find_as_nccl_does(all, *request, chosen);
    if (!chosen->count)
        explain_none(all, request, chosen);
    freeifaddrs(all);
    return chosen->count ? ncclSuccess : ncclInvalidUsage;
}
