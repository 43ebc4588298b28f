#include "tools/race/team.h"

#include "tools/race/library.h"

#include <err.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CACHE_LINE = 128, SPINS_BEFORE_YIELD = 100000 };

static struct member {
    alignas(CACHE_LINE) atomic_long arrivals;
    alignas(CACHE_LINE) atomic_long ball;
    alignas(CACHE_LINE) atomic_int wake_ups;
    alignas(CACHE_LINE) double values[TEAM_MAX_VALUES];
} * members;
static int own_rank, team_size;
static bool oversubscribed;

static void pin(int rank) {
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        err(EXIT_FAILURE, "sched_getaffinity");
    oversubscribed = team_size > CPU_COUNT(&allowed);
    CPU_ZERO(&chosen);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank % CPU_COUNT(&allowed))
            CPU_SET(cpu, &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen) != 0)
        err(EXIT_FAILURE, "rank %d cannot be pinned", rank);
}

void team_join(const char *path, int rank, int ranks) {
    own_rank = rank;
    team_size = ranks;
    pin(rank);
    size_t bytes = ranks * sizeof *members;
    int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, (off_t)bytes) != 0)
        err(EXIT_FAILURE, "%s", path);
    members = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (members == MAP_FAILED)
        err(EXIT_FAILURE, "cannot map %s", path);
    close(file);
}

static void meet(void) {
    long arrivals = ++members[own_rank].arrivals;
    for (int rank = 0; rank < team_size; rank++) {
        for (long spins = 0; members[rank].arrivals < arrivals; spins++) {
            if (oversubscribed || spins > SPINS_BEFORE_YIELD) {
                library_progress();
                sched_yield();
            }
        }
    }
}

/* A rank that waited long leaves the first meeting late, from a system call. Nobody waits long in the second. */
void team_align(void) {
    meet();
    meet();
}

void team_stand_aside(void) {
    if (oversubscribed)
        meet();
}

double team_sum_of_maxima(const double *values, size_t count) {
    memcpy(members[own_rank].values, values, count * sizeof *values);
    meet();
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        double largest = values[i];
        for (int rank = 0; rank < team_size; rank++)
            if (members[rank].values[i] > largest)
                largest = members[rank].values[i];
        sum += largest;
    }
    meet();
    return sum;
}

/* The best of several rallies leaves out those in which a rank was descheduled. */
static double play_rallies(void) {
    enum { RALLIES = 8, STROKES = 50 };
    static long stroke;
    double best = 1;
    for (int rally = 0; rally < RALLIES; rally++) {
        const double start = team_now();
        for (int i = 0; i < STROKES; i++) {
            stroke++;
            while (members[!own_rank].ball < stroke - !own_rank)
                continue;
            atomic_store_explicit(&members[own_rank].ball, stroke, memory_order_release);
        }
        const double seconds = (team_now() - start) / STROKES;
        best = seconds < best ? seconds : best;
    }
    return best;
}

double team_round_trip(void) {
    meet();
    return team_sum_of_maxima(&(double){team_size > 1 && own_rank < 2 ? play_rallies() : 0}, 1);
}

/* Linux tends to run a woken thread beside a waker that is about to sleep, and a virtual CPU is such a thread. */
void team_pause(bool to_come_near) {
    static int pauses;
    atomic_int *wake_ups = &members->wake_ups;
    if (!to_come_near) {
        usleep(1000);
    } else if (pauses++, own_rank) {
        while (*wake_ups < pauses)
            syscall(SYS_futex, wake_ups, FUTEX_WAIT, pauses - 1, NULL);
    } else {
        for (const double end = team_now() + 500e-6; team_now() < end;)
            continue;
        *wake_ups = pauses;
        syscall(SYS_futex, wake_ups, FUTEX_WAKE, INT32_MAX);
        usleep(400);
    }
}
