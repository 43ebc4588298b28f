/* What the timing loop needs from the library that it times. The loop is linked with one implementation, each of
 * which ends the process if a call fails. */
#ifndef TUTTI_RACE_LIBRARY_H
#define TUTTI_RACE_LIBRARY_H

#include <stdbool.h>
#include <stddef.h>

enum collective { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL, COLLECTIVES };
enum element { FLOAT32, BFLOAT16, FLOAT16 };

struct call {
    enum collective collective;
    void *input, *output; /* the same buffer in a broadcast, since MPI has no other kind */
    size_t count;         /* as both APIs take it: of one block, where a buffer holds a block per rank */
    int root;
    bool is_far; /* the CPUs share no cache. Only the floors are told. */
    /* Only Tutti's all-reduce is asked for these. */
    enum element element;
    int pieces;   /* unless 0, the buffer of floats is divided among this many calls */
    bool grouped; /* and they are made in one group */
    bool queued;  /* it goes through the host queue */
};

void library_join(int *rank, int *ranks);
void library_leave(void);
/* From the library's own allocator. It lasts until the process ends. */
void *library_allocate(size_t bytes);
/* Reductions are sums. */
void library_call(const struct call *call);
/* Lets the library send what a finished call left queued, while this rank waits outside it. */
void library_progress(void);

#endif
