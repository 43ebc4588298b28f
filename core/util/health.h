/* The one flag that every wait of a communicator watches. The first failure sets it for good; any thread may. */
#ifndef TUTTI_UTIL_HEALTH_H
#define TUTTI_UTIL_HEALTH_H

#include "core/util/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct tutti_health {
    atomic_int result;
    atomic_bool printed;
    atomic_bool acknowledged; /* the program has been given an error, or has ended the calls itself */
    pthread_mutex_t lock;
    _Atomic uint64_t *release;         /* set with `acknowledged`, for kernels that hold their stream; or null */
    int doorbell;                      /* rung at a failure, to wake the thread that tells the peers; or -1 */
    char who[128];                     /* "rank 3 (node7)" */
    char message[TUTTI_MESSAGE_BYTES]; /* fixed once result is set. It starts with the rank that saw the failure. */
};

void tutti_health_init(struct tutti_health *health);
/* comm_name may be null. */
void tutti_health_set_rank(struct tutti_health *health, int rank, const char *comm_name);
void tutti_health_set_doorbell(struct tutti_health *health, int doorbell);
void tutti_health_set_release(struct tutti_health *health, _Atomic uint64_t *release);
void tutti_health_acknowledge(struct tutti_health *health);

static inline ncclResult_t tutti_health_result(const struct tutti_health *health) {
    /* Pairs with the store in tutti_health_adopt, which publishes the message. */
    return (ncclResult_t)atomic_load_explicit(&health->result, memory_order_acquire);
}

/* These only record. The control thread, or a call that meets the failure, prints it. */
TUTTI_PRINTF(3)
__attribute__((cold)) void tutti_health_fail(struct tutti_health *health, ncclResult_t result, const char *format, ...);
/* For a message that another rank wrote. */
void tutti_health_adopt(struct tutti_health *health, ncclResult_t result, const char *message);
/* For the error that this thread has just reported with TUTTI_FAIL. */
void tutti_health_escalate(struct tutti_health *health, ncclResult_t result);

/* Prints a failure, unless that has been done. */
void tutti_health_print(struct tutti_health *health);
/* Returns the result, for a call to return. A failure is printed and becomes the calling thread's last error; on a
 * thread of the program's it is also acknowledged. */
ncclResult_t tutti_health_report(struct tutti_health *health);

#endif
