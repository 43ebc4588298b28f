/* Lists the kernel's binary for each GPU target. The build generates the list. */
#ifndef TUTTI_KERNELS_HIP_IMAGES_H
#define TUTTI_KERNELS_HIP_IMAGES_H

struct tutti_gpu_image {
    const char *target; /* such as gfx942 or sm_90 */
    const void *code;   /* a code object, or a fat binary that also serves later NVIDIA GPUs */
};

/* The list ends with an entry that has no target. */
extern const struct tutti_gpu_image tutti_gpu_images[];

#endif
