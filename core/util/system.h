/* Small services of the operating system: chance, threads, and the library's process-wide locks. */
#ifndef TUTTI_UTIL_SYSTEM_H
#define TUTTI_UTIL_SYSTEM_H

#include "core/util/clock.h"

#include <pthread.h>
#include <rccl/rccl.h>
#include <stdbool.h>

ncclResult_t tutti_random(void *bytes, size_t size);
/* For tables and comparisons. It is not cryptographic. */
uint64_t tutti_hash(uint64_t seed, const void *bytes, size_t size);
uint64_t tutti_hash_text(uint64_t seed, const char *text);
void tutti_host_name(char *name, size_t size);
/* Reads the first line of a small file, such as one in /proc or /sys. Returns false if there is none. */
__attribute__((format(printf, 3, 4))) bool tutti_read_line(char *line, size_t size, const char *path_format, ...);

/* The thread takes no signals: they are the program's. */
ncclResult_t tutti_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
/* Whether the calling thread is one of those. */
bool tutti_on_library_thread(void);

/* An eventfd with which one thread ends another's poll. Close it with tutti_fd_close. */
ncclResult_t tutti_doorbell_open(int *doorbell);
void tutti_doorbell_ring(int doorbell);
void tutti_doorbell_clear(int doorbell);

/* A forked child finds these unlocked. A thread that takes several does so in this order. */
enum tutti_lock {
    TUTTI_LOCK_CONTROLS,
    TUTTI_LOCK_PENDING,
    TUTTI_LOCK_COLOCATED,
    TUTTI_LOCK_KERNELS,
    TUTTI_LOCK_ENVIRONMENT,
    TUTTI_LOCK_MEMORY,
    TUTTI_LOCK_LOG,
    TUTTI_LOCK_CLOCK,
    TUTTI_LOCK_COUNT
};
void tutti_lock(enum tutti_lock lock);
void tutti_unlock(enum tutti_lock lock);

/* One more in a forked child than in its parent, once any lock has been taken. What was made under another value
 * has lost its threads and descriptors. */
extern unsigned tutti_fork_depth;

#endif
