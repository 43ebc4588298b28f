#include "core/transport/transport.h"

struct copy {
    char *to;
    const char *from;
    bool uncached;
};

static void copy_part(void *argument, size_t first, size_t bytes) {
    const struct copy *copy = argument;
    tutti_copy(copy->to + first, copy->from + first, bytes, copy->uncached);
}

void tutti_copy_with_workers(struct tutti_workers *workers, char *to, const char *from, size_t bytes, bool uncached) {
    tutti_workers_run(workers, copy_part, &(struct copy){to, from, uncached}, bytes, 1);
}
