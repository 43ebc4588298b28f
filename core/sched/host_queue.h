/* A communicator's host queue is a progress thread, which drives the scheduler while the program goes on. The queue
 * keeps the communicator acquired for as long as any batch is pending.
 *
 * Waking a thread costs more than a small call does. So a *helper* may drive the scheduler in the progress thread's
 * place: a thread that waits for a batch, or one that submits a brief batch to an idle queue. */
#ifndef TUTTI_SCHED_HOST_QUEUE_H
#define TUTTI_SCHED_HOST_QUEUE_H

#include "core/sched/scheduler.h"

struct tutti_queued_batch {
    struct tutti_batch batch;
    bool is_observed;   /* the program will be told its result */
    bool may_be_helped; /* its on_end may run on the thread that submits or awaits it, and does not free it */
    bool has_ended;     /* under the queue's lock */
    /* Runs on the queue's thread, unless the batch is helped. Another thread may already have acquired the
     * communicator. */
    void (*on_end)(struct tutti_queued_batch *queued);
};

struct tutti_host_queue {
    struct tutti_context *context;
    pthread_mutex_t lock;
    pthread_cond_t needed, changed; /* the queue's thread waits on the first, and all others on the second */
    pthread_t thread;
    bool started, stopping;
    bool is_driving;                  /* the queue's thread */
    struct tutti_scheduler scheduler; /* it belongs to that thread while it is driving, and else to the helper */
    struct tutti_alarm alarm;
    TAILQ_HEAD(, tutti_batch) incoming;
    atomic_bool has_helper, has_incoming; /* these and the next change under the lock, and are also read without it */
    atomic_int pending;                   /* batches */
    atomic_bool has_unseen_failure;       /* a batch that was not observed has failed */
};

void tutti_host_queue_init(struct tutti_host_queue *queue, struct tutti_context *context);
/* After an error the batch is not queued, and on_end is not called. */
ncclResult_t tutti_host_queue_add(struct tutti_host_queue *queue, struct tutti_queued_batch *queued);
/* Drives the scheduler until a batch that may be helped has ended. It returns early if another thread is helping,
 * if another batch ends, or at the deadline, which is in real time. */
void tutti_host_queue_help(struct tutti_host_queue *queue, struct tutti_queued_batch *queued, int64_t deadline);
/* Waits until nothing is pending. */
void tutti_host_queue_drain(struct tutti_host_queue *queue);
/* Ends the queue's thread. The caller has acquired the communicator for good. */
void tutti_host_queue_stop(struct tutti_host_queue *queue);

#endif
