#include "core/sched/host_queue.h"

#include "core/sched/scheduler.h"

void tutti_host_queue_init(struct tutti_host_queue *queue, struct tutti_context *context) {
    *queue = (struct tutti_host_queue){context, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER,
                                       .incoming = TAILQ_HEAD_INITIALIZER(queue->incoming)};
}

static void finish(struct tutti_host_queue *queue, struct tutti_queued_batch *queued) {
    if (queued->batch.result && !queued->is_observed)
        queue->has_unseen_failure = true;
    pthread_mutex_lock(&queue->lock);
    /* Whoever finds nothing pending may acquire the communicator at once. */
    if (queue->pending == 1) {
        tutti_context_release(queue->context);
        pthread_cond_broadcast(&queue->changed);
    }
    queue->pending--;
    pthread_mutex_unlock(&queue->lock);
    queued->on_end(queued);
}

/* Waits for a batch if the scheduler is idle. Returns false if none has come because the queue is stopping. */
static bool take_incoming(struct tutti_host_queue *queue, struct tutti_scheduler *scheduler) {
    TAILQ_HEAD(, tutti_batch) taken = TAILQ_HEAD_INITIALIZER(taken);
    bool is_idle = TAILQ_EMPTY(&scheduler->active);
    if (!is_idle && !queue->has_incoming)
        return true;
    pthread_mutex_lock(&queue->lock);
    while (!queue->has_incoming && !queue->stopping)
        pthread_cond_wait(&queue->changed, &queue->lock);
    bool has_work = atomic_exchange(&queue->has_incoming, false);
    TAILQ_CONCAT(&taken, &queue->incoming, node);
    pthread_mutex_unlock(&queue->lock);
    if (is_idle)
        tutti_scheduler_init(scheduler);
    for (struct tutti_batch *batch; (batch = TUTTI_POP(&taken, node));)
        if ((batch->result = tutti_health_report(queue->context->health))) /* earlier batches may yet finish */
            TAILQ_INSERT_TAIL(&scheduler->ended, batch, node);
        else
            tutti_scheduler_add(scheduler, batch);
    return has_work;
}

static void *serve_host_queue(void *queue) {
    struct tutti_scheduler scheduler;
    tutti_scheduler_init(&scheduler);
    while (take_incoming(queue, &scheduler)) {
        tutti_scheduler_advance(&scheduler);
        for (struct tutti_batch *batch; (batch = TUTTI_POP(&scheduler.ended, node));)
            finish(queue, (struct tutti_queued_batch *)batch);
    }
    return NULL;
}

ncclResult_t tutti_host_queue_add(struct tutti_host_queue *queue, struct tutti_queued_batch *queued) {
    pthread_mutex_lock(&queue->lock);
    ncclResult_t result = queue->pending ? ncclSuccess : tutti_context_acquire(queue->context);
    if (!result && !queue->started) {
        result = tutti_thread_start(&queue->thread, "tutti-queue", serve_host_queue, queue);
        queue->started = !result;
        if (result)
            tutti_context_release(queue->context);
    }
    if (!result) {
        tutti_batch_note_start(&queued->batch);
        TAILQ_INSERT_TAIL(&queue->incoming, &queued->batch, node);
        queue->pending++;
        queue->has_incoming = true;
        pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    return result;
}

void tutti_host_queue_drain(struct tutti_host_queue *queue) {
    if (!queue->pending)
        return;
    pthread_mutex_lock(&queue->lock);
    while (queue->pending)
        pthread_cond_wait(&queue->changed, &queue->lock);
    pthread_mutex_unlock(&queue->lock);
}

void tutti_host_queue_stop(struct tutti_host_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    bool started = queue->started;
    queue->stopping = true;
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->lock);
    if (started)
        pthread_join(queue->thread, NULL);
}
