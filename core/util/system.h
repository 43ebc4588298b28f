/* Small wrappers around the operating system: random bytes, hashes, threads, eventfds, and the library's process-wide
 * locks. */
#ifndef TUTTI_UTIL_SYSTEM_H
#define TUTTI_UTIL_SYSTEM_H

#include "core/util/clock.h"

#include <pthread.h>
#include <rccl/rccl.h>
#include <stdbool.h>

ncclResult_t tutti_random(void *bytes, size_t size);
/* These hashes are for tables and comparisons. They are not cryptographic. */
uint64_t tutti_hash(uint64_t seed, const void *bytes, size_t size);
uint64_t tutti_hash_text(uint64_t seed, const char *text);
void tutti_host_name(char *name, size_t size);
/* Reads the first line of a small file, such as one in /proc or /sys. Returns false if there is none. */
__attribute__((format(printf, 3, 4))) bool tutti_read_line(char *line, size_t size, const char *path_format, ...);

/* Both members are 0 if the process is gone. A pid of 0 means this one. */
struct tutti_process_stat {
    char state; /* of its main thread */
    int parent;
};
struct tutti_process_stat tutti_process_stat(int pid);

/* Starts a thread with all signals blocked, since signals belong to the program. */
ncclResult_t tutti_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);
/* Returns true if tutti_thread_start started the calling thread. */
bool tutti_on_library_thread(void);

/* A doorbell is an eventfd with which one thread wakes another from poll. Close it with tutti_fd_close. */
ncclResult_t tutti_doorbell_open(int *doorbell);
void tutti_doorbell_ring(int doorbell);
void tutti_doorbell_clear(int doorbell);

/* A forked child finds these locks unlocked. A thread that takes several must take them in this order. */
enum tutti_lock {
    TUTTI_LOCK_CONTROLS,
    TUTTI_LOCK_STATUS,
    TUTTI_LOCK_PENDING,
    TUTTI_LOCK_COLOCATED,
    TUTTI_LOCK_KERNELS,
    TUTTI_LOCK_ENVIRONMENT, /* recursive, since a plugin that starts under it may read settings through the API */
    TUTTI_LOCK_MEMORY,
    TUTTI_LOCK_LOG,
    TUTTI_LOCK_CLOCK,
    TUTTI_LOCK_COUNT
};
void tutti_lock(enum tutti_lock lock);
void tutti_unlock(enum tutti_lock lock);

/* Once any lock has been taken, this counter is one higher in a forked child than in its parent. An object that was
 * created under another value has lost its threads and descriptors. */
extern unsigned tutti_fork_depth;

#endif
