/* Lists the GPUs and their links as the runtime shows them, and the kernels that this build has. */
#include "core/gpu/runtime/device.h"
#include "tools/tutti/info.h"

#include <stdio.h>

static void print_gpu(int index) {
    struct tutti_device device;
    if (tutti_device_describe(index, &device)) {
        printf("  %d: %s\n", index, tutti_last_error());
        return;
    }
    printf("  %d: %s, %d compute units, PCI %s, %s 8-bit floats%s\n", index, device.target, device.cus,
           device.bus_id.text, device.fnuz ? "FNUZ" : "OCP", device.image ? "" : "; this build has no kernel for it");
}

/* The CUDA driver does not say what kind of link gives peer access. */
static const char *name_link(int from, int to) {
    if (from == to)
        return "-";
    if (!tutti_device_can_reach(&(struct tutti_device){.index = from}, to))
        return "none";
    return tutti_runtime.vendor->is_cuda ? "peer" : tutti_runtime.vendor->has_direct_link(from, to) ? "xGMI" : "PCIe";
}

static void print_links(void) {
    puts("\nPeer access, from each GPU to each GPU");
    for (int from = 0; from < tutti_runtime.device_count; from++) {
        printf("  %d:", from);
        for (int to = 0; to < tutti_runtime.device_count; to++)
            printf(" %4s", name_link(from, to));
        putchar('\n');
    }
}

static void print_runtime_version(void) {
    const char *name = tutti_runtime.vendor->is_cuda ? "cuDriverGetVersion" : "hipRuntimeGetVersion";
    hipError_t (*get_version)(int *);
    int code;
    if (tutti_runtime_bind(tutti_runtime.library, &get_version, &name, 1) || get_version(&code))
        return;
    if (tutti_runtime.vendor->is_cuda)
        printf("\nGPU runtime\n  CUDA %d.%d\n", code / 1000, code % 1000 / 10);
    else
        printf("\nGPU runtime\n  HIP %d.%d.%d\n", code / 10000000, code / 100000 % 100, code % 100000);
}

void print_gpus(const struct tutti_settings *settings) {
    char reason[TUTTI_MESSAGE_BYTES];
    printf("\nGPU kernels\n ");
    for (const struct tutti_gpu_image *image = tutti_gpu_images; image->target; image++)
        printf(" %s", image->target);
    puts(tutti_gpu_images->target ? "" : " none");
    if (!tutti_runtime_open((enum tutti_gpu_choice)settings->gpu,
                            settings->gpu >= TUTTI_GPU_HIP ? TUTTI_LOAD_ALWAYS : TUTTI_LOAD_IF_DRIVER, reason)) {
        printf("\nGPUs\n  none: %s\n", reason);
        return;
    }
    printf("\nGPUs, through %s %d\n", tutti_runtime.vendor->name, tutti_runtime.version);
    for (int index = 0; index < tutti_runtime.device_count; index++)
        print_gpu(index);
    if (tutti_runtime.device_count > 1)
        print_links();
    print_runtime_version();
}
