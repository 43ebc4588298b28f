/* The conditions on the Linux kernel here are RCCL's. NCCL has none on NVIDIA's GPUs. */
#include "core/gpu/gpu.h"

#include <stdio.h>
#include <sys/utsname.h>

static bool has_line_starting(const char *path, const char *start) {
    char line[256];
    bool found = false;
    FILE *file = fopen(path, "re");
    while (file && !found && fgets(line, sizeof line, file))
        found = strncmp(line, start, strlen(start)) == 0;
    if (file)
        fclose(file);
    return found;
}

/* Without these options a registration can succeed, and yet give the NIC no direct access to the GPU's memory. */
static bool kernel_shares_gpu_memory(void) {
    static const char *const places[][2] = {
        {"/boot/config-", ""}, {"/lib/modules/", "/config"}, {"/lib/modules/", "/build/.config"}};
    struct utsname system = {0};
    uname(&system);
    for (size_t i = 0; i < TUTTI_LENGTH(places); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s%s%s", places[i][0], system.release, places[i][1]);
        if (has_line_starting(path, "CONFIG_PCI_P2PDMA=y") && has_line_starting(path, "CONFIG_DMABUF_MOVE_NOTIFY=y"))
            return true;
    }
    return false;
}

/* Returns the reason why GPU memory is not exported as a dma-buf, or null if it is. */
static const char *dma_buf_obstacle(const struct tutti_settings *settings) {
    if (!settings->dma_buf)
        return "NCCL_DMABUF_ENABLE is 0";
    if (tutti_runtime.vendor->is_cuda)
        return NULL;
    if (settings->dma_buf < 0)
        return "on AMD's GPUs that needs NCCL_DMABUF_ENABLE=1";
    return kernel_shares_gpu_memory() ? NULL
                                      : "no config of the kernel in /boot or /lib/modules shows CONFIG_PCI_P2PDMA and "
                                        "CONFIG_DMABUF_MOVE_NOTIFY";
}

/* Warns once of each Linux setting under which GPUDirect is known to be unstable or slow. */
static void warn_about_kernel(const struct tutti_device *device) {
    char path[PATH_MAX];
    if (tutti_runtime.vendor->is_cuda)
        return;
    /* The type is DMA or DMA-FQ if the IOMMU translates, and "identity" under iommu=pt. With no IOMMU there is none. */
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s/iommu_group/type", device->bus_id.text);
    if (has_line_starting(path, "DMA"))
        tutti_warn_once(
            "the IOMMU translates the GPU's addresses, which can make GPUDirect unstable or hang. Boot with iommu=pt");
    if (has_line_starting("/proc/sys/kernel/numa_balancing", "1"))
        tutti_warn_once("automatic NUMA balancing is on, which makes the speed of GPUDirect vary. Set "
                        "kernel.numa_balancing=0 with sysctl");
}

/* Returns true if the network may be given GPU memory. If not, `why` has the reason, unless the user asked for that. */
static bool may_go_direct(const struct tutti_gpu *gpu, char why[TUTTI_MESSAGE_BYTES]) {
    const struct tutti_gpudirect *direct = &gpu->gpudirect;
    enum tutti_pci_level limit = (enum tutti_pci_level)gpu->peers->settings->gdr_level;
    const char *no_dma_buf = dma_buf_obstacle(gpu->peers->settings), *network = gpu->peers->network->name;
    *why = '\0';
    if (limit == TUTTI_LOC)
        return false;
    if (!gpu->device.coherent_bus)
        tutti_append(why, TUTTI_MESSAGE_BYTES, "a %s does not see what other devices write without a flush by the host",
                     gpu->device.target);
    else if (!(direct->support & (NCCL_PTR_CUDA | NCCL_PTR_DMABUF)))
        tutti_append(why, TUTTI_MESSAGE_BYTES,
                     "the network %s takes no GPU memory here, by a peer-memory driver or as a dma-buf", network);
    else if (!(direct->support & NCCL_PTR_CUDA) && no_dma_buf)
        tutti_append(why, TUTTI_MESSAGE_BYTES, "the network %s takes GPU memory only as a dma-buf, and %s", network,
                     no_dma_buf);
    else if (direct->nearest.level > limit)
        tutti_append(why, TUTTI_MESSAGE_BYTES,
                     "the nearest network device is at level %s, and NCCL_NET_GDR_LEVEL allows %s",
                     tutti_pci_level_names[direct->nearest.level], tutti_pci_level_names[limit]);
    return !*why;
}

void tutti_gpudirect_choose(struct tutti_gpu *gpu) {
    const struct tutti_network *network = gpu->peers->network;
    struct tutti_gpudirect *direct = &gpu->gpudirect;
    char why[TUTTI_MESSAGE_BYTES];
    direct->nearest = tutti_nics_nearest("/sys", gpu->peers->settings->topo_file, gpu->device.bus_id.text,
                                         gpu->device.index, network->nics, network->usable_count);
    direct->support = ~0;
    for (int i = 0; i < direct->nearest.count; i++) {
        direct->support &= network->pointer_kinds[direct->nearest.nics[i]];
        direct->rails |= 1u << network->nics[direct->nearest.nics[i]].rail;
    }
    direct->has_dma_buf = (direct->support & NCCL_PTR_DMABUF) && !dma_buf_obstacle(gpu->peers->settings);
    direct->is_allowed = may_go_direct(gpu, why);
}

/* Sockets never take GPU memory, and have their own warning if they stand in for a network that might. */
void tutti_gpudirect_warn(const struct tutti_gpu *gpu) {
    char why[TUTTI_MESSAGE_BYTES];
    if (gpu->gpudirect.is_allowed)
        warn_about_kernel(&gpu->device);
    else if (!tutti_network_is_sockets(gpu->peers->network) && !may_go_direct(gpu, why) && *why)
        tutti_warn_once("GPU data is staged in host memory on its way to the network, since %s. NCCL_NET_GDR_LEVEL=LOC "
                        "accepts that",
                        why);
}
