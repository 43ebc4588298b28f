/* Loads libfabric at the first init, and never unloads it. Most of its API is inline, so few functions are needed. */
#ifndef TUTTI_NET_OFI_LIBRARY_H
#define TUTTI_NET_OFI_LIBRARY_H

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <tutti/net.h>

extern struct ofi_library {
    __typeof__(fi_version) *version;
    __typeof__(fi_getinfo) *getinfo;
    __typeof__(fi_dupinfo) *dupinfo;
    __typeof__(fi_freeinfo) *freeinfo;
    __typeof__(fi_fabric) *fabric;
    __typeof__(fi_strerror) *strerror;
} libfabric;

/* Only one thread may call this at a time. */
ncclResult_t ofi_library_open(void);

#endif
