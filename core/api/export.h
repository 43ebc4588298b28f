/* Each API function is defined under its pnccl name, as in MPI's profiling interface. TUTTI_EXPORT adds the nccl name
 * as a weak alias, which a program may override. */
#ifndef TUTTI_API_EXPORT_H
#define TUTTI_API_EXPORT_H

#include "core/util/log.h"

#define TUTTI_EXPORT(name) extern __typeof__(p##name)(name) __attribute__((weak, alias("p" #name)))

static inline ncclResult_t tutti_check_pointer(const void *pointer, const char *function, const char *name) {
    return pointer ? ncclSuccess : TUTTI_FAIL(ncclInvalidArgument, "%s: %s is null", function, name);
}

#endif
