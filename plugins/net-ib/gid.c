#include "plugins/net-ib/gid.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/tcp.h"

#include <arpa/inet.h>
#include <errno.h>
#include <stdio.h>

/* Best first. RoCE v1 and link-local addresses stop at the first router. */
enum reach { INFINIBAND, ROUTED, ROUTED_IN_OTHER_FAMILY, LINK_LOCAL, ROCE_V1, NONE };
static const char *const kinds[NONE] = {"InfiniBand", "RoCE v2", "RoCE v2", "RoCE v2, link-local", "RoCE v1"};

struct ib_gid_text ib_gid_format(const union ibv_gid *gid) {
    struct ib_gid_text text = {""};
    bool is_ipv4 = ib_gid_is_ipv4(gid);
    inet_ntop(is_ipv4 ? AF_INET : AF_INET6, gid->raw + (is_ipv4 ? IB_IPV4_AT : 0), text.text, sizeof text.text);
    return text;
}

static enum reach judge(const struct ibv_gid_entry *entry, bool prefers_ipv6) {
    const uint8_t *raw = entry->gid.raw;
    if (!entry->gid.global.interface_id &&
        (!entry->gid.global.subnet_prefix || entry->gid_type != IBV_GID_TYPE_ROCE_V2))
        return NONE;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return entry->gid_type == IBV_GID_TYPE_IB ? INFINIBAND : ROCE_V1;
    bool is_ipv4 = ib_gid_is_ipv4(&entry->gid);
    if (is_ipv4 ? raw[IB_IPV4_AT] == 169 && raw[IB_IPV4_AT + 1] == 254 : tutti_ipv6_is_link_local(raw))
        return LINK_LOCAL;
    return is_ipv4 == prefers_ipv6 ? ROUTED_IN_OTHER_FAMILY : ROUTED;
}

/* In a container, the entries of other containers' interfaces cannot be read. */
ncclResult_t ib_gid_choose(struct ibv_context *context, uint8_t port, const struct ibv_port_attr *attributes,
                           const struct ib_gid_request *request, struct ib_gid_choice *choice) {
    enum { NO_RANK = 2 * NONE };
    bool is_roce = attributes->link_layer == IBV_LINK_LAYER_ETHERNET;
    int wanted = is_roce ? request->index : -1, best = NO_RANK, error = 0;
    for (int index = wanted < 0 ? 0 : wanted;
         index < (wanted < 0 ? attributes->gid_tbl_len : wanted + 1) && best > ROUTED; index++) {
        struct ibv_gid_entry entry;
        error = ibv_query_gid_ex(context, port, (uint32_t)index, &entry, 0);
        enum reach reach = error ? NONE : judge(&entry, request->prefers_ipv6);
        if (reach == NONE)
            continue;
        bool is_outside = is_roce && request->has_range && !ib_subnet_contains(&request->range, &entry.gid);
        int rank = (int)reach + (is_outside ? NONE : 0);
        if (rank < best) {
            best = rank;
            choice->entry = entry;
            choice->is_routable = reach == ROUTED || reach == ROUTED_IN_OTHER_FAMILY;
            choice->kind = kinds[reach];
        }
    }
    if (best < NO_RANK)
        return ncclSuccess;
    const char *name = ibv_get_device_name(context->device);
    if (wanted >= 0)
        snprintf(choice->problem, sizeof choice->problem,
                 "NCCL_IB_GID_INDEX=%d is not in use on %s port %d: %s. Unset it to have one chosen", wanted, name,
                 port, tutti_errno_text(error ? error : ENODATA));
    else
        snprintf(choice->problem, sizeof choice->problem,
                 "%s port %d has no GID that can be read. Give its interface an IP address", name, port);
    return wanted >= 0 ? ncclInvalidUsage : ncclSystemError;
}
