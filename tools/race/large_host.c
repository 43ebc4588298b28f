/* One rank of `tools/scale --host`. The ranks are real, and their places on a large host are made up: a core each, 8 to
 * a cache and 64 to a NUMA node. Rank 0 prints counts for the whole job, as a table's row.
 *
 *     large_host bound|unbound
 *
 * Unbound ranks do not tell the library of their caches, and so get flat plans. */
#include "core/comm/comm.h"
#include "core/transport/shm/sender.h"

#include <err.h>
#include <stdlib.h>
#include <tutti.h>

enum { RANKS_PER_CACHE = 8, RANKS_PER_NODE = 64, LINE = 64, LARGE_BYTES = 4 << 20, MOST_RANKS = 256 };
/* Enough for each ring to go round. A block is staged, since it is too small to be pulled. */
enum { BLOCK_BYTES = 32 << 10, LAPS = 9 };

static ncclComm_t comm;
static int rank, nranks;
static bool is_bound;
static int input[(size_t)MOST_RANKS * BLOCK_BYTES / sizeof(int)], output[TUTTI_LENGTH(input)];

void pretend_affinity(struct tutti_peer_info *info) __asm__("__wrap_tutti_cpus_read_affinity");
void pretend_place(const char *sysfs, struct tutti_peer_info *info) __asm__("__wrap_tutti_cpus_locate");

void pretend_affinity(struct tutti_peer_info *info) {
    info->cpus[rank / 64] = (uint64_t)1 << rank % 64;
}

void pretend_place(const char *sysfs, struct tutti_peer_info *info) {
    info->cache = (int16_t)(is_bound ? rank / RANKS_PER_CACHE * RANKS_PER_CACHE : -1);
    info->numa_node = (int16_t)(is_bound ? rank / RANKS_PER_NODE : -1);
}

static void check(ncclResult_t result) {
    if (result)
        errx(EXIT_FAILURE, "rank %d: %s", rank, ncclGetLastError(NULL));
}

struct counts {
    double copied_bytes, crossing_lines;
};

/* A frame takes a line for its cell. Data counts once for each reader in another cache. */
static struct counts count(void) {
    struct counts counts = {0};
    for (int peer = 0; peer < nranks; peer++) {
        struct tutti_transport *transport =
            tutti_peers_get(&comm->peers, peer)->conns[TUTTI_COLLECTIVE_CONN][1].transport;
        const struct tutti_sender *sender = tutti_sender_of(transport);
        counts.copied_bytes += transport ? (double)sender->copied_bytes : 0;
        if (transport && peer / RANKS_PER_CACHE != rank / RANKS_PER_CACHE)
            counts.crossing_lines += (double)sender->frames + (double)sender->sent_bytes / LINE;
    }
    return counts;
}

static double add_up(double value) {
    check(ncclAllReduce(&value, &value, 1, ncclFloat64, ncclSum, comm, NULL));
    return value;
}

static void all_reduce(size_t bytes) {
    check(ncclAllReduce(input, output, bytes / sizeof(int), ncclInt32, ncclSum, comm, NULL));
}

static double count_crossing_lines(size_t bytes) {
    const double before = count().crossing_lines;
    all_reduce(bytes);
    if (output[bytes / sizeof(int) - 1] != nranks * (nranks - 1) / 2)
        errx(EXIT_FAILURE, "rank %d: an all-reduce is wrong", rank);
    return add_up(count().crossing_lines - before);
}

static double model_microseconds(size_t bytes) {
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    check(ncclGroupStart());
    all_reduce(bytes);
    check(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

static double count_copies_of_a_broadcast(void) {
    const double before = count().copied_bytes;
    check(ncclBroadcast(input, output, LARGE_BYTES, ncclInt8, nranks - 1, comm, NULL));
    if (output[LARGE_BYTES / sizeof(int) - 1] != nranks - 1)
        errx(EXIT_FAILURE, "rank %d: a broadcast is wrong", rank);
    return add_up(count().copied_bytes - before) / LARGE_BYTES;
}

static void let_all_talk(void) {
    for (int lap = 0; lap < LAPS; lap++)
        check(ncclAllToAll(input, output, BLOCK_BYTES, ncclInt8, comm, NULL));
    for (int peer = 0; peer < nranks; peer++)
        if (output[(size_t)peer * BLOCK_BYTES / sizeof(int)] != peer)
            errx(EXIT_FAILURE, "rank %d: an all-to-all is wrong", rank);
    for (int lap = 0; lap < 2 * LAPS; lap++)
        check(ncclAllGather(input, output, BLOCK_BYTES, ncclInt8, comm, NULL));
}

/* A page counts for each process that maps it with its share. */
static double count_shared_mebibytes(void) {
    FILE *file = fopen("/proc/self/smaps", "re");
    char line[512];
    double kibibytes = 0;
    if (!file)
        err(EXIT_FAILURE, "/proc/self/smaps");
    for (bool counts = false; fgets(line, sizeof line, file);) {
        counts |= strstr(line, "/memfd:tutti-") != NULL;
        if (strncmp(line, "Pss:", 4) == 0) {
            kibibytes += counts ? strtod(line + 4, NULL) : 0;
            counts = false;
        }
    }
    fclose(file);
    return add_up(kibibytes / 1024);
}

int main(int argc, char **argv) {
    const char *given_rank = getenv("TUTTI_RANK");
    if (argc != 2 || !given_rank || (rank = (int)strtol(given_rank, NULL, 10)) >= MOST_RANKS)
        errx(EXIT_FAILURE, "usage: tutti run -n RANKS -- large_host bound|unbound, with up to %d ranks", MOST_RANKS);
    is_bound = strcmp(argv[1], "bound") == 0;
    check(tuttiCommInitFromEnv(&comm));
    check(ncclCommCount(comm, &nranks));
    comm->context.oversubscribed = true; /* which is the truth */
    for (size_t i = 0; i < tutti_max(LARGE_BYTES, (size_t)nranks * BLOCK_BYTES) / sizeof(int); i++)
        input[i] = rank;
    let_all_talk();
    const double copies = count_copies_of_a_broadcast();
    const double small = count_crossing_lines(8), large = count_crossing_lines(LARGE_BYTES);
    const double held = count_shared_mebibytes(), times[] = {model_microseconds(8), model_microseconds(LARGE_BYTES)};
    if (!rank) {
        printf("| %d | %s | %.0f | %.2f | %.0f | %.2f ", nranks, argv[1], held, copies, small, large / 1e6);
        printf(is_bound ? "| %.1f | %.0f |\n" : "| - | - |\n", times[0], times[1]); /* a flat model knows no caches */
    }
    check(ncclCommDestroy(comm));
    return EXIT_SUCCESS;
}
