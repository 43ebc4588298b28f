/* The library's two clocks: one for deadlines and one for measurements. All times are in nanoseconds. */
#ifndef TUTTI_UTIL_CLOCK_H
#define TUTTI_UTIL_CLOCK_H

#include <stdint.h>

#define TUTTI_MICROSECOND ((int64_t)1000)
#define TUTTI_MILLISECOND (1000 * TUTTI_MICROSECOND)
#define TUTTI_SECOND (1000 * TUTTI_MILLISECOND)
#define TUTTI_NEVER INT64_MAX

/* A thread that waits for a deadline must call tutti_now at least this often. */
#define TUTTI_LONGEST_SLEEP (200 * TUTTI_MILLISECOND)

/* Reads the clock for deadlines, which stands still while the process is frozen by SIGSTOP, a cgroup or a checkpoint.
 * The clock advances by at most half a second between two consecutive readings in the process. */
int64_t tutti_now(void);
/* Returns the deadline that lies this far ahead, or TUTTI_NEVER for a timeout of 0. */
int64_t tutti_deadline(int timeout_seconds);
static inline int64_t tutti_later(int64_t one, int64_t other) {
    return one > other ? one : other;
}

static inline int64_t tutti_earlier(int64_t one, int64_t other) {
    return one < other ? one : other;
}

/* Reads the monotonic clock, which is for measurements. */
int64_t tutti_real_time(void);
void tutti_sleep(int64_t duration);

#endif
