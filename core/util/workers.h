/* Workers are the threads with which a rank that has several CPUs shares a large copy or reduction. They start at their
 * first job. One thread at a time hands out jobs, and takes parts itself, so it never waits for a worker to wake. */
#ifndef TUTTI_UTIL_WORKERS_H
#define TUTTI_UTIL_WORKERS_H

#include <stddef.h>

enum { TUTTI_MOST_THREADS = 64, TUTTI_SMALLEST_PART = 32 * 1024 };

struct tutti_workers;
typedef void tutti_job(void *argument, size_t first, size_t count);

/* `threads` includes the caller's. Returns null if that is 1, or if memory ran out. All functions take null. */
struct tutti_workers *tutti_workers_create(int threads);
void tutti_workers_free(struct tutti_workers *workers);
int tutti_workers_threads(const struct tutti_workers *workers);
void tutti_workers_share(struct tutti_workers *workers, tutti_job *job, void *argument, size_t count, size_t unit);

/* Runs a job on `count` items of `unit` bytes, in parts that start at multiples of 64 items. */
static inline void tutti_workers_run(struct tutti_workers *workers, tutti_job *job, void *argument, size_t count,
                                     size_t unit) {
    if (workers && count * unit >= (size_t)2 * TUTTI_SMALLEST_PART)
        tutti_workers_share(workers, job, argument, count, unit);
    else
        job(argument, 0, count);
}

#endif
