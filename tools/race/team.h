/* Pins the ranks and keeps them in step through a mapped file. None of it goes through the library being timed, so
 * it is the same for every library. */
#ifndef TUTTI_RACE_TEAM_H
#define TUTTI_RACE_TEAM_H

#include <stdbool.h>
#include <stddef.h>
#include <time.h>

enum { TEAM_MAX_VALUES = 1 << 16 };

/* The file is new or empty. Rank i gets the i-th CPU of those that it may use, going round if they are too few. */
void team_join(const char *path, int rank, int ranks);
/* Returns on all ranks at as nearly the same moment as can be. */
void team_align(void);
/* Where ranks share a CPU, waits for all, so that no rank's untimed work delays another's timed call. */
void team_stand_aside(void);
/* Sums, over count positions, the largest value that any rank has in that position. */
double team_sum_of_maxima(const double *values, size_t count);
/* Returns on all ranks how many seconds a cache line takes from rank 0 to rank 1 and back, or 0 for a lone rank. */
double team_round_trip(void);
/* Idles for about a millisecond, after which a hypervisor may place the CPUs anew. */
void team_pause(bool to_come_near);

/* These two give seconds. */
static inline double team_read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static inline double team_now(void) {
    return team_read_clock(CLOCK_MONOTONIC);
}

#endif
