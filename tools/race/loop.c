/* The timing loop, which is the same for every library. Each rank runs
 *
 *     loop TEAM_FILE malloc|library|queued full|brief PATIENCE_SECONDS KIND BYTES [KIND BYTES ...]
 *
 * and rank 0 prints "time KIND BYTES near|far MICROSECONDS" for each pair, and each distance at which it could be
 * timed. BYTES is the size of the larger buffer. Where that holds a block per rank, blocks are rounded down to whole
 * elements, but have at least one. The time of "trip 0" is a cache line's round trip.
 *
 * Two CPUs are near if they share a cache, and far if not, which changes times severalfold. A virtual machine's CPUs
 * may go from one to the other at any moment. The loop waits for the missing distance until its patience is spent. */
#include "tools/race/library.h"
#include "tools/race/team.h"

#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define USAGE "usage: loop TEAM_FILE malloc|library|queued full|brief PATIENCE_SECONDS KIND BYTES [KIND BYTES ...]"

enum {
    TOUCH_FROM_BYTES = 4096,
    FIRST_CELL_ARGUMENT = 5,
    LATE_WARM_UPS = 100,
    LATE_CALLS = 11,
    WORKING_SET_BYTES = 4 << 20
};

/* A cache line's round trip takes about 100 ns within a shared cache, and 400 ns or more between two. */
#define FAR_FROM_SECONDS 220e-9
enum distance { NEAR = 1, FAR = 2 };
enum { MOST_TRIES = 6 }; /* for each cell, on average */

/* How long a cell is measured. A sweep has too many cells for the full pace. */
static const struct pace {
    double warm_up_seconds, timed_seconds;
    size_t calls_at_least;
    size_t warmed_by_check_from_bytes; /* one call of this size outlasts any warm-up */
} full = {0.005, 0.05, 8, SIZE_MAX}, brief = {0.003, 0.015, 4, 16 << 20}, *pace;

static const struct kind {
    const char *name;
    struct call call;
    bool in_place, waits;
    enum { ON_TIME, SLEEPS, COMPUTES } late; /* the name is then followed by the milliseconds */
} kinds[] = {
    {"allreduce", .call = {.collective = ALL_REDUCE}},
    {"reducescatter", .call = {.collective = REDUCE_SCATTER}},
    {"allgather", .call = {.collective = ALL_GATHER}},
    {"broadcast", .call = {.collective = BROADCAST}, .in_place = true},
    {"alltoall", .call = {.collective = ALL_TO_ALL}},
    {"sleep", .late = SLEEPS},
    {"compute", .late = COMPUTES},
    /* Kinds of all-reduce, for Tutti alone. */
    {"inplace", .in_place = true},
    {"bf16", .call = {.element = BFLOAT16}},
    {"fp16", .call = {.element = FLOAT16}},
    {"separate100", .call = {.pieces = 100}},
    {"grouped100", .call = {.pieces = 100, .grouped = true}},
    {"wait", .waits = true},
};

struct cell {
    const struct kind *kind;
    const char *name;
    struct call call;
    size_t bytes, input_count, output_count;
    unsigned timed_at; /* a bit for each distance */
};

static int rank, ranks;
/* Changes on all ranks together, so that no call's data is like an earlier call's. */
static uint32_t edition;
static volatile uint32_t output_digest;

static size_t element_bytes(enum element element) {
    return element == FLOAT32 ? sizeof(float) : sizeof(uint16_t);
}

/* For whole numbers that the type holds exactly. */
static uint16_t to_16_bits(enum element element, float value) {
    enum { BIAS_DIFFERENCE = 127 - 15 };
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return element == BFLOAT16 || !bits ? bits >> 16 : (bits >> 13) - (BIAS_DIFFERENCE << 10);
}

/* A whole number below 4096, or below 64 in a 16-bit type, so that sums are exact. */
static float input_value(enum element element, int owner, size_t index) {
    uint32_t mixed = (uint32_t)index * 0x9e3779b1u + (uint32_t)owner * 0x85ebca6bu + edition * 0xc2b2ae35u;
    return (float)(int32_t)(mixed >> (element == FLOAT32 ? 20 : 26));
}

static float summed_value(enum element element, size_t index) {
    float sum = 0;
    for (int owner = 0; owner < ranks; owner++)
        sum += input_value(element, owner, index);
    return sum;
}

/* What belongs at an offset in a block of this rank's output. */
static float output_value(const struct call *call, int block, size_t offset) {
    switch (call->collective) {
    case ALL_REDUCE:
        return summed_value(call->element, offset);
    case REDUCE_SCATTER:
        return summed_value(call->element, rank * call->count + offset);
    case ALL_GATHER:
        return input_value(call->element, block, offset);
    case BROADCAST:
        return input_value(call->element, call->root, offset);
    default:
        return input_value(call->element, block, rank * call->count + offset);
    }
}

static bool output_holds(const struct call *call, size_t index, float value) {
    if (call->element == FLOAT32)
        return ((const float *)call->output)[index] == value;
    return ((const uint16_t *)call->output)[index] == to_16_bits(call->element, value);
}

static void write_input(const struct cell *cell) {
    const struct call *call = &cell->call;
    edition++;
    if (call->collective == BROADCAST && call->root != rank)
        return;
    if (call->element == FLOAT32)
        for (size_t i = 0; i < cell->input_count; i++)
            ((float *)call->input)[i] = input_value(FLOAT32, rank, i);
    else
        for (size_t i = 0; i < cell->input_count; i++)
            ((uint16_t *)call->input)[i] = to_16_bits(call->element, input_value(call->element, rank, i));
}

static void read_output(const struct cell *cell) {
    uint32_t digest = 0, bits;
    size_t words = cell->output_count * element_bytes(cell->call.element) / sizeof bits;
    for (size_t i = 0; i < words; i++) {
        memcpy(&bits, (const char *)cell->call.output + i * sizeof bits, sizeof bits);
        digest ^= bits;
    }
    output_digest = digest;
}

/* With a fixed root, the sender would run ahead and hide the latency. */
static void call_and_rotate(struct call *call) {
    library_call(call);
    if (++call->root == ranks)
        call->root = 0;
}

static void check_results(const struct cell *cell) {
    struct cell trial = *cell;
    struct call *call = &trial.call;
    for (call->root = 0; call->root < (call->collective == BROADCAST ? ranks : 1); call->root++) {
        memset(call->output, 0xff, trial.output_count * element_bytes(call->element));
        write_input(&trial);
        library_call(call);
        for (int block = 0; block * call->count < trial.output_count; block++)
            for (size_t offset = 0; offset < call->count; offset++)
                if (!output_holds(call, block * call->count + offset, output_value(call, block, offset)))
                    errx(EXIT_FAILURE, "rank %d: %s of %zu bytes is wrong at element %zu of block %d", rank, trial.name,
                         trial.bytes, offset, block);
    }
}

/* Small calls are too short to time one by one. */
static double time_back_to_back(struct cell *cell, size_t calls) {
    team_align();
    double start = team_now();
    for (size_t i = 0; i < calls; i++)
        call_and_rotate(&cell->call);
    double seconds = team_now() - start;
    return team_sum_of_maxima(&seconds, 1);
}

/* Buffers that nobody touches between calls would stay in the caches. A call lasts until its slowest rank is done. */
static double time_with_fresh_data(struct cell *cell, size_t calls) {
    static double seconds[TEAM_MAX_VALUES];
    for (size_t i = 0; i < calls; i++) {
        read_output(cell);
        write_input(cell);
        team_align();
        double start = team_now();
        call_and_rotate(&cell->call);
        seconds[i] = team_now() - start;
        team_stand_aside();
    }
    return team_sum_of_maxima(seconds, calls);
}

static double time_calls(struct cell *cell, size_t calls) {
    return cell->bytes < TOUCH_FROM_BYTES ? time_back_to_back(cell, calls) : time_with_fresh_data(cell, calls);
}

/* Warms up, and finds on the way how many calls fill the timed seconds. Each rank is root equally often. */
static size_t choose_calls(struct cell *cell) {
    size_t least = (pace->calls_at_least + ranks - 1) / ranks, most = TEAM_MAX_VALUES / ranks, per_rank = 1;
    if (cell->bytes >= pace->warmed_by_check_from_bytes)
        return ranks * least;
    for (;; per_rank *= 2) {
        double start = team_now();
        time_calls(cell, per_rank * ranks);
        double own_seconds = team_now() - start, seconds = team_sum_of_maxima(&own_seconds, 1);
        if (seconds >= pace->warm_up_seconds || per_rank * 2 > most) {
            per_rank = (size_t)((double)per_rank * pace->timed_seconds / seconds);
            break;
        }
    }
    return ranks * (per_rank < least ? least : per_rank > most ? most : per_rank);
}

static double time_per_call(struct cell *cell) {
    size_t calls = choose_calls(cell);
    return time_calls(cell, calls) / (double)calls;
}

/* The others come a second late. All threads of this rank count. */
static double cpu_time_per_second_of_waiting(const struct cell *cell) {
    team_align();
    if (rank != 0)
        sleep(1);
    double start = team_now(), cpu_start = team_read_clock(CLOCK_PROCESS_CPUTIME_ID);
    library_call(&cell->call);
    return (team_read_clock(CLOCK_PROCESS_CPUTIME_ID) - cpu_start) / (team_now() - start);
}

static void be_late(const struct cell *cell) {
    static volatile char working_set[WORKING_SET_BYTES];
    const double seconds = strtod(cell->name + strlen(cell->kind->name), NULL) * 1e-3, end = team_now() + seconds;
    if (cell->kind->late == SLEEPS)
        usleep((useconds_t)(seconds * 1e6));
    for (size_t at = 0; team_now() < end; at = (at + 4096) % sizeof working_set)
        for (size_t i = at; i < at + 4096; i += 64)
            working_set[i]++;
}

static int compare_times(const void *first, const void *second) {
    return (*(const double *)first > *(const double *)second) - (*(const double *)first < *(const double *)second);
}

/* The last rank comes late, and times the cell's all-reduce and one of 8 bytes. The second needs the other ranks' next
 * call, and so shows how soon they are back. */
static double time_after_waits(const struct cell *cell) {
    double seconds[LATE_CALLS];
    struct call small = cell->call;
    small.count = small.count < 2 ? small.count : 2;
    for (int i = -LATE_WARM_UPS; i < LATE_CALLS; i++) {
        write_input(cell);
        team_align();
        if (rank == ranks - 1 && i >= 0)
            be_late(cell);
        double start = team_now();
        library_call(&cell->call);
        library_call(&small);
        seconds[i < 0 ? 0 : i] = team_now() - start;
    }
    qsort(seconds, LATE_CALLS, sizeof *seconds, compare_times);
    return team_sum_of_maxima(&(double){rank == ranks - 1 ? seconds[LATE_CALLS / 2] : 0}, 1);
}

static struct cell make_cell(const char *name, size_t bytes, void *input, void *output) {
    const struct kind *kind = kinds;
    while (strncmp(name, kind->name, kind->late ? strlen(kind->name) : SIZE_MAX) != 0)
        if (++kind == kinds + sizeof kinds / sizeof *kinds)
            errx(EXIT_FAILURE, "there is no kind of call %s", name);
    struct call call = kind->call;
    size_t unit = element_bytes(call.element) * (call.pieces ? call.pieces : 1);
    if (!bytes || bytes % unit)
        errx(EXIT_FAILURE, "%s takes a multiple of %zu bytes, not %zu", name, unit, bytes);
    size_t blocks = call.collective == ALL_REDUCE || call.collective == BROADCAST ? 1 : ranks;
    size_t elements = bytes / element_bytes(call.element);
    call.count = elements < blocks ? 1 : elements / blocks;
    call.input = kind->in_place ? output : input;
    call.output = output;
    return (struct cell){
        .kind = kind,
        .name = name,
        .call = call,
        .bytes = bytes,
        .input_count = call.count * (call.collective == ALL_GATHER ? 1 : blocks),
        .output_count = call.count * (call.collective == REDUCE_SCATTER ? 1 : blocks),
    };
}

static enum distance judge(double trip_seconds) {
    return trip_seconds < FAR_FROM_SECONDS ? NEAR : FAR;
}

/* A batch counts only if the CPUs are as far apart after it as they were before. */
static void measure(struct cell *cell, enum distance distance) {
    cell->call.is_far = distance == FAR;
    check_results(cell);
    const double before = team_round_trip();
    const double seconds = cell->kind->waits  ? cpu_time_per_second_of_waiting(cell)
                           : cell->kind->late ? time_after_waits(cell)
                                              : time_per_call(cell);
    const double after = team_round_trip();
    check_results(cell);
    if (judge(before) != distance || judge(after) != distance)
        return;
    cell->timed_at |= distance;
    const char *name = distance == NEAR ? "near" : "far";
    if (rank == 0)
        printf("time %s %zu %s %.4f\ntime trip 0 %s %.4f\n", cell->name, cell->bytes, name, seconds * 1e6, name,
               after * 1e6);
}

/* All ranks count the same probes, and so end together. */
static void measure_all(struct cell *cells, int count, double patience_seconds) {
    const double pause = 1e-3;
    for (int tries = 0; tries < MOST_TRIES * count;) {
        const enum distance distance = judge(team_round_trip());
        struct cell *next = NULL;
        unsigned everywhere = NEAR | FAR;
        for (int i = count - 1; i >= 0; i--) {
            next = cells[i].timed_at & distance ? next : &cells[i];
            everywhere &= cells[i].timed_at;
        }
        tries += next != NULL;
        if (next)
            measure(next, distance);
        else if (everywhere == (NEAR | FAR) || (patience_seconds -= pause) < 0)
            return;
        else
            team_pause(distance == FAR);
    }
}

int main(int argc, char **argv) {
    size_t largest = 0;
    for (int i = FIRST_CELL_ARGUMENT; i + 1 < argc; i += 2) {
        size_t bytes = strtoull(argv[i + 1], NULL, 10);
        largest = bytes > largest ? bytes : largest;
    }
    if (!largest)
        errx(EXIT_FAILURE, USAGE);
    pace = strcmp(argv[3], "brief") == 0 ? &brief : &full;

    library_join(&rank, &ranks);
    team_join(argv[1], rank, ranks);
    void *(*allocate)(size_t) = strcmp(argv[2], "library") == 0 ? library_allocate : malloc;
    if (largest < ranks * sizeof(float))
        largest = ranks * sizeof(float);
    static void *input, *output;
    input = allocate(largest);
    output = allocate(largest);
    if (!input || !output)
        errx(EXIT_FAILURE, "no memory for two buffers of %zu bytes", largest);

    const int count = (argc - FIRST_CELL_ARGUMENT) / 2;
    struct cell *cells = calloc((size_t)count, sizeof *cells);
    if (!cells)
        errx(EXIT_FAILURE, "no memory for %d cells", count);
    for (int i = 0, word = FIRST_CELL_ARGUMENT; i < count; i++, word += 2) {
        cells[i] = make_cell(argv[word], strtoull(argv[word + 1], NULL, 10), input, output);
        cells[i].call.queued = strcmp(argv[2], "queued") == 0;
    }
    measure_all(cells, count, strtod(argv[4], NULL));
    free(cells);
    library_leave();
    return EXIT_SUCCESS;
}
