/* Tells whether a device's link is down. libfabric gives that only once, so this asks the kernel. */
#ifndef TUTTI_NET_OFI_LINK_H
#define TUTTI_NET_OFI_LINK_H

#include <rdma/fabric.h>
#include <stdbool.h>

/* Returns false if it cannot tell, as for a device that is neither an IP interface nor in /sys/class/infiniband. */
bool ofi_link_is_down(const struct fi_info *info);

#endif
