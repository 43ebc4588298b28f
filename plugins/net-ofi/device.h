/* Lists the domains of one libfabric provider, each of which is a device of the plugin. The ABI numbers devices per
 * process, so they are found by the first init and kept until the last finalize. */
#ifndef TUTTI_NET_OFI_DEVICE_H
#define TUTTI_NET_OFI_DEVICE_H

#include "plugins/net-ofi/library.h"

#include <rdma/fi_domain.h>
#include <stdbool.h>

enum { OFI_MAX_DEVICES = 32 };

struct ofi_device {
    struct fi_info *info;
    enum fi_hmem_iface gpu_kind; /* FI_HMEM_SYSTEM if it takes no GPU memory */
    bool flushes;                /* after receives into GPU memory */
    bool may_fail_over; /* there are other devices, so a connection may close in mid-transfer while others go on */
    bool bounces;       /* host data goes through the plugin's own buffers, which the provider may keep after a close */

    uint16_t receipts_from; /* see receipts.h */
    ncclNetProperties_v12_t properties;
};

/* Succeeds only if there is at least one device. */
ncclResult_t ofi_devices_acquire(void);
void ofi_devices_release(void);
/* Warns once of bad settings, and if libfabric has fallen back to IP on a host with RDMA devices. It is for the first
 * connection, since a job on one host makes none. */
void ofi_devices_give_warnings(void);
/* Given memory that is not registered, such a provider copies it or has the kernel do so. Any other may register it and
 * cache that, which goes stale if the program frees the memory and the cache is not told. */
bool ofi_provider_only_copies(const struct fi_info *info);
const char *ofi_receive_queue_setting(const struct fi_info *info);
int ofi_device_count(void);
ncclResult_t ofi_device_get(int index, const struct ofi_device **device);

#endif
