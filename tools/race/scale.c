/* One rank of tools/scale: joins, makes checked calls, and on rank 0 prints the worst rank's figures as a table's row.
 */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tutti.h>

enum { LARGE_COUNT = 1 << 18, SMALL_CALLS = 20, LARGE_CALLS = 3, MOST_RANKS = 4096 };
enum { LAST_ARRIVAL, JOINED, SMALL_TIME, LARGE_TIME, DESCRIPTORS, RESIDENT, FIGURES };

static void require(int failed, const char *what) {
    if (failed) {
        fprintf(stderr, "scale: %s failed. %s\n", what, ncclGetLastError(NULL));
        exit(EXIT_FAILURE);
    }
}

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    int count = -3; /* the folder's own, and its two dots */
    require(!folder, "listing descriptors");
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static double peak_resident_megabytes(void) {
    FILE *file = fopen("/proc/self/status", "re");
    char line[256];
    double kilobytes = 0;
    require(!file, "reading the status");
    while (fgets(line, sizeof line, file))
        if (strncmp(line, "VmHWM:", 6) == 0)
            kilobytes = strtod(line + 6, NULL);
    fclose(file);
    return kilobytes * 1024 / 1e6;
}

/* The first call opens connections, and is not timed. */
static double time_all_reduce(ncclComm_t comm, int rank, int nranks, int count, int calls) {
    static int values[LARGE_COUNT];
    double start = 0;
    for (int call = 0; call <= calls; call++) {
        for (int i = 0; i < count; i++)
            values[i] = rank + i + call;
        require(ncclAllReduce(values, values, (size_t)count, ncclInt32, ncclSum, comm, NULL), "an all-reduce");
        for (int i = 0; i < count; i++)
            require(values[i] != nranks * (i + call) + nranks * (nranks - 1) / 2, "the check of an all-reduce");
        if (!call)
            start = milliseconds();
    }
    return (milliseconds() - start) / calls;
}

static void check_other_collectives(ncclComm_t comm, int rank, int nranks) {
    static int sent[MOST_RANKS], received[MOST_RANKS];
    for (int peer = 0; peer < nranks; peer++)
        sent[peer] = rank * nranks + peer;
    require(ncclAllToAll(sent, received, 1, ncclInt32, comm, NULL), "an all-to-all");
    for (int peer = 0; peer < nranks; peer++)
        require(received[peer] != peer * nranks + rank, "the check of an all-to-all");
    require(ncclAllGather(sent, received, 1, ncclInt32, comm, NULL), "an all-gather");
    for (int peer = 0; peer < nranks; peer++)
        require(received[peer] != peer * nranks, "the check of an all-gather");
    require(ncclReduceScatter(sent, received, 1, ncclInt32, ncclMax, comm, NULL), "a reduce-scatter");
    require(*received != (nranks - 1) * nranks + rank, "the check of a reduce-scatter");
    require(ncclBcast(sent, 1, ncclInt32, nranks - 1, comm, NULL), "a broadcast");
    require(*sent != (nranks - 1) * nranks, "the check of a broadcast");
}

int main(void) {
    double figures[FIGURES] = {[LAST_ARRIVAL] = milliseconds()};
    ncclComm_t comm;
    int rank = 0, nranks = 0;
    require(tuttiCommInitFromEnv(&comm), "init");
    figures[JOINED] = milliseconds();
    require(ncclCommUserRank(comm, &rank) || ncclCommCount(comm, &nranks) || nranks > MOST_RANKS, "counting the ranks");
    figures[SMALL_TIME] = time_all_reduce(comm, rank, nranks, 2, SMALL_CALLS);
    figures[LARGE_TIME] = time_all_reduce(comm, rank, nranks, LARGE_COUNT, LARGE_CALLS);
    figures[DESCRIPTORS] = count_descriptors();
    figures[RESIDENT] = peak_resident_megabytes();
    require(ncclAllReduce(figures, figures, FIGURES, ncclFloat64, ncclMax, comm, NULL), "gathering the figures");
    check_other_collectives(comm, rank, nranks);
    if (rank == 0)
        printf("| %d | %.1f | %.3f | %.1f | %.0f | %.1f |\n", nranks, figures[JOINED] - figures[LAST_ARRIVAL],
               figures[SMALL_TIME], figures[LARGE_TIME], figures[DESCRIPTORS], figures[RESIDENT]);
    return ncclCommDestroy(comm) ? EXIT_FAILURE : EXIT_SUCCESS;
}
