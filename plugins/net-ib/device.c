#include "plugins/net-ib/device.h"

#include "plugins/common/array.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/common/tuning.h"
#include "plugins/net-ib/events.h"
#include "plugins/net-ib/ports.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int users, device_count, ignored_gid_index;
static struct ib_device devices[IB_MAX_DEVICES];

struct search {
    const char *filter;
    struct ib_gid_request gid;
    struct ib_port *ports;
    size_t count, capacity;
    char passed_over[768];
    bool lacks_gid_index; /* some port does */
};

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

static void describe(struct ib_device *device, const struct ibv_device_attr *card, const struct ib_port *port) {
    device->max_completions = (unsigned)card->max_cqe;
    device->properties = (ncclNetProperties_v12_t){
        .name = device->name,
        .pciPath = ib_card_pci_path(port->card),
        .guid = card->sys_image_guid,
        .ptrSupport = NCCL_PTR_HOST | (has_peer_memory() ? NCCL_PTR_CUDA : 0) |
                      (has_dma_buf(device->domain) ? NCCL_PTR_DMABUF : 0),
        .regIsGlobal = 1,
        .speed = port->speed,
        .port = device->port,
        .maxComms = card->max_qp,
        .maxRecvs = IB_MAX_RECEIVES,
        .netDeviceType = NCCL_NET_DEVICE_HOST,
        .vProps = {.ndevs = 1, .devs = {device_count}},
        .maxP2pBytes = port->max_message < IB_MAX_MESSAGE ? port->max_message : IB_MAX_MESSAGE,
        .maxCollBytes = IB_MAX_MESSAGE,
        .maxMultiRequestSize = 1,
        .railId = port->placement.rail,
        .planeId = port->placement.plane,
    };
}

/* Port 0 means the whole card. */
static void pass_over(struct search *search, struct ibv_device *card, int port, const char *problem) {
    char name[IBV_SYSFS_NAME_MAX + sizeof " port -2147483648"];
    size_t used = strlen(search->passed_over);
    snprintf(name, sizeof name, port ? "%s port %d" : "%s", ibv_get_device_name(card), port);
    snprintf(search->passed_over + used, sizeof search->passed_over - used, " [%s: %s]", name, problem);
    TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "%s is not used: %s", name, problem);
}

/* Returns null, or why the port is of no use. */
static const char *open_device(const struct ib_port *port, const struct ib_gid_request *request) {
    struct ib_device *device = &devices[device_count];
    struct ibv_device_attr card;
    *device = (struct ib_device){.port = port->number,
                                 .was_routable = port->is_routable,
                                 .context = ibv_open_device(port->card),
                                 .regions_lock = PTHREAD_MUTEX_INITIALIZER,
                                 .queues_lock = PTHREAD_MUTEX_INITIALIZER,
                                 .pacing.lock = PTHREAD_MUTEX_INITIALIZER};
    if (!device->context)
        return tutti_errno_text(errno);
    snprintf(device->name, sizeof device->name, "%s", ibv_get_device_name(port->card));
    int error = ibv_query_device(device->context, &card);
    if (error || !(device->domain = ibv_alloc_pd(device->context))) {
        const char *problem = tutti_errno_text(error ? error : errno);
        ibv_close_device(device->context);
        return problem;
    }
    describe(device, &card, port);
    TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "IB device %d is %s port %d (%s, %d Mbit/s)", device_count++, device->name,
                     device->port, port->is_roce ? "RoCE" : "InfiniBand", port->speed);
    if (port->is_roce && request->index < 0 && request->has_range && !ib_subnet_contains(&request->range, &port->gid))
        tutti_plugin_keep_warning("%s port %d has no address in NCCL_IB_ADDR_RANGE, and uses %s", device->name,
                                  device->port, ib_gid_format(&port->gid).text);
    return NULL;
}

static void close_devices(void) {
    while (device_count) {
        struct ib_device *device = &devices[--device_count];
        free(device->properties.pciPath);
        ibv_dealloc_pd(device->domain);
        ibv_close_device(device->context);
    }
}

/* Returns null, or why the port is of no use, which may be text in `gid`. */
static const char *add_port(struct search *search, struct ibv_context *context, uint8_t number,
                            struct ib_gid_choice *gid) {
    struct ib_port port = {.card = context->device, .number = number};
    struct ibv_port_attr attributes;
    if (!ib_hca_filter_accepts(search->filter, ibv_get_device_name(port.card), number, &port.placement))
        return "left out by NCCL_IB_HCA";
    int error = ib_port_query(context, number, &attributes, &port.speed);
    if (error || !ib_port_is_up(&attributes))
        return error ? tutti_errno_text(error) : "not active";
    ncclResult_t result = ib_gid_choose(context, number, &attributes, &search->gid, gid);
    search->lacks_gid_index |= result == ncclInvalidUsage;
    if (result)
        return gid->problem;
    if (!TUTTI_RESERVE(search->ports, search->capacity, search->count + 1))
        return tutti_errno_text(ENOMEM);
    port.is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    port.is_confined = ib_subnet_confining(&gid->entry, &port.subnet);
    port.gid = gid->entry.gid;
    port.is_routable = gid->is_routable;
    port.pci_address = ib_card_pci_address(port.card);
    port.max_message = attributes.max_msg_sz;
    search->ports[search->count++] = port;
    return NULL;
}

static void add_card(struct search *search, struct ibv_device *card) {
    struct ibv_device_attr attributes = {0};
    struct ibv_context *context = ibv_open_device(card);
    int error = context ? ibv_query_device(context, &attributes) : errno;
    /* iWARP cannot be connected by hand, and EFA has no reliable connections. */
    bool is_usable = context && !error && card->transport_type == IBV_TRANSPORT_IB;
    if (!is_usable)
        pass_over(search, card, 0, error ? tutti_errno_text(error) : "neither InfiniBand nor RoCE");
    for (int port = 1; is_usable && port <= attributes.phys_port_cnt; port++) {
        struct ib_gid_choice gid;
        const char *problem = add_port(search, context, (uint8_t)port, &gid);
        if (problem)
            pass_over(search, card, port, problem);
    }
    if (context)
        ibv_close_device(context);
}

static void open_best_ports(struct search *search) {
    if (!search->filter)
        search->count = ib_ports_keep_fastest(search->ports, search->count);
    ib_ports_sort(search->ports, search->count);
    for (size_t i = 0; search->ports && i < search->count; i++) {
        const struct ib_port *port = &search->ports[i];
        const char *problem = device_count < IB_MAX_DEVICES ? open_device(port, &search->gid) : "too many ports";
        if (problem)
            pass_over(search, port->card, port->number, problem);
    }
}

static const char *read_filter(void) {
    const char *filter = tutti_plugin_setting("NCCL_IB_HCA");
    if (!ib_hca_filter_is_valid(filter))
        tutti_plugin_keep_warning(
            "NCCL_IB_HCA=%.100s is not [^][=]NAME[:PORT[:RAIL[:PLANE]]],..., and its other parts are ignored", filter);
    return ib_hca_filter_is_empty(filter) ? NULL : filter;
}

/* A GID's index differs between hosts and containers. One that no port has must not cost the job its RDMA. */
static void add_cards(struct search *search, struct ibv_device **cards, int count) {
    for (int i = 0; i < count; i++)
        add_card(search, cards[i]);
    if (search->count || !search->lacks_gid_index)
        return;
    tutti_plugin_keep_warning("NCCL_IB_GID_INDEX=%d is in use on no port, and is ignored", search->gid.index);
    search->gid.index = -1;
    search->lacks_gid_index = false;
    *search->passed_over = '\0';
    for (int i = 0; i < count; i++)
        add_card(search, cards[i]);
}

static ncclResult_t find_devices(const struct ib_settings *settings) {
    struct search search = {.filter = read_filter(), .gid = settings->gid};
    int count = 0;
    /* Before Linux 5.12, a fork would otherwise take registered pages away from the parent. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED)
        ibv_fork_init();
    struct ibv_device **cards = ibv_get_device_list(&count);
    add_cards(&search, cards, cards ? count : 0);
    ignored_gid_index = search.gid.index < 0 ? settings->gid.index : -1;
    open_best_ports(&search);
    free(search.ports);
    if (cards)
        ibv_free_device_list(cards);
    if (!device_count && !*search.passed_over)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "libibverbs finds no RDMA card");
    if (!device_count)
        return TUTTI_PLUGIN_FAIL(search.filter ? ncclInvalidUsage : ncclSystemError, "no RDMA port can be used:%s",
                                 search.passed_over);
    ncclResult_t result = ib_events_start(devices, device_count);
    if (result)
        close_devices();
    return result;
}

ncclResult_t ib_devices_acquire(struct ib_settings *settings) {
    pthread_mutex_lock(&lock);
    ncclResult_t result = users ? ncclSuccess : find_devices(settings);
    users += result == ncclSuccess;
    if (settings->gid.index == ignored_gid_index)
        settings->gid.index = -1;
    pthread_mutex_unlock(&lock);
    return result;
}

void ib_devices_release(void) {
    pthread_mutex_lock(&lock);
    if (!--users) {
        ib_events_stop();
        close_devices();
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

ncclResult_t ib_device_check_port(const struct ib_device *device, struct ibv_port_attr *port) {
    int error = ibv_query_port(device->context, device->port, port);
    if (device->has_failed || error)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "%s port %d cannot be used: %s", device->name, device->port,
                                 error ? tutti_errno_text(error) : "the card has failed");
    return ib_port_is_up(port) ? ncclSuccess
                               : TUTTI_PLUGIN_FAIL(ncclSystemError, "%s port %d is down", device->name, device->port);
}
