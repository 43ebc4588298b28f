#include "core/gpu/direct_support.h"

#include <stdio.h>
#include <string.h>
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

const char *tutti_gpu_dma_buf_obstacle(const struct tutti_settings *settings) {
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

void tutti_gpu_warn_about_kernel(const struct tutti_device *device) {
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
