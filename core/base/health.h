/* The one flag that every wait of a communicator watches. The first failure sets it for good; any thread may. */
#ifndef TUTTI_BASE_HEALTH_H
#define TUTTI_BASE_HEALTH_H

#include "core/base/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

struct tutti_health {
    atomic_int result;
    atomic_bool printed;
    pthread_mutex_t lock;
    int bell;                          /* rung at a failure, to wake the thread that tells the peers; or -1 */
    char who[128];                     /* "rank 3 (node7)" */
    char message[TUTTI_MESSAGE_BYTES]; /* fixed once result is set. It starts with the rank that saw the failure. */
};

void tutti_health_init(struct tutti_health *health);
/* comm_name may be null. */
void tutti_health_set_rank(struct tutti_health *health, int rank, const char *comm_name);
void tutti_health_set_bell(struct tutti_health *health, int bell);

static inline ncclResult_t tutti_health_result(const struct tutti_health *health) {
    /* Pairs with the store in tutti_health_adopt, which publishes the message. */
    return (ncclResult_t)atomic_load_explicit(&health->result, memory_order_acquire);
}

/* These print nothing: a failure that no call meets, such as a peer's exit after the last one, is no news. */
TUTTI_PRINTF(3)
__attribute__((cold)) void tutti_health_fail(struct tutti_health *health, ncclResult_t result, const char *format, ...);
/* For a message that another rank wrote. */
void tutti_health_adopt(struct tutti_health *health, ncclResult_t result, const char *message);
/* For the error that this thread has just reported with TUTTI_FAIL. */
void tutti_health_escalate(struct tutti_health *health, ncclResult_t result);

/* Returns the result. A failure becomes the calling thread's last error, and is printed the first time. */
ncclResult_t tutti_health_report(struct tutti_health *health);

#endif
