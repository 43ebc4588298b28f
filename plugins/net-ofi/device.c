#include "plugins/net-ofi/device.h"

#include "plugins/common/handshake.h"
#include "plugins/common/host.h"
#include "plugins/common/name_filter.h"
#include "plugins/common/rdma_cards.h"
#include "plugins/common/tuning.h"
#include "plugins/net-ofi/endpoint.h"
#include "plugins/net-ofi/gpu.h"
#include "plugins/net-ofi/newer_api.h"
#include "plugins/net-ofi/receipts.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#define FOR_FLUSHES (FI_RMA | FI_READ | FI_REMOTE_READ)
#define MAX_MESSAGE ((size_t)1 << 30)
enum { UNKNOWN_SPEED_MBPS = 10000 };
/* Half of these are for idle connections, of which 1,024 ranks have 2 for each peer, with 8 receives each. */
enum { WANTED_RECEIVES = 32768 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int users, device_count, flush_disabled;
static atomic_bool has_fallen_back;
static struct fi_info *offers;
static struct ofi_device devices[OFI_MAX_DEVICES];

static bool kernel_is_at_least(const char *release) {
    struct utsname system;
    return uname(&system) == 0 && strverscmp(system.release, release) >= 0;
}

/* Before Linux 5.13 the efa provider aborts a process that forks, unless it is told to prepare for that. Preparing
 * costs it its huge pages, and it aborts if those were asked for too. */
static void let_efa_fork(void) {
    if (!kernel_is_at_least("5.13") && !tutti_plugin_setting("FI_EFA_USE_HUGE_PAGE") && tutti_host_has_efa_card())
        setenv(libfabric.version() >= FI_VERSION(1, 13) ? "FI_EFA_FORK_SAFE" : "RDMAV_FORK_SAFE", "1", 0);
}

bool ofi_provider_only_copies(const struct fi_info *info) {
    return tutti_name_filter_accepts("tcp,net,udp,sockets,shm,sm2", info->fabric_attr->prov_name);
}

/* The modes are all those that the plugin can honour; a provider keeps the ones that it needs. */
static int ask(uint32_t version, uint64_t capabilities, char *provider, size_t receives, struct fi_info **found) {
    struct fi_info *hints = libfabric.dupinfo(NULL);
    if (!hints)
        return -FI_ENOMEM;
    hints->caps = FI_TAGGED | capabilities;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    /* A rank may exit as soon as its sends are done. */
    hints->tx_attr->op_flags = FI_TRANSMIT_COMPLETE;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
    hints->rx_attr->size = receives;
    hints->fabric_attr->prov_name = provider;
    int error = libfabric.getinfo(version, NULL, NULL, 0, hints, found);
    hints->fabric_attr->prov_name = NULL; /* which freeinfo would free */
    libfabric.freeinfo(hints);
    return error;
}

/* The provider is chosen first, since asking for a long receive queue would pass over one that has a shorter limit. */
static int ask_for_offers(uint32_t version, uint64_t capabilities, struct fi_info **found) {
    int error = ask(version, capabilities, NULL, 0, found);
    for (size_t receives = WANTED_RECEIVES; !error && receives > (*found)->rx_attr->size; receives /= 2) {
        char *provider = (*found)->fabric_attr->prov_name;
        struct fi_info *longer = NULL;
        if (ask(version, capabilities, provider, receives, &longer) != 0)
            continue;
        bool is_same = strcmp(longer->fabric_attr->prov_name, provider) == 0;
        libfabric.freeinfo(is_same ? *found : longer);
        if (is_same) {
            *found = longer;
            break;
        }
    }
    return error;
}

const char *ofi_receive_queue_setting(const struct fi_info *info) {
    static const char *const settings[][2] = {{"ofi_rxm", "FI_OFI_RXM_RX_SIZE"},
                                              {"cxi", "FI_CXI_DEFAULT_RX_SIZE"},
                                              {"efa", "FI_EFA_RX_SIZE"},
                                              {"shm", "FI_SHM_RX_SIZE"},
                                              {"tcp", "FI_TCP_RX_SIZE"}};
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        if (strstr(info->fabric_attr->prov_name, settings[i][0]))
            return settings[i][1];
    return "the provider's receive queue size (`fi_info -e` lists its settings)";
}

/* The version changes what providers do: below 1.18, older EFA cards leave RDMA reads off. */
static int ask_in_newest_version(uint64_t capabilities, uint32_t *version) {
    static const uint32_t versions[] = {OFI_WITH_DMA_BUF, OFI_WITH_CUDA_OPTION, FI_VERSION(1, 11)};
    int error = -FI_ENOSYS;
    for (size_t i = 0; error && i < sizeof versions / sizeof *versions; i++)
        if ((*version = versions[i]) <= libfabric.version())
            error = ask_for_offers(*version, capabilities, &offers);
    return error;
}

/* Replaces the offers if their provider also takes GPU memory, and returns its kind. Another provider that takes it
 * would be a slower one. CUDA's memory is safe only where the provider promises to make no CUDA calls. */
static enum fi_hmem_iface ask_for_gpu_memory(uint32_t version, uint64_t capabilities) {
    enum fi_hmem_iface kind = ofi_gpu_kind();
    struct fi_info *found = NULL;
    if (kind == FI_HMEM_SYSTEM ||
        (kind == FI_HMEM_CUDA && (version < OFI_WITH_CUDA_OPTION || ofi_provider_only_copies(offers))) ||
        ask_for_offers(version, capabilities | FI_HMEM | (flush_disabled ? 0 : FOR_FLUSHES), &found) != 0)
        return FI_HMEM_SYSTEM;
    bool is_fit = strcmp(found->fabric_attr->prov_name, offers->fabric_attr->prov_name) == 0 &&
                  (kind != FI_HMEM_CUDA || ofi_endpoint_probe(&(struct ofi_device){.info = found, .gpu_kind = kind}));
    libfabric.freeinfo(is_fit ? offers : found);
    if (is_fit)
        offers = found;
    return is_fit ? kind : FI_HMEM_SYSTEM;
}

/* Providers over IP offer every address of every interface. */
static bool is_on_chosen_interface(const struct fi_info *offer, const struct tutti_interfaces *chosen) {
    struct tutti_address address;
    if (!if_nametoindex(offer->domain_attr->name) || !offer->src_addr || !tutti_address_from(offer->src_addr, &address))
        return true;
    for (int i = 0; i < chosen->count; i++)
        if (chosen->list[i].address.family == address.family &&
            memcmp(chosen->list[i].address.ip, address.ip, sizeof address.ip) == 0)
            return true;
    return false;
}

static bool is_another_device(const struct fi_info *offer) {
    if (device_count && strcmp(offer->fabric_attr->prov_name, devices->info->fabric_attr->prov_name) != 0)
        return false;
    for (int i = 0; i < device_count; i++)
        if (strcmp(offer->domain_attr->name, devices[i].info->domain_attr->name) == 0)
            return false;
    /* The verbs provider offers each card a second time, for another kind of queue pair. */
    return !strstr(offer->domain_attr->name, "-xrc");
}

static char *find_pci_path(const struct fid_nic *nic) {
    char path[64];
    if (!nic || !nic->bus_attr || nic->bus_attr->bus_type != FI_BUS_PCI)
        return NULL;
    const struct fi_pci_attr *pci = &nic->bus_attr->attr.pci;
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%04x:%02x:%02x.%x", pci->domain_id, pci->bus_id, pci->device_id,
             pci->function_id);
    return realpath(path, NULL);
}

static void add_device(struct fi_info *offer, enum fi_hmem_iface gpu_kind, uint32_t version) {
    /* RDMA drivers can import a dma-buf from Linux 5.12. */
    bool takes_dma_buf = gpu_kind != FI_HMEM_SYSTEM && version >= OFI_WITH_DMA_BUF &&
                         !ofi_provider_only_copies(offer) && kernel_is_at_least("5.12");
    size_t bits_per_second = offer->nic && offer->nic->link_attr ? offer->nic->link_attr->speed : 0;
    size_t largest = offer->ep_attr->max_msg_size < MAX_MESSAGE ? offer->ep_attr->max_msg_size : MAX_MESSAGE;
    devices[device_count] = (struct ofi_device){
        .info = offer,
        .gpu_kind = gpu_kind,
        .flushes = !flush_disabled,
        .properties = {.name = offer->domain_attr->name,
                       .pciPath = find_pci_path(offer->nic),
                       .guid = (uint64_t)device_count,
                       .ptrSupport = NCCL_PTR_HOST | (gpu_kind == FI_HMEM_SYSTEM ? 0 : NCCL_PTR_CUDA) |
                                     (takes_dma_buf ? NCCL_PTR_DMABUF : 0),
                       .speed = bits_per_second ? (int)(bits_per_second / 1000000) : UNKNOWN_SPEED_MBPS,
                       .port = 1,
                       .maxComms = 65536,
                       .maxRecvs = 1,
                       .netDeviceType = NCCL_NET_DEVICE_HOST,
                       .vProps = {.ndevs = 1, .devs = {device_count}},
                       .maxP2pBytes = largest,
                       .maxCollBytes = largest,
                       .maxMultiRequestSize = 1,
                       .railId = NCCL_NET_ID_UNDEF,
                       .planeId = NCCL_NET_ID_UNDEF},
    };
    TUTTI_PLUGIN_LOG(NCCL_LOG_INFO,
                     "OFI device %d is %s of the provider %s, in libfabric %u.%u (API %u.%u), with %s progress%s%s%s",
                     device_count++, offer->domain_attr->name, offer->fabric_attr->prov_name,
                     FI_MAJOR(libfabric.version()), FI_MINOR(libfabric.version()), FI_MAJOR(version), FI_MINOR(version),
                     offer->domain_attr->data_progress == FI_PROGRESS_MANUAL ? "manual" : "automatic",
                     offer->domain_attr->mr_mode & FI_MR_LOCAL ? ", registered buffers" : "",
                     gpu_kind == FI_HMEM_SYSTEM ? "" : ", GPU memory", takes_dma_buf ? ", dma-buf" : "");
}

/* EFA does not write a message's bytes in order, which the LL and LL128 protocols of NCCL and RCCL rely on. Those
 * libraries read the variable after a plugin's init. It means nothing to Tutti. */
static void keep_to_simple_protocol_on_efa(void) {
    if (device_count && strncmp(devices->info->fabric_attr->prov_name, "efa", strlen("efa")) == 0)
        setenv("NCCL_PROTO", "Simple", 0);
}

/* libfabric lists the best provider first. One that stays within a host is taken only by name. */
static ncclResult_t find_devices(void) {
    const char *provider = tutti_plugin_setting("FI_PROVIDER");
    const uint64_t reach = provider && *provider != '^' ? 0 : FI_REMOTE_COMM;
    struct tutti_interfaces interfaces;
    flush_disabled = 0;
    tutti_plugin_tune("NCCL_GDR_FLUSH_DISABLE", &flush_disabled);
    ncclResult_t result = ofi_library_open();
    if (!result)
        result = tutti_plugin_interfaces(&interfaces);
    if (result)
        return result;
    uint32_t version;
    let_efa_fork();
    int error = ask_in_newest_version(reach, &version);
    if (error)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "libfabric has no provider of reliable tagged endpoints%s%s: %s",
                                 provider ? " under FI_PROVIDER=" : "", provider ? provider : "",
                                 libfabric.strerror(-error));
    enum fi_hmem_iface gpu_kind = ask_for_gpu_memory(version, reach);
    for (struct fi_info *offer = offers; offer && device_count < OFI_MAX_DEVICES; offer = offer->next)
        if (is_on_chosen_interface(offer, &interfaces) && is_another_device(offer))
            add_device(offer, gpu_kind, version);
    for (struct ofi_device *device = devices; device < devices + device_count; device++) {
        device->may_fail_over = device_count > 1;
        device->receipts_from = device->may_fail_over ? ofi_receipts_wanted_from(device->info) : 0;
        device->bounces = device->may_fail_over && ofi_provider_only_copies(device->info) &&
                          !(device->info->domain_attr->mr_mode & FI_MR_LOCAL);
    }
    keep_to_simple_protocol_on_efa();
    has_fallen_back =
        device_count && !provider && if_nametoindex(devices->info->domain_attr->name) && tutti_host_has_rdma_card();
    if (device_count)
        return ncclSuccess;
    libfabric.freeinfo(offers);
    return TUTTI_PLUGIN_FAIL(ncclInvalidUsage,
                             "no provider of libfabric runs on %s. Check FI_PROVIDER and NCCL_SOCKET_IFNAME",
                             interfaces.list->name);
}

ncclResult_t ofi_devices_acquire(void) {
    pthread_mutex_lock(&lock);
    ncclResult_t result = users ? ncclSuccess : find_devices();
    users += result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    return result;
}

void ofi_devices_release(void) {
    pthread_mutex_lock(&lock);
    if (!--users) {
        while (device_count)
            free(devices[--device_count].properties.pciPath);
        libfabric.freeinfo(offers);
    }
    pthread_mutex_unlock(&lock);
}

void ofi_devices_give_warnings(void) {
    tutti_plugin_give_kept_warnings();
    if (atomic_exchange(&has_fallen_back, false))
        TUTTI_PLUGIN_LOG(NCCL_LOG_WARN,
                         "this host has RDMA devices, but the best provider that libfabric offers is %s, over IP. "
                         "FI_LOG_LEVEL=info shows why, and setting FI_PROVIDER accepts it",
                         devices->info->fabric_attr->prov_name);
}

int ofi_device_count(void) {
    return device_count;
}

ncclResult_t ofi_device_get(int index, const struct ofi_device **device) {
    if (index < 0 || index >= device_count)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "there is no device %d among %d", index, device_count);
    *device = &devices[index];
    return ncclSuccess;
}
