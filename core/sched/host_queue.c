#include "core/sched/host_queue.h"

#include "plugins/common/descriptor.h"

void tutti_host_queue_init(struct tutti_host_queue *queue, struct tutti_context *context) {
    *queue = (struct tutti_host_queue){context,
                                       PTHREAD_MUTEX_INITIALIZER,
                                       PTHREAD_COND_INITIALIZER,
                                       PTHREAD_COND_INITIALIZER,
                                       .incoming = TAILQ_HEAD_INITIALIZER(queue->incoming),
                                       .alarm.doorbell = -1};
    tutti_scheduler_init(&queue->scheduler);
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
    queued->has_ended = true;
    pthread_mutex_unlock(&queue->lock);
    queued->on_end(queued);
}

static void take_incoming(struct tutti_host_queue *queue) {
    struct tutti_scheduler *scheduler = &queue->scheduler;
    TAILQ_HEAD(, tutti_batch) taken = TAILQ_HEAD_INITIALIZER(taken);
    pthread_mutex_lock(&queue->lock);
    queue->has_incoming = false;
    TAILQ_CONCAT(&taken, &queue->incoming, node);
    pthread_mutex_unlock(&queue->lock);
    if (TAILQ_EMPTY(&scheduler->active))
        tutti_scheduler_init(scheduler);
    scheduler->alarm = &queue->alarm;
    tutti_health_print(queue->context->health);
    for (struct tutti_batch *batch; (batch = TUTTI_POP(&taken, node));)
        if ((batch->result = tutti_health_result(queue->context->health))) /* earlier batches may yet finish */
            TAILQ_INSERT_TAIL(&scheduler->ended, batch, node);
        else
            tutti_scheduler_add(scheduler, batch);
}

/* The list of ended batches must be empty. */
static void take_turn(struct tutti_host_queue *queue) {
    if (queue->has_incoming)
        take_incoming(queue);
    tutti_scheduler_advance(&queue->scheduler);
}

static bool has_work(const struct tutti_host_queue *queue) {
    return queue->has_incoming || !TAILQ_EMPTY(&queue->scheduler.active) || !TAILQ_EMPTY(&queue->scheduler.ended);
}

static void drive(struct tutti_host_queue *queue) {
    for (;; take_turn(queue)) {
        for (struct tutti_batch *batch; (batch = TUTTI_POP(&queue->scheduler.ended, node));)
            finish(queue, (struct tutti_queued_batch *)batch);
        if (queue->has_helper || !has_work(queue))
            return;
    }
}

static void *serve_host_queue(void *argument) {
    struct tutti_host_queue *queue = argument;
    pthread_mutex_lock(&queue->lock);
    while (!queue->stopping) {
        if (queue->has_helper || !has_work(queue)) {
            pthread_cond_wait(&queue->needed, &queue->lock);
            continue;
        }
        queue->is_driving = true;
        pthread_mutex_unlock(&queue->lock);
        drive(queue);
        pthread_mutex_lock(&queue->lock);
        queue->is_driving = false;
        if (queue->has_helper)
            pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->lock);
    return NULL;
}

static void stop_helping(struct tutti_host_queue *queue, struct tutti_queued_batch *queued) {
    if (TAILQ_FIRST(&queue->scheduler.ended) == &queued->batch)
        finish(queue, (struct tutti_queued_batch *)TUTTI_POP(&queue->scheduler.ended, node));
    pthread_mutex_lock(&queue->lock);
    queue->has_helper = false;
    if (has_work(queue))
        pthread_cond_signal(&queue->needed);
    pthread_mutex_unlock(&queue->lock);
}

void tutti_host_queue_help(struct tutti_host_queue *queue, struct tutti_queued_batch *queued, int64_t deadline) {
    struct tutti_scheduler *scheduler = &queue->scheduler;
    pthread_mutex_lock(&queue->lock);
    if (queued->has_ended || queue->has_helper) {
        pthread_mutex_unlock(&queue->lock);
        return;
    }
    queue->has_helper = true;
    if (queue->is_driving)
        tutti_alarm_ring(&queue->alarm);
    while (queue->is_driving)
        pthread_cond_wait(&queue->changed, &queue->lock);
    const bool has_ended = queued->has_ended;
    pthread_mutex_unlock(&queue->lock);
    while (!has_ended && TAILQ_EMPTY(&scheduler->ended) && (deadline == TUTTI_NEVER || tutti_real_time() < deadline))
        take_turn(queue);
    stop_helping(queue, queued);
}

/* Waking the queue's thread takes about as long as moving this much. */
static bool is_brief(const struct tutti_batch *batch) {
    enum { BRIEF_BYTES = 64 * 1024 };
    const struct tutti_operation *only = TAILQ_FIRST(&batch->operations);
    const size_t peers = tutti_is_collective(only) ? (size_t)only->backend->plans.topology.nranks - 1 : 1;
    return !TAILQ_NEXT(only, in_batch) && only->call.collective != TUTTI_ALL_TO_ALL_V &&
           tutti_count_bytes(only) <= BRIEF_BYTES / tutti_max(peers, 1);
}

/* The submitter waits no longer than it would take to wake the thread, and to be woken by it. */
static void begin_at_once(struct tutti_host_queue *queue, struct tutti_queued_batch *queued) {
    const struct tutti_scheduler *scheduler = &queue->scheduler;
    const int64_t deadline = tutti_real_time() + 30 * TUTTI_MICROSECOND;
    do
        take_turn(queue);
    while (TAILQ_EMPTY(&scheduler->ended) && tutti_real_time() < deadline);
    stop_helping(queue, queued);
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
    const bool helps = !result && queued->may_be_helped && !queue->pending && !queue->is_driving &&
                       !queue->has_helper && is_brief(&queued->batch);
    if (!result) {
        tutti_batch_note_start(&queued->batch);
        TAILQ_INSERT_TAIL(&queue->incoming, &queued->batch, node);
        queue->pending++;
        queue->has_incoming = true;
        if (helps)
            queue->has_helper = true;
        else if (queue->is_driving || queue->has_helper)
            tutti_alarm_ring(&queue->alarm);
        else
            pthread_cond_signal(&queue->needed);
    }
    pthread_mutex_unlock(&queue->lock);
    if (helps)
        begin_at_once(queue, queued);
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
    pthread_cond_signal(&queue->needed);
    pthread_mutex_unlock(&queue->lock);
    if (started)
        pthread_join(queue->thread, NULL);
    tutti_fd_close(atomic_exchange(&queue->alarm.doorbell, -1));
}
