/* Sums a vector over all ranks, and checks the result.
 *
 *     cc all_reduce.c $(pkg-config --cflags --libs tutti) -o all_reduce
 *     tutti run -n 4 -- ./all_reduce
 */
#include <tutti.h>

#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20 };

static float values[COUNT];

static void check(ncclResult_t result) {
    if (result == ncclSuccess)
        return;
    fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
    exit(EXIT_FAILURE);
}

int main(void) {
    ncclComm_t comm;
    int rank, ranks;
    check(tuttiCommInitFromEnv(&comm));
    check(ncclCommUserRank(comm, &rank));
    check(ncclCommCount(comm, &ranks));

    /* Small whole numbers, whose sum is exact. */
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)(rank + i % 1000);

    /* In place. With host memory and no stream, the sums are there when the call returns. */
    check(ncclAllReduce(values, values, COUNT, ncclFloat32, ncclSum, comm, NULL));
    check(ncclCommDestroy(comm));

    int sum_of_ranks = ranks * (ranks - 1) / 2, wrong = 0;
    for (int i = 0; i < COUNT; i++)
        wrong += values[i] != (float)(sum_of_ranks + ranks * (i % 1000));
    printf("rank %d of %d: summed %d floats, %d wrong\n", rank, ranks, COUNT, wrong);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
