/* Lists the GPUs as the runtime shows them, and the kernels that this build has. */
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
}
