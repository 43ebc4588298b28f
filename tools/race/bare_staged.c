/* The floor for private buffers: each rank copies pieces into shared slots, and takes the other's from there. */
#include "tools/race/bare.h"

#include <stdlib.h>

void bare_prepare(void) {
}

void *library_allocate(size_t bytes) {
    return malloc(bytes);
}

void library_call(const struct call *call) {
    bare_stage(call);
}
