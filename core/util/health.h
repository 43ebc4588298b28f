/* A communicator's error state, which every wait checks. The communicator owns it. Any thread may record a failure; the
 * first failure is kept for good, and later ones are ignored. */
#ifndef TUTTI_UTIL_HEALTH_H
#define TUTTI_UTIL_HEALTH_H

#include "core/util/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

/* What messages call a communicator. Either part may be empty. */
struct tutti_comm_name {
    char origin[96]; /* of a child with no name of its own: "split 2 (color 1)" */
    char given[64];  /* by the program, to it or to an ancestor */
};

struct tutti_rank_name {
    char text[96];
};

struct tutti_title {
    char text[176];
};

struct tutti_speaker {
    char text[sizeof(struct tutti_rank_name) + sizeof(struct tutti_title)];
};

struct tutti_health {
    atomic_int result;
    atomic_bool printed;
    atomic_bool acknowledged; /* the program has been given an error, or has ended the calls itself */
    pthread_mutex_t lock;
    _Atomic uint64_t *release; /* set to 1 with `acknowledged`, so that failed kernels exit; or null */
    int doorbell;              /* rung at a failure, to wake the thread that tells the peers; or -1 */
    int job_rank;              /* -1 before the join. This and the next are under the lock. */
    struct tutti_comm_name name;
    char message[TUTTI_MESSAGE_BYTES]; /* fixed once result is set. It starts with the rank that saw the failure. */
};

void tutti_health_init(struct tutti_health *health);
void tutti_health_set_rank(struct tutti_health *health, int job_rank);
int tutti_health_rank(struct tutti_health *health);
void tutti_health_set_name(struct tutti_health *health, const struct tutti_comm_name *name);
struct tutti_comm_name tutti_health_name(struct tutti_health *health);
/* Gives "rank 3 (node7, pid 4321) of 'data'", with which this rank's messages start. */
struct tutti_speaker tutti_health_speaker(struct tutti_health *health);
/* Gives "'data'", "split 2 (color 1) from 'world'", or nothing. */
struct tutti_title tutti_comm_title(const struct tutti_comm_name *name);
/* Gives "rank 3 (node7, pid 4321)". */
struct tutti_rank_name tutti_name_rank(int rank, const char *host, int pid);

void tutti_health_set_doorbell(struct tutti_health *health, int doorbell);
void tutti_health_set_release(struct tutti_health *health, _Atomic uint64_t *release);
/* Records that the program knows of the failure, which lets failed kernels stop holding their streams. */
void tutti_health_acknowledge(struct tutti_health *health);

static inline ncclResult_t tutti_health_result(const struct tutti_health *health) {
    /* Pairs with the store in tutti_health_adopt, which publishes the message. */
    return (ncclResult_t)atomic_load_explicit(&health->result, memory_order_acquire);
}

/* These three functions only record a failure. The control thread prints it, or else a call that runs into it. */
TUTTI_PRINTF(3)
__attribute__((cold)) void tutti_health_fail(struct tutti_health *health, ncclResult_t result, const char *format, ...);
/* Records a failure whose message another rank wrote. */
void tutti_health_adopt(struct tutti_health *health, ncclResult_t result, const char *message);
/* Records the error that this thread has just reported with TUTTI_FAIL. */
void tutti_health_escalate(struct tutti_health *health, ncclResult_t result);

/* Prints the failure, if there is one and it has not been printed yet. */
void tutti_health_print(struct tutti_health *health);
/* Returns the result that an API call should return. A failure is printed and becomes the calling thread's last error.
 * If the thread belongs to the program, the failure is also acknowledged. */
ncclResult_t tutti_health_report(struct tutti_health *health);

#endif
