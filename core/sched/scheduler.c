#include "core/sched/scheduler.h"

#include "core/transport/net/net.h"

/* A wait shorter than this is no cause to look for trouble. */
#define SUSPICIOUS_WAIT (200 * TUTTI_MICROSECOND)
/* A non-blocking call keeps its thread for this long. Starting another thread costs a small part of that. */
#define HURRIED_TIME TUTTI_MILLISECOND
#define WORK_AFTER_FAILURE (100 * TUTTI_MILLISECOND)

void tutti_scheduler_init(struct tutti_scheduler *scheduler) {
    *scheduler = (struct tutti_scheduler){.active = TAILQ_HEAD_INITIALIZER(scheduler->active),
                                          .ended = TAILQ_HEAD_INITIALIZER(scheduler->ended),
                                          .contexts = TAILQ_HEAD_INITIALIZER(scheduler->contexts)};
}

__attribute__((cold)) static void note_end(const struct tutti_batch *batch) {
    int64_t end = tutti_real_time();
    tutti_profile_end_batch(batch);
    TUTTI_FOR_EACH (operation, &batch->operations, in_batch)
        if (operation->backend->context->trace)
            tutti_trace_add(operation->backend->context->trace,
                            tutti_operation_entry(operation, operation->peer, operation->sends), batch->start, end,
                            batch->result);
}

static void count_down(struct tutti_scheduler *scheduler, struct tutti_batch *batch) {
    if (--batch->unfinished)
        return;
    if (batch->start)
        note_end(batch);
    TAILQ_INSERT_TAIL(&scheduler->ended, batch, node);
}

static inline void number_and_log(struct tutti_context *context, struct tutti_operation *operation) {
    const bool is_message = operation->call.collective == TUTTI_SEND_RECV;
    bool has_peer = is_message && operation->peer != operation->backend->plans.rank;
    struct tutti_peer *peer = has_peer ? tutti_peers_get(context->peers, operation->peer) : NULL;
    if (peer)
        operation->sequence = ++peer->conns[TUTTI_SEND_RECV_CONN][operation->sends].messages;
    if ((peer || !is_message) && !operation->head_start.is_logged)
        tutti_call_log_add(&context->call_log, tutti_operation_entry(operation, operation->peer, operation->sends));
}

static inline void enqueue(struct tutti_scheduler *scheduler, struct tutti_operation *operation,
                           struct tutti_operation **queue) {
    operation->queue = queue;
    if (queue && *queue)
        (*queue)->successor = operation;
    else
        TAILQ_INSERT_TAIL(&scheduler->active, operation, in_scheduler);
    if (queue)
        *queue = operation;
}

/* Returns false if the message is a plain one after all. The back end logs those with tags. */
__attribute__((noinline)) static bool add_unnumbered(struct tutti_scheduler *scheduler, struct tutti_batch *batch,
                                                     struct tutti_operation *message) {
    const bool is_tagged = message->call.op && message->sequence > 1;
    if (message->peer == message->backend->plans.rank || (!is_tagged && message->sends))
        return false;
    message->is_held = !is_tagged;
    message->batch = batch;
    batch->unfinished++;
    enqueue(scheduler, message, is_tagged ? NULL : &message->backend->last_held);
    return true;
}

void tutti_scheduler_add(struct tutti_scheduler *scheduler, struct tutti_batch *batch) {
    batch->unfinished = 1; /* so that it does not end before all its operations are counted */
    TUTTI_FOR_EACH (operation, &batch->operations, in_batch) {
        const struct tutti_backend *backend = operation->backend;
        struct tutti_context *context = backend->context;

        if (!context->is_scheduled)
            TAILQ_INSERT_TAIL(&scheduler->contexts, context, in_scheduler);
        context->is_scheduled = true;
        if (operation->call.collective == TUTTI_SEND_RECV && (operation->call.op || backend->last_held) &&
            add_unnumbered(scheduler, batch, operation))
            continue;
        number_and_log(context, operation);
        if (operation->finished || operation->skipped)
            continue;

        operation->batch = batch;
        batch->unfinished++;
        enqueue(scheduler, operation, backend->table->find_queue ? backend->table->find_queue(operation) : NULL);
    }
    count_down(scheduler, batch);
}

/* Gives an operation's place to its successor. Returns the operation that is to advance next. */
static struct tutti_operation *retire(struct tutti_scheduler *scheduler, struct tutti_operation *operation) {
    if (operation->successor)
        TAILQ_INSERT_AFTER(&scheduler->active, operation, operation->successor, in_scheduler);
    else if (operation->queue)
        *operation->queue = NULL;
    struct tutti_operation *next = TAILQ_NEXT(operation, in_scheduler);
    TAILQ_REMOVE(&scheduler->active, operation, in_scheduler);
    count_down(scheduler, operation->batch);
    return next;
}

/* Retires a held receive, and adds it again as the plain one that it has turned out to be. */
__attribute__((noinline)) static struct tutti_operation *release(struct tutti_scheduler *scheduler,
                                                                 struct tutti_operation *receive) {
    receive->batch->unfinished += !receive->skipped;
    number_and_log(receive->backend->context, receive);
    struct tutti_operation *next = retire(scheduler, receive);
    if (receive->skipped)
        return next;
    receive->is_held = receive->started = receive->finished = false;
    receive->successor = NULL;
    receive->transfer = (struct tutti_transfer){0};
    enqueue(scheduler, receive, receive->backend->table->find_queue(receive));
    return next;
}

static void tell_watchdogs(const struct tutti_scheduler *scheduler) {
    TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler)
        context->waits = (struct tutti_waits){.since = scheduler->backoff.since};
    TUTTI_FOR_EACH (operation, &scheduler->active, in_scheduler)
        operation->backend->table->list_waits(operation, &operation->backend->context->waits);
    TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler)
        tutti_context_set_waits(context, TUTTI_CALLER, &context->waits);
}

static struct tutti_context *find_failed(const struct tutti_scheduler *scheduler) {
    TUTTI_FOR_EACH (operation, &scheduler->active, in_scheduler)
        if (tutti_health_result(operation->backend->context->health))
            return operation->backend->context;
    return NULL;
}

static int64_t sleep_until_woken(struct tutti_scheduler *scheduler, bool oversubscribed) {
    struct tutti_wakers wakers = {.alarm = scheduler->alarm};
    bool all_can_list = true;
    TUTTI_FOR_EACH (operation, &scheduler->active, in_scheduler) {
        all_can_list &= operation->backend->table->list_wakers != NULL;
        if (operation->backend->table->list_wakers)
            operation->backend->table->list_wakers(operation, &wakers);
    }
    TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler)
        if (all_can_list && tutti_engine_has_work(context->peers->engines[TUTTI_HOST_ENGINE]))
            tutti_engine_list_wakers(context->peers->engines[TUTTI_HOST_ENGINE], &wakers);
    const int64_t waited = all_can_list ? tutti_backoff_sleep(&scheduler->backoff, oversubscribed, &wakers)
                                        : tutti_backoff_wait(&scheduler->backoff, oversubscribed);
    TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler)
        tutti_engine_end_sleep(context->peers->engines[TUTTI_HOST_ENGINE]);
    return waited;
}

/* This and the next two functions return a communicator that has failed, or null. */
static struct tutti_context *wait_for_peers(struct tutti_scheduler *scheduler) {
    const struct tutti_backend *backend = TAILQ_FIRST(&scheduler->active)->backend;
    scheduler->backoff.sharers = (int)backend->plans.topology.ranks_per_cpu;
    const bool oversubscribed = backend->context->oversubscribed;
    int64_t waited = tutti_backoff_is_sleepy(&scheduler->backoff)
                         ? sleep_until_woken(scheduler, oversubscribed)
                         : tutti_backoff_wait(&scheduler->backoff, oversubscribed);
    if (waited >= scheduler->told_after + TUTTI_LONG_WAIT) {
        scheduler->told_after = waited;
        tell_watchdogs(scheduler);
    }
    struct tutti_context *failed = find_failed(scheduler);
    if (!failed && waited >= SUSPICIOUS_WAIT)
        TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler)
            if (context->interrupted)
                return context;
    return failed;
}

/* Data that has arrived is used for a while after a failure, but a long call between other ranks must end too. */
static struct tutti_context *note_progress(struct tutti_scheduler *scheduler) {
    if (scheduler->told_after)
        TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler)
            tutti_context_set_waits(context, TUTTI_CALLER, NULL);
    scheduler->told_after = 0;
    scheduler->backoff = (struct tutti_backoff){0};
    struct tutti_context *failed = find_failed(scheduler);
    if (failed && !scheduler->failure_seen_at)
        scheduler->failure_seen_at = tutti_now();
    return failed && tutti_now() - scheduler->failure_seen_at > WORK_AFTER_FAILURE ? failed : NULL;
}

static struct tutti_context *take_turn(struct tutti_scheduler *scheduler) {
    bool moved = false;
    TUTTI_FOR_EACH (context, &scheduler->contexts, in_scheduler) /* for the sends that earlier steps have buffered */
        if (tutti_engine_has_work(context->peers->engines[TUTTI_HOST_ENGINE]))
            moved |= tutti_engine_sweep(context->peers->engines[TUTTI_HOST_ENGINE]);
    for (struct tutti_operation *operation = TAILQ_FIRST(&scheduler->active); operation;) {
        enum tutti_progress progress =
            operation->finished ? TUTTI_MOVED : operation->backend->table->advance(operation);
        if (progress == TUTTI_FAILED)
            return operation->backend->context;
        moved |= progress == TUTTI_MOVED || operation->finished;
        operation = !operation->finished ? TAILQ_NEXT(operation, in_scheduler)
                    : operation->is_held ? release(scheduler, operation)
                                         : retire(scheduler, operation);
    }
    return moved || TAILQ_EMPTY(&scheduler->active) ? note_progress(scheduler) : wait_for_peers(scheduler);
}

/* The waits stay in the call log, for a dump to show. */
__attribute__((cold)) static void give_up(struct tutti_scheduler *scheduler, struct tutti_health *cause) {
    TUTTI_FOR_EACH (operation, &scheduler->active, in_scheduler)
        tutti_health_fail(operation->backend->context->health, tutti_health_result(cause),
                          "a group was cut short by another of its communicators: %s", cause->message);
    TUTTI_FOR_EACH (operation, &scheduler->active, in_scheduler)
        operation->backend->table->abandon(operation->backend);
    /* The host queue's batches tell the program later, even if its own thread is helping. */
    tutti_health_print(cause);
    ncclResult_t result = scheduler->alarm ? tutti_health_result(cause) : tutti_health_report(cause);
    for (struct tutti_operation *operation = TAILQ_FIRST(&scheduler->active); operation;
         operation = retire(scheduler, operation))
        operation->batch->result = result;
}

void tutti_scheduler_advance(struct tutti_scheduler *scheduler) {
    struct tutti_context *failed = take_turn(scheduler);
    if (failed)
        give_up(scheduler, failed->health);
    if (TAILQ_EMPTY(&scheduler->active))
        for (struct tutti_context *context; (context = TUTTI_POP(&scheduler->contexts, in_scheduler));)
            context->is_scheduled = false;
}

/* Takes the batch's first turn. Returns true if that has ended it. */
static inline bool begin_batch(struct tutti_batch *batch, struct tutti_scheduler *scheduler) {
    struct tutti_operation *first = TAILQ_FIRST(&batch->operations);
    if (first && !TAILQ_NEXT(first, in_batch) && first->backend->table->try_at_once &&
        first->backend->table->try_at_once(first)) {
        if (batch->start)
            note_end(batch);
        return true;
    }
    tutti_scheduler_init(scheduler);
    tutti_scheduler_add(scheduler, batch);
    if ((first = TAILQ_FIRST(&scheduler->active)))
        first->is_alone = !TAILQ_NEXT(first, in_scheduler);
    tutti_scheduler_advance(scheduler);
    return TAILQ_EMPTY(&scheduler->active);
}

void tutti_scheduler_finish(struct tutti_scheduler *scheduler) {
    while (!TAILQ_EMPTY(&scheduler->active))
        tutti_scheduler_advance(scheduler);
}

ncclResult_t tutti_batch_run(struct tutti_batch *batch) {
    struct tutti_scheduler scheduler;
    if (!begin_batch(batch, &scheduler))
        tutti_scheduler_finish(&scheduler);
    return batch->result;
}

bool tutti_batch_try(struct tutti_batch *batch, struct tutti_scheduler *scheduler) {
    batch->is_hurried = true;
    if (begin_batch(batch, scheduler))
        return true;
    const int64_t deadline = tutti_now() + HURRIED_TIME;
    while (!TAILQ_EMPTY(&scheduler->active) && !batch->needs_thread && tutti_now() < deadline)
        tutti_scheduler_advance(scheduler);
    batch->is_hurried = false;
    return TAILQ_EMPTY(&scheduler->active);
}

void tutti_batch_move(struct tutti_batch *to, struct tutti_batch *from) {
    *to = *from;
    TAILQ_INIT(&to->operations);
    TAILQ_CONCAT(&to->operations, &from->operations, in_batch);
    TUTTI_FOR_EACH (operation, &to->operations, in_batch)
        if (operation->batch)
            operation->batch = to;
}

void tutti_scheduler_move(struct tutti_scheduler *to, struct tutti_scheduler *from) {
    *to = *from;
    TAILQ_INIT(&to->active);
    TAILQ_INIT(&to->ended);
    TAILQ_INIT(&to->contexts);
    TAILQ_CONCAT(&to->active, &from->active, in_scheduler);
    TAILQ_CONCAT(&to->contexts, &from->contexts, in_scheduler);
}
