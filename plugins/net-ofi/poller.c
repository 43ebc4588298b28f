#include "plugins/net-ofi/poller.h"

#include "plugins/common/thread.h"
#include "plugins/net-ofi/closing.h"

#include <time.h>

enum { IDLE_POLL_NANOSECONDS = 2000000, SECOND = 1000000000 };

static struct poller {
    pthread_mutex_t membership; /* held through an addition or a removal, and so through the thread's start or end */
    pthread_mutex_t lock;       /* of the list, which the thread holds except while it sleeps */
    pthread_cond_t emptied;
    struct ofi_endpoint *endpoints;
    pthread_t thread;
} poller;
static pthread_once_t once = PTHREAD_ONCE_INIT;

/* A forked child has no thread, and must leave its parent's endpoints alone. */
static void reset(void) {
    poller = (struct poller){.membership = PTHREAD_MUTEX_INITIALIZER,
                             .lock = PTHREAD_MUTEX_INITIALIZER,
                             .emptied = PTHREAD_COND_INITIALIZER};
}

static void prepare(void) {
    reset();
    pthread_atfork(NULL, NULL, reset);
}

/* An endpoint that is locked is in a call, and must not hold up the others. */
static void poll_if_idle(struct ofi_endpoint *endpoint) {
    if (!endpoint->polled && pthread_mutex_trylock(&endpoint->lock) == 0) {
        ofi_endpoint_poll(endpoint);
        ofi_closing_advance(endpoint);
        pthread_mutex_unlock(&endpoint->lock);
    }
    endpoint->polled = false;
}

static void *run(void *unused) {
    pthread_mutex_lock(&poller.lock);
    while (poller.endpoints) {
        for (struct ofi_endpoint *endpoint = poller.endpoints; endpoint; endpoint = endpoint->next_polled)
            poll_if_idle(endpoint);
        struct timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        long nanoseconds = time.tv_nsec + IDLE_POLL_NANOSECONDS;
        time = (struct timespec){time.tv_sec + nanoseconds / SECOND, nanoseconds % SECOND};
        pthread_cond_clockwait(&poller.emptied, &poller.lock, CLOCK_MONOTONIC, &time);
    }
    pthread_mutex_unlock(&poller.lock);
    return NULL;
}

int ofi_poller_add(struct ofi_endpoint *endpoint) {
    pthread_once(&once, prepare);
    pthread_mutex_lock(&poller.membership);
    pthread_mutex_lock(&poller.lock);
    int error = poller.endpoints ? 0 : tutti_plugin_thread_start(&poller.thread, "tutti-ofi-poll", run);
    if (!error) {
        endpoint->next_polled = poller.endpoints;
        poller.endpoints = endpoint;
    }
    pthread_mutex_unlock(&poller.lock);
    pthread_mutex_unlock(&poller.membership);
    return error;
}

void ofi_poller_remove(struct ofi_endpoint *endpoint) {
    pthread_once(&once, prepare);
    pthread_mutex_lock(&poller.membership);
    pthread_mutex_lock(&poller.lock);
    struct ofi_endpoint **link = &poller.endpoints;
    while (*link && *link != endpoint)
        link = &(*link)->next_polled;
    bool was_last = *link && !poller.endpoints->next_polled;
    if (*link)
        *link = endpoint->next_polled;
    pthread_mutex_unlock(&poller.lock);
    if (was_last) {
        pthread_cond_signal(&poller.emptied);
        pthread_join(poller.thread, NULL);
    }
    pthread_mutex_unlock(&poller.membership);
}
