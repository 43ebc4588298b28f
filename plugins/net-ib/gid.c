#include "plugins/net-ib/gid.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"

#include <arpa/inet.h>
#include <errno.h>
#include <string.h>

enum { IPV4_AT = 12 };
/* Best first. RoCE v1 and link-local addresses stop at the first router. */
enum reach { INFINIBAND, ROUTED_IPV4, ROUTED_IPV6, LINK_LOCAL, ROCE_V1, NONE };

bool ib_gid_is_ipv4(const union ibv_gid *gid) {
    return memcmp(gid->raw, "\0\0\0\0\0\0\0\0\0\0\xff\xff", IPV4_AT) == 0;
}

struct ib_gid_text ib_gid_format(const union ibv_gid *gid) {
    struct ib_gid_text text = {""};
    bool is_ipv4 = ib_gid_is_ipv4(gid);
    inet_ntop(is_ipv4 ? AF_INET : AF_INET6, gid->raw + (is_ipv4 ? IPV4_AT : 0), text.text, sizeof text.text);
    return text;
}

static enum reach judge(const struct ibv_gid_entry *entry) {
    const uint8_t *raw = entry->gid.raw;
    if (!entry->gid.global.interface_id &&
        (!entry->gid.global.subnet_prefix || entry->gid_type != IBV_GID_TYPE_ROCE_V2))
        return NONE;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return entry->gid_type == IBV_GID_TYPE_IB ? INFINIBAND : ROCE_V1;
    if (ib_gid_is_ipv4(&entry->gid))
        return raw[IPV4_AT] == 169 && raw[IPV4_AT + 1] == 254 ? LINK_LOCAL : ROUTED_IPV4;
    return raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80 ? LINK_LOCAL : ROUTED_IPV6;
}

/* In a container, the entries of other containers' interfaces cannot be read. */
ncclResult_t ib_gid_choose(const struct ib_device *device, int table_length, int wanted, struct ibv_gid_entry *chosen) {
    enum reach best = NONE;
    int error = 0;
    for (int index = wanted < 0 ? 0 : wanted; index < (wanted < 0 ? table_length : wanted + 1) && best > ROUTED_IPV4;
         index++) {
        struct ibv_gid_entry entry;
        error = ibv_query_gid_ex(device->context, device->port, (uint32_t)index, &entry, 0);
        if (!error && judge(&entry) < best) {
            best = judge(&entry);
            *chosen = entry;
        }
    }
    if (best == NONE && wanted >= 0)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage,
                                 "NCCL_IB_GID_INDEX=%d is not in use on %s port %d: %s. Unset it to have one chosen",
                                 wanted, device->name, device->port, tutti_errno_text(error ? error : ENODATA));
    if (best == NONE)
        return TUTTI_PLUGIN_FAIL(ncclSystemError,
                                 "%s port %d has no GID that can be read. Give its interface an IP address",
                                 device->name, device->port);
    TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "%s port %d uses GID %u, %s (%s)", device->name, device->port, chosen->gid_index,
                     ib_gid_format(&chosen->gid).text,
                     best == INFINIBAND   ? "InfiniBand"
                     : best == ROCE_V1    ? "RoCE v1"
                     : best == LINK_LOCAL ? "RoCE v2, link-local"
                                          : "RoCE v2");
    return ncclSuccess;
}
