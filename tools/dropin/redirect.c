/* `tutti exec` preloads this library and the drop-in. Preloading alone does not reach a program that opens its own copy
 * of RCCL or NCCL and takes the functions from that handle, so this dlopen gives it the drop-in's handle. */
#include "tools/dropin/names.h"

#include <dlfcn.h>

/* glibc takes the search path and $ORIGIN from the library that holds the return address. So the last call must be a
 * tail call, which the build's flags ensure. */
__attribute__((visibility("default"))) void *dlopen(const char *file, int mode) {
    __typeof__(dlopen) *next = dlsym(RTLD_NEXT, "dlopen");
    return next(file && names_rccl_or_nccl(file) ? DROP_IN_SONAME : file, mode);
}
