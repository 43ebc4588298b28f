#include "plugins/net-ib/device.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-ib/hca_filter.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DEVICES = 32 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int users, device_count;
static struct ib_device devices[MAX_DEVICES];

/* Both fields have one bit set. */
static int speed_in_mbps(const struct ibv_port_attr *port) {
    static const int lanes[] = {1, 4, 8, 12, 2},
                     lane_speeds[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    int width = ffs(port->active_width), speed = ffs(port->active_speed);
    return width && width <= 5 && speed ? lanes[width - 1] * lane_speeds[speed - 1] : 0;
}

/* Where the GPU drivers show that they let RDMA cards pin their memory. */
static bool has_peer_memory(void) {
    static const char *const signs[] = {"/sys/kernel/mm/memory_peers/amdkfd", "/sys/kernel/memory_peers/amdkfd",
                                        "/sys/kernel/mm/memory_peers/nv_mem", "/sys/kernel/mm/memory_peers/nv_mem_nc",
                                        "/sys/module/nvidia_peermem"};
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        if (access(signs[i], F_OK) == 0)
            return true;
    return false;
}

/* A driver that has it gets as far as finding the descriptor bad. */
static bool has_dma_buf(struct ibv_pd *domain) {
    return !ibv_reg_dmabuf_mr(domain, 0, 0, 0, -1, 0) && errno != EOPNOTSUPP && errno != EPROTONOSUPPORT;
}

static void describe(struct ib_device *device, const struct ibv_device_attr *card, const struct ibv_port_attr *port,
                     struct ib_placement placement) {
    char path[IBV_SYSFS_PATH_MAX + sizeof "/device"];
    snprintf(path, sizeof path, "%s/device", device->context->device->ibdev_path);
    device->properties = (ncclNetProperties_v12_t){
        .name = device->name,
        .pciPath = realpath(path, NULL),
        .guid = card->sys_image_guid,
        .ptrSupport = NCCL_PTR_HOST | (has_peer_memory() ? NCCL_PTR_CUDA : 0) |
                      (has_dma_buf(device->domain) ? NCCL_PTR_DMABUF : 0),
        .regIsGlobal = 1,
        .speed = speed_in_mbps(port),
        .port = device->port,
        .maxComms = card->max_qp,
        .maxRecvs = IB_MAX_RECEIVES,
        .netDeviceType = NCCL_NET_DEVICE_HOST,
        .vProps = {.ndevs = 1, .devs = {device_count}},
        .maxP2pBytes = port->max_msg_sz < IB_MAX_MESSAGE ? port->max_msg_sz : IB_MAX_MESSAGE,
        .maxCollBytes = IB_MAX_MESSAGE,
        .maxMultiRequestSize = 1,
        .railId = placement.rail,
        .planeId = placement.plane,
    };
}

/* Returns null, or why the port is of no use. */
static const char *add_port(struct ibv_device *card, const struct ibv_device_attr *attributes, uint8_t number,
                            const char *filter) {
    struct ib_device *device = &devices[device_count];
    struct ib_placement placement;
    struct ibv_port_attr port;
    *device = (struct ib_device){.port = number, .regions_lock = PTHREAD_MUTEX_INITIALIZER};
    snprintf(device->name, sizeof device->name, "%s", ibv_get_device_name(card));
    if (!ib_hca_filter_accepts(filter, device->name, number, &placement))
        return "left out by NCCL_IB_HCA";
    device->context = ibv_open_device(card);
    if (!device->context)
        return tutti_errno_text(errno);
    int error = ibv_query_port(device->context, number, &port);
    const char *problem = error ? tutti_errno_text(error) : port.state != IBV_PORT_ACTIVE ? "not active" : NULL;
    if (!problem && !(device->domain = ibv_alloc_pd(device->context)))
        problem = tutti_errno_text(errno);
    if (problem) {
        ibv_close_device(device->context);
        return problem;
    }
    describe(device, attributes, &port, placement);
    TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "IB device %d is %s port %d (%s)", device_count++, device->name, number,
                     port.link_layer == IBV_LINK_LAYER_ETHERNET ? "RoCE" : "InfiniBand");
    return NULL;
}

static void add_card(struct ibv_device *card, const char *filter, FILE *passed_over) {
    struct ibv_device_attr attributes = {0};
    struct ibv_context *context = ibv_open_device(card);
    int error = context ? ibv_query_device(context, &attributes) : errno;
    if (context)
        ibv_close_device(context);
    /* iWARP cannot be connected by hand, and EFA has no reliable connections. */
    if (error || card->transport_type != IBV_TRANSPORT_IB) {
        fprintf(passed_over, " [%s: %s]", ibv_get_device_name(card),
                error ? tutti_errno_text(error) : "neither InfiniBand nor RoCE");
        return;
    }
    for (int port = 1; port <= attributes.phys_port_cnt && device_count < MAX_DEVICES; port++) {
        const char *problem = add_port(card, &attributes, (uint8_t)port, filter);
        if (problem)
            fprintf(passed_over, " [%s port %d: %s]", ibv_get_device_name(card), port, problem);
    }
}

static int compare_cards(const void *a, const void *b) {
    return strverscmp(ibv_get_device_name(*(struct ibv_device *const *)a),
                      ibv_get_device_name(*(struct ibv_device *const *)b));
}

/* In the order of their names, so that like hosts number them alike. */
static ncclResult_t find_devices(void) {
    char reasons[768] = "";
    const char *filter = tutti_plugin_setting("NCCL_IB_HCA");
    int count = 0;
    if (!ib_hca_filter_is_valid(filter))
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "NCCL_IB_HCA=%s is not [^][=]NAME[:PORT[:RAIL[:PLANE]]],...",
                                 filter);
    /* Before Linux 5.12, a fork would otherwise take registered pages away from the parent. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
        ibv_fork_init();
    struct ibv_device **cards = ibv_get_device_list(&count);
    FILE *passed_over = cards && count ? fmemopen(reasons, sizeof reasons - 1, "w") : NULL;
    if (passed_over) {
        qsort(cards, (size_t)count, sizeof(struct ibv_device *), compare_cards);
        for (int i = 0; i < count; i++)
            add_card(cards[i], filter, passed_over);
        fclose(passed_over);
    }
    if (cards)
        ibv_free_device_list(cards);
    if (device_count)
        return ncclSuccess;
    return TUTTI_PLUGIN_FAIL(*reasons && filter ? ncclInvalidUsage : ncclSystemError, "%s%s",
                             *reasons ? "no RDMA port can be used:" : "libibverbs finds no RDMA card", reasons);
}

ncclResult_t ib_devices_acquire(void) {
    pthread_mutex_lock(&lock);
    ncclResult_t result = users ? ncclSuccess : find_devices();
    users += result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    return result;
}

void ib_devices_release(void) {
    pthread_mutex_lock(&lock);
    for (users--; !users && device_count;) {
        struct ib_device *device = &devices[--device_count];
        free(device->properties.pciPath);
        ibv_dealloc_pd(device->domain);
        ibv_close_device(device->context);
    }
    pthread_mutex_unlock(&lock);
}

int ib_device_count(void) {
    return device_count;
}

ncclResult_t ib_device_get(int index, struct ib_device **device) {
    if (index < 0 || index >= device_count)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "there is no device %d among %d", index, device_count);
    *device = &devices[index];
    return ncclSuccess;
}
