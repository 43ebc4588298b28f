/* Time, in nanoseconds. */
#ifndef TUTTI_UTIL_CLOCK_H
#define TUTTI_UTIL_CLOCK_H

#include <stdint.h>

#define TUTTI_MICROSECOND ((int64_t)1000)
#define TUTTI_MILLISECOND (1000 * TUTTI_MICROSECOND)
#define TUTTI_SECOND (1000 * TUTTI_MILLISECOND)
#define TUTTI_NEVER INT64_MAX

/* A thread that waits for a deadline must read the clock this often. */
#define TUTTI_LONGEST_SLEEP (200 * TUTTI_MILLISECOND)

/* The clock for deadlines. It stands still while the process is frozen, as by SIGSTOP, a cgroup or a checkpoint: it
 * moves on by at most half a second between one reading in the process and the next. */
int64_t tutti_now(void);
/* A timeout of 0 never ends. */
int64_t tutti_deadline(int timeout_seconds);
static inline int64_t tutti_earlier(int64_t one, int64_t other) {
    return one < other ? one : other;
}

/* The monotonic clock, for measuring. */
int64_t tutti_real_time(void);
void tutti_sleep(int64_t duration);

#endif
