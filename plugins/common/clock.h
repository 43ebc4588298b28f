/* The plugins' clock, which does not jump. */
#ifndef TUTTI_COMMON_CLOCK_H
#define TUTTI_COMMON_CLOCK_H

#include <time.h>

static inline double tutti_plugin_now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

#endif
