/* Kernels for AArch64, which always has NEON. */
#define VECTOR_BYTES 16
#include "kernels/cpu/vector.h"

#include <arm_neon.h>

INLINE vec widen_8(const void *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (vec)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(bytes))));
}

INLINE vec widen_16(const void *from) {
    return (vec)vmovl_u16(vld1_u16(from));
}

INLINE void narrow_8(void *to, vec value) {
    uint16x4_t halves = vmovn_u32((uint32x4_t)value);
    uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
    memcpy(to, &bytes, sizeof bytes);
}

INLINE void narrow_16(void *to, vec value) {
    vst1_u16(to, vmovn_u32((uint32x4_t)value));
}

#define HAS_HALF
INLINE vec load_half(const void *from) {
    return (vec)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE void store_half(void *to, vec value) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32((float32x4_t)value)));
}

#define KERNEL_SET tutti_kernels_neon
#define KERNEL_SET_NAME "neon"
#include "kernels/cpu/kernel.h"
