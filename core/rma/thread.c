/* The RMA thread, which lets puts land while the program makes no call. */
#include "core/rma/device.h"

#include "core/mem/allocation.h"
#include "core/util/backoff.h"
#include "plugins/common/descriptor.h"

#include <errno.h>

/* A kernel cannot wake the thread. While one is expected, the thread takes only naps of this length. */
#define NAP (20 * TUTTI_MICROSECOND)
#define NAPS_AFTER TUTTI_MILLISECOND

void tutti_rma_wake(struct tutti_rma *rma) {
    if (atomic_exchange(&rma->is_woken, true))
        return;
    pthread_mutex_lock(&rma->wake_lock);
    pthread_cond_signal(&rma->woken);
    pthread_mutex_unlock(&rma->wake_lock);
}

static void sleep_until_woken(struct tutti_rma *rma) {
    pthread_mutex_lock(&rma->wake_lock);
    while (!rma->is_woken)
        pthread_cond_wait(&rma->woken, &rma->wake_lock);
    pthread_mutex_unlock(&rma->wake_lock);
}

static bool may_get_work(const struct tutti_rma *rma) {
    const struct tutti_rma_device *device = rma->device;
    return !rma->is_abandoned && (!TAILQ_EMPTY(&rma->active) || (device && device->has_launched));
}

static void *serve(void *argument) {
    struct tutti_rma *rma = argument;
    const struct tutti_context *context = rma->backend.context;
    struct tutti_backoff backoff = {0};
    for (int64_t waited = 0;;) {
        const bool was_woken = rma->is_woken && atomic_exchange(&rma->is_woken, false);
        bool moved = false, polls = true;
        if (rma->is_stopped)
            return NULL;
        if (pthread_mutex_trylock(&rma->lock) == 0) { /* or else a call is doing the work */
            moved = tutti_rma_advance(rma);
            polls = may_get_work(rma);
            pthread_mutex_unlock(&rma->lock);
        }
        const struct tutti_rma_device *device = rma->device;
        if (moved || was_woken) {
            backoff = (struct tutti_backoff){0};
            waited = 0;
        } else if (!polls) {
            sleep_until_woken(rma);
        } else if (waited > NAPS_AFTER && device && device->is_expected && !context->oversubscribed) {
            tutti_sleep(NAP);
        } else {
            waited = tutti_backoff_wait(&backoff, true);
        }
    }
}

static ncclResult_t start(struct tutti_rma *rma) {
    const int nranks = rma->peers->oob->nranks;
    const size_t signals = tutti_signal_number(rma, nranks, 0, 0);
    if (signals >= UINT32_MAX)
        return TUTTI_FAIL(ncclInvalidArgument, "%d ranks cannot each have %d contexts of %d signals", nranks,
                          rma->contexts, rma->signals);
    if (!(rma->links = calloc((size_t)nranks, sizeof *rma->links)))
        return TUTTI_OUT_OF_MEMORY("one-sided calls");
    rma->board_bytes =
        sizeof *rma->board + (size_t)nranks * sizeof *rma->board->peers + signals * sizeof(struct tutti_signal);
    if (!(rma->board = tutti_memory_create("tutti-board", rma->board_bytes, &rma->board_fd)))
        return TUTTI_FAIL(ncclSystemError, "cannot make the shared memory for signals: %s", tutti_errno_text(errno));
    return tutti_thread_start(&rma->thread, "tutti-rma", serve, rma);
}

bool tutti_rma_start(struct tutti_rma *rma) {
    if (rma->is_started)
        return true;
    pthread_mutex_lock(&rma->wake_lock);
    if (!rma->is_started && !rma->is_stopped && !tutti_health_result(rma->health)) {
        const ncclResult_t result = start(rma);
        if (result)
            tutti_health_escalate(rma->health, result);
        rma->is_started = !result;
    }
    pthread_mutex_unlock(&rma->wake_lock);
    return rma->is_started;
}

bool tutti_rma_start_device(struct tutti_rma *rma) {
    struct tutti_rma_device *device = rma->device;
    if (device || !tutti_rma_start(rma))
        return device;
    const ncclResult_t result = rma->device_table->start(rma, &device);
    if (result)
        tutti_health_escalate(rma->health, result);
    else
        rma->device = device;
    return !result;
}

void tutti_rma_stop(struct tutti_rma *rma) {
    pthread_mutex_lock(&rma->wake_lock);
    rma->is_stopped = true;
    pthread_mutex_unlock(&rma->wake_lock);
    if (!rma->is_started)
        return;
    tutti_rma_wake(rma);
    pthread_join(rma->thread, NULL);
    while (rma->windows) /* a tree's root begins with its key */
        tutti_window_close(*(struct tutti_window **)rma->windows);
    TUTTI_FREE_ALL(&rma->deferred, node);
}

void tutti_rma_announce(struct tutti_rma *rma, int rank) {
    tutti_oob_post(rma->peers->oob, rank, TUTTI_PUTS_FOLLOW, NULL, 0);
}

static bool on_announcement(void *owner, struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_rma *rma = owner;
    if (tutti_rma_start(rma)) {
        rma->links[from->rank].is_announced = true;
        rma->has_announcements = true;
        tutti_rma_wake(rma);
    }
    return true;
}

const struct tutti_service tutti_rma_service = {
    .handlers = (const struct tutti_handler[]){{TUTTI_PUTS_FOLLOW, false, 0, on_announcement}, {0}}};
