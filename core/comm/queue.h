/* A communicator's host queue: a thread that runs groups while the program goes on. It has the communicator claimed
 * for as long as any is pending. */
#ifndef TUTTI_COMM_QUEUE_H
#define TUTTI_COMM_QUEUE_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <tutti.h>

struct tutti_group;

struct tutti_host_queue {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool started, stopping;
    atomic_bool has_unseen_failure;   /* a group failed that had neither a request nor a callback */
    atomic_int pending;               /* it changes under the lock */
    _Atomic(tuttiRequest_t) incoming; /* likewise. The newest comes first. */
};

#define TUTTI_QUEUE_INITIALIZER                                                                                        \
    (struct tutti_host_queue) {                                                                                        \
        .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER                                         \
    }

/* Null, or why the group cannot be queued. */
const char *tutti_queue_find_obstacle(const struct tutti_group *group);
/* Leaves the group empty. `request` and `callback` may be null. After an error there is no request, and no callback. */
ncclResult_t tutti_queue_submit(struct tutti_group *group, tuttiRequest_t *request, tuttiCallback_t callback,
                                void *context);
/* Waits until nothing is pending. */
void tutti_queue_drain(struct tutti_host_queue *queue);
/* For the thread that has the communicator claimed for good. */
void tutti_queue_stop(struct tutti_host_queue *queue);

/* As in tutti.h. */
ncclResult_t tutti_request_test(tuttiRequest_t request);
ncclResult_t tutti_request_wait(tuttiRequest_t request);

#endif
