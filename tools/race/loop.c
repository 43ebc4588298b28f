/* The timing loop, which is the same for every library. Each rank runs
 *
 *     loop TEAM_FILE malloc|library COLLECTIVE BYTES [COLLECTIVE BYTES ...]
 *
 * and rank 0 prints "time COLLECTIVE BYTES MICROSECONDS" for each pair. BYTES is the size of the larger buffer. */
#include "tools/race/library.h"
#include "tools/race/team.h"

#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { TOUCH_FROM_BYTES = 4096, CALLS_PER_RANK_AT_LEAST = 4, FIRST_CELL_ARGUMENT = 3 };
static const double WARM_UP_SECONDS = 0.005, TIMED_SECONDS = 0.05;

static const char *const names[COLLECTIVES] = {"allreduce", "reducescatter", "allgather", "broadcast", "alltoall"};

struct cell {
    struct call call;
    size_t bytes, input_count, output_count;
};

static int rank, ranks;
/* Changes on all ranks together, so that no call's data is like an earlier call's. */
static uint32_t edition;
static volatile uint32_t output_digest;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* A whole number below 4096, so that sums are exact. */
static float input_value(int owner, size_t index) {
    uint32_t mixed = (uint32_t)index * 0x9e3779b1u + (uint32_t)owner * 0x85ebca6bu + edition * 0xc2b2ae35u;
    return (float)(int32_t)(mixed >> 20);
}

static float summed_value(size_t index) {
    float sum = 0;
    for (int owner = 0; owner < ranks; owner++)
        sum += input_value(owner, index);
    return sum;
}

/* What belongs at an offset in a block of this rank's output. */
static float output_value(const struct call *call, int block, size_t offset) {
    switch (call->collective) {
    case ALL_REDUCE:
        return summed_value(offset);
    case REDUCE_SCATTER:
        return summed_value(rank * call->count + offset);
    case ALL_GATHER:
        return input_value(block, offset);
    case BROADCAST:
        return input_value(call->root, offset);
    default:
        return input_value(block, rank * call->count + offset);
    }
}

static void write_input(const struct cell *cell) {
    edition++;
    if (cell->call.collective == BROADCAST && cell->call.root != rank)
        return;
    for (size_t i = 0; i < cell->input_count; i++)
        cell->call.input[i] = input_value(rank, i);
}

static void read_output(const struct cell *cell) {
    uint32_t digest = 0;
    for (size_t i = 0; i < cell->output_count; i++) {
        uint32_t bits;
        memcpy(&bits, &cell->call.output[i], sizeof bits);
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
        memset(call->output, 0xff, trial.output_count * sizeof(float));
        write_input(&trial);
        library_call(call);
        for (int block = 0; block * call->count < trial.output_count; block++)
            for (size_t offset = 0; offset < call->count; offset++)
                if (call->output[block * call->count + offset] != output_value(call, block, offset))
                    errx(EXIT_FAILURE, "rank %d: %s of %zu bytes is wrong at element %zu of block %d", rank,
                         names[call->collective], trial.bytes, offset, block);
    }
}

/* Small calls are too short to time one by one. */
static double time_back_to_back(struct cell *cell, size_t calls) {
    team_align();
    double start = now();
    for (size_t i = 0; i < calls; i++)
        call_and_rotate(&cell->call);
    double seconds = now() - start;
    return team_sum_of_maxima(&seconds, 1);
}

/* Buffers that nobody touches between calls would stay in the caches. A call lasts until its slowest rank is done. */
static double time_with_fresh_data(struct cell *cell, size_t calls) {
    static double seconds[TEAM_MAX_VALUES];
    for (size_t i = 0; i < calls; i++) {
        read_output(cell);
        write_input(cell);
        team_align();
        double start = now();
        call_and_rotate(&cell->call);
        seconds[i] = now() - start;
    }
    return team_sum_of_maxima(seconds, calls);
}

static double time_calls(struct cell *cell, size_t calls) {
    return cell->bytes < TOUCH_FROM_BYTES ? time_back_to_back(cell, calls) : time_with_fresh_data(cell, calls);
}

/* Warms up, and finds on the way how many calls fill TIMED_SECONDS. Each rank is root equally often. */
static size_t choose_calls(struct cell *cell) {
    size_t most = TEAM_MAX_VALUES / ranks, per_rank = 1;
    for (;; per_rank *= 2) {
        double start = now();
        time_calls(cell, per_rank * ranks);
        double own_seconds = now() - start, seconds = team_sum_of_maxima(&own_seconds, 1);
        if (seconds >= WARM_UP_SECONDS || per_rank * 2 > most) {
            per_rank = (size_t)((double)per_rank * TIMED_SECONDS / seconds);
            break;
        }
    }
    return ranks * (per_rank < CALLS_PER_RANK_AT_LEAST ? CALLS_PER_RANK_AT_LEAST : per_rank > most ? most : per_rank);
}

static struct cell make_cell(const char *name, size_t bytes, float *input, float *output) {
    enum collective collective = 0;
    while (strcmp(name, names[collective]) != 0)
        if (++collective == COLLECTIVES)
            errx(EXIT_FAILURE, "there is no collective %s", name);
    size_t whole = bytes / sizeof(float), block = whole / ranks;
    if (!block || block * ranks * sizeof(float) != bytes)
        errx(EXIT_FAILURE, "%zu bytes do not divide into floats for %d ranks", bytes, ranks);
    bool in_blocks = collective != ALL_REDUCE && collective != BROADCAST;
    return (struct cell){
        .call = {collective, collective == BROADCAST ? output : input, output, in_blocks ? block : whole, 0},
        .bytes = bytes,
        .input_count = collective == ALL_GATHER ? block : whole,
        .output_count = collective == REDUCE_SCATTER ? block : whole,
    };
}

static void measure(struct cell cell) {
    check_results(&cell);
    size_t calls = choose_calls(&cell);
    double seconds = time_calls(&cell, calls);
    check_results(&cell);
    if (rank == 0)
        printf("time %s %zu %.4f\n", names[cell.call.collective], cell.bytes, seconds / (double)calls * 1e6);
}

int main(int argc, char **argv) {
    size_t largest = 0;
    for (int i = FIRST_CELL_ARGUMENT; i + 1 < argc; i += 2) {
        size_t bytes = strtoull(argv[i + 1], NULL, 10);
        largest = bytes > largest ? bytes : largest;
    }
    if (!largest)
        errx(EXIT_FAILURE, "usage: loop TEAM_FILE malloc|library COLLECTIVE BYTES [COLLECTIVE BYTES ...]");

    library_join(&rank, &ranks);
    team_join(argv[1], rank, ranks);
    void *(*allocate)(size_t) = strcmp(argv[2], "library") == 0 ? library_allocate : malloc;
    static float *input, *output;
    input = allocate(largest);
    output = allocate(largest);
    if (!input || !output)
        errx(EXIT_FAILURE, "no memory for two buffers of %zu bytes", largest);

    for (int i = FIRST_CELL_ARGUMENT; i + 1 < argc; i += 2)
        measure(make_cell(argv[i], strtoull(argv[i + 1], NULL, 10), input, output));
    library_leave();
    return EXIT_SUCCESS;
}
