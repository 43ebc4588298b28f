/* The part of PMIx's client ABI that Tutti uses, which is the same from version 3 to 6. A test compares it with
 * pmix.h. */
#ifndef TUTTI_LAUNCHER_PMIX_ABI_H
#define TUTTI_LAUNCHER_PMIX_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define TUTTI_PMIX_LIBRARY "libpmix.so.2"
#define TUTTI_PMIX_COLLECT_DATA "pmix.collect"
enum { TUTTI_PMIX_BOOL = 1, TUTTI_PMIX_STRING = 3, TUTTI_PMIX_GLOBAL = 3, TUTTI_PMIX_DONE_AT_ONCE = -157 };

struct tutti_pmix_process {
    char space[256];
    uint32_t rank;
};

struct tutti_pmix_value {
    uint16_t type;
    union {
        bool flag;
        char *string;
        uint64_t largest[3];
    };
};

struct tutti_pmix_info {
    char key[512];
    uint32_t flags;
    struct tutti_pmix_value value;
};

/* The members are in the order of their names in pmix.c. A status of 0 is success. */
struct tutti_pmix_calls {
    int (*init)(struct tutti_pmix_process *self, struct tutti_pmix_info *infos, size_t info_count);
    int (*finalize)(const struct tutti_pmix_info *infos, size_t info_count);
    int (*put)(uint8_t scope, const char *key, struct tutti_pmix_value *value);
    int (*commit)(void);
    int (*start_fence)(const struct tutti_pmix_process *processes, size_t count, const struct tutti_pmix_info *infos,
                       size_t info_count, void (*done)(int status, void *context), void *context);
    int (*get)(const struct tutti_pmix_process *owner, const char *key, const struct tutti_pmix_info *infos,
               size_t info_count, struct tutti_pmix_value **value);
    const char *(*describe)(int status);
};

#endif
