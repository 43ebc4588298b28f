/* Opens the chosen ports of the host's RDMA NICs, each of which is a device of the plugin. The ABI numbers devices per
 * process, so they are found by the first init and kept until the last finalize. */
#ifndef TUTTI_NET_IB_DEVICE_H
#define TUTTI_NET_IB_DEVICE_H

#include "plugins/net-ib/pacing.h"
#include "plugins/net-ib/settings.h"

#include <pthread.h>
#include <stdatomic.h>

enum { IB_MAX_DEVICES = 32 };
enum { IB_MAX_RECEIVES = 8 }; /* buffers in one irecv */
#define IB_MAX_MESSAGE ((size_t)1 << 30)

struct ib_device {
    char name[IBV_SYSFS_NAME_MAX];
    struct ibv_context *context;
    struct ibv_pd *domain;
    ncclNetProperties_v12_t properties;
    pthread_mutex_t regions_lock;
    void *regions; /* a tsearch tree of all registrations */
    pthread_mutex_t queues_lock;
    struct ib_completion_queue *queues;
    struct ib_pacing pacing;
    unsigned max_completions; /* in one queue */
    uint8_t port;
    bool was_routable;      /* at init */
    atomic_bool has_failed; /* the card has reported a fatal error */
    bool was_down;          /* as the events' thread last logged it */
};

/* Succeeds only if there is at least one device. The first caller's settings choose the ports. A GID index
 * that no port has is taken out of the settings. */
ncclResult_t ib_devices_acquire(struct ib_settings *settings);
void ib_devices_release(void);
int ib_device_count(void);
ncclResult_t ib_device_get(int index, struct ib_device **device);
/* Asks the card about the port, and fails unless it is up. */
ncclResult_t ib_device_check_port(const struct ib_device *device, struct ibv_port_attr *port);

#endif
