/* Lists the active ports of the host's RDMA NICs, each of which is a device of the plugin. The ABI numbers devices per
 * process, so they are found by the first init and kept until the last finalize. */
#ifndef TUTTI_NET_IB_DEVICE_H
#define TUTTI_NET_IB_DEVICE_H

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>
#include <tutti/net.h>

enum { IB_MAX_RECEIVES = 8 }; /* buffers in one irecv */
#define IB_MAX_MESSAGE ((size_t)1 << 30)

struct ib_device {
    char name[IBV_SYSFS_NAME_MAX];
    uint8_t port;
    struct ibv_context *context;
    struct ibv_pd *domain;
    ncclNetProperties_v12_t properties;
    pthread_mutex_t regions_lock;
    void *regions; /* a tsearch tree of those that can be shared */
};

/* Succeeds only if there is at least one device. */
ncclResult_t ib_devices_acquire(void);
void ib_devices_release(void);
int ib_device_count(void);
ncclResult_t ib_device_get(int index, struct ib_device **device);

#endif
