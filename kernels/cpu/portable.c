/* Kernels for any CPU, in the compiler's generic vectors. */
#define VECTOR_BYTES 16
#include "kernels/cpu/vector.h"

typedef uint8_t four_u8 __attribute__((vector_size(4)));
typedef uint16_t four_u16 __attribute__((vector_size(8)));

INLINE vec widen_8(const void *from) {
    four_u8 narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, vec);
}

INLINE vec widen_16(const void *from) {
    four_u16 narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, vec);
}

INLINE void narrow_8(void *to, vec value) {
    four_u8 narrow = __builtin_convertvector(value, four_u8);
    memcpy(to, &narrow, sizeof narrow);
}

INLINE void narrow_16(void *to, vec value) {
    four_u16 narrow = __builtin_convertvector(value, four_u16);
    memcpy(to, &narrow, sizeof narrow);
}

#define KERNEL_SET tutti_kernels_portable
#define KERNEL_SET_NAME "portable"
#include "kernels/cpu/kernel.h"
