#include "core/util/workers.h"

#include "core/util/backoff.h"
#include "core/util/system.h"
#include "core/util/terms.h"

#include <sched.h>
#include <stdalign.h>
#include <stdlib.h>

enum { GRAIN = 64, POLLS_PER_YIELD = 64 };
/* A call's jobs follow each other closely, so a worker polls for this long before it sleeps. */
#define POLLING_TIME (100 * TUTTI_MICROSECOND)

/* Thread i prefers part i, so that it reduces what it has just pulled. The caller is thread 0. */
struct part {
    /* Its release store publishes the job. Whoever clears it runs the part, and the job stays until that is done. */
    alignas(128) atomic_bool is_open;
    struct tutti_workers *workers;
    pthread_t thread;
};

struct tutti_workers {
    tutti_job *job;
    void *argument;
    size_t count, part_length;
    int threads, started; /* both include the caller */
    alignas(128) atomic_int unfinished;
    alignas(128) atomic_int sleepers;
    atomic_bool is_stopping;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    struct part parts[];
};

struct tutti_workers *tutti_workers_create(int threads) {
    const size_t size = sizeof(struct tutti_workers) + (size_t)threads * sizeof(struct part);
    struct tutti_workers *workers = threads > 1 ? aligned_alloc(alignof(struct tutti_workers), size) : NULL;
    if (!workers)
        return NULL;
    *workers = (struct tutti_workers){
        .threads = threads, .started = 1, .lock = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < threads; i++)
        workers->parts[i] = (struct part){.workers = workers};
    return workers;
}

static void wake_all(struct tutti_workers *workers) {
    pthread_mutex_lock(&workers->lock);
    pthread_cond_broadcast(&workers->woken);
    pthread_mutex_unlock(&workers->lock);
}

void tutti_workers_free(struct tutti_workers *workers) {
    if (!workers)
        return;
    workers->is_stopping = true;
    wake_all(workers);
    for (int i = 1; i < workers->started; i++)
        pthread_join(workers->parts[i].thread, NULL);
    free(workers);
}

int tutti_workers_threads(const struct tutti_workers *workers) {
    return workers ? workers->threads : 1;
}

static bool try_part(struct part *part) {
    struct tutti_workers *workers = part->workers;
    if (!part->is_open || !atomic_exchange(&part->is_open, false))
        return false;
    const size_t first = (size_t)(part - workers->parts) * workers->part_length;
    workers->job(workers->argument, first, tutti_min(workers->part_length, workers->count - first));
    workers->unfinished--;
    return true;
}

static void pause_briefly(unsigned polls) {
    if (polls % POLLS_PER_YIELD)
        tutti_relax();
    else
        sched_yield();
}

/* A worker that is woken polls again even if its part has been taken, since more jobs are likely to follow. */
static void *serve(void *argument) {
    struct part *part = argument;
    struct tutti_workers *workers = part->workers;
    int64_t idle_since = tutti_real_time();
    for (unsigned polls = 1; !workers->is_stopping; polls++) {
        if (try_part(part)) {
            idle_since = tutti_real_time();
        } else if (polls % POLLS_PER_YIELD || tutti_real_time() - idle_since < POLLING_TIME) {
            pause_briefly(polls);
        } else {
            pthread_mutex_lock(&workers->lock);
            workers->sleepers++;
            if (!part->is_open && !workers->is_stopping)
                pthread_cond_wait(&workers->woken, &workers->lock);
            pthread_mutex_unlock(&workers->lock);
            idle_since = tutti_real_time();
        }
    }
    return NULL;
}

void tutti_workers_share(struct tutti_workers *workers, tutti_job *job, void *argument, size_t count, size_t unit) {
    while (workers->started < workers->threads) {
        struct part *part = &workers->parts[workers->started];
        if (tutti_thread_start(&part->thread, "tutti-worker", serve, part))
            workers->threads = workers->started;
        else
            workers->started++;
    }
    const size_t wanted = tutti_min((size_t)workers->threads, count * unit / TUTTI_SMALLEST_PART);
    workers->job = job;
    workers->argument = argument;
    workers->count = count;
    workers->part_length = ((count - 1) / wanted / GRAIN + 1) * GRAIN;
    const int parts = (int)((count - 1) / workers->part_length + 1);
    workers->unfinished = parts;
    for (int i = parts - 1; i >= 0; i--)
        workers->parts[i].is_open = true;
    if (workers->sleepers && atomic_exchange(&workers->sleepers, 0))
        wake_all(workers);
    for (int i = 0; i < parts; i++)
        try_part(&workers->parts[i]);
    for (unsigned polls = 1; workers->unfinished; polls++)
        pause_briefly(polls);
}
