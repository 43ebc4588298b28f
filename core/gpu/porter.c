#include "core/gpu/porter.h"

#include "core/util/backoff.h"
#include "core/util/system.h"

#include <search.h>
#include <stdlib.h>

#define WAIT_FOR_END (250 * TUTTI_MILLISECOND)
#define WAIT_FOR_PEERS (50 * TUTTI_MILLISECOND)
#define WAIT_AT_EXIT (2 * TUTTI_SECOND)

/* An offer that has been mapped stays as the record of that. */
struct chore {
    struct chore *next;
    int rank;
    struct tutti_loan_note note;
    void *mapping;
};

struct tutti_porter {
    struct tutti_holdings *holdings;
    void *mapped; /* a search tree of chores; the thread's own */
    atomic_bool awaits_peers;
    pthread_t thread;
    atomic_int owners;    /* the thread, and the communicator */
    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    struct tutti_mesh *mesh;
    struct chore *chores, **chores_end;
    bool dismissed;
};

static atomic_int serving_dismissed; /* and calling the runtime */
static atomic_bool exiting;

static int compare_loans(const void *first, const void *second) {
    const struct chore *a = first, *b = second;
    return a->rank != b->rank ? a->rank - b->rank : (a->note.id > b->note.id) - (a->note.id < b->note.id);
}

static void unmap(void *argument) {
    struct chore *loan = argument;
    TUTTI_GPU_TRY(close_import, loan->mapping);
    free(loan);
}

static void recall(struct tutti_porter *porter, struct chore *chore) {
    struct chore **found = tfind(chore, &porter->mapped, compare_loans), *loan = found ? *found : NULL;
    if (loan) {
        tdelete(loan, &porter->mapped, compare_loans);
        unmap(loan);
    }
    free(chore);
}

static void map(struct tutti_porter *porter, struct chore *chore) {
    bool works = TUTTI_GPU_TRY(import_memory, &chore->mapping, chore->note.handle, tutti_runtime.import_flags);
    struct tutti_loan_note answer = {.action = TUTTI_LOAN_ANSWER, .key = chore->note.key, .id = chore->note.id};
    if (!works) {
        answer.refusal = tutti_runtime_refusal();
    } else if (tsearch(chore, &porter->mapped, compare_loans)) {
        answer.address = (uintptr_t)chore->mapping;
    } else {
        TUTTI_GPU_TRY(close_import, chore->mapping);
        answer.refusal = (struct tutti_refusal){"the peer is out of memory"};
    }
    pthread_mutex_lock(&porter->lock);
    if (porter->mesh)
        tutti_mesh_post(porter->mesh, chore->rank, TUTTI_GPU_LOAN, &answer, sizeof answer);
    pthread_mutex_unlock(&porter->lock);
    if (!answer.address) {
        free(chore);
        return;
    }
    tutti_log(NCCL_LOG_INFO, "GPU %d reads a registered buffer of rank %d in place", porter->holdings->device,
              chore->rank);
}

/* Null once there will be no more. */
static struct chore *take_chore(struct tutti_porter *porter) {
    pthread_mutex_lock(&porter->lock);
    while (!porter->chores && !porter->dismissed)
        pthread_cond_wait(&porter->changed, &porter->lock);
    struct chore *chore = porter->chores;
    if (chore && !(porter->chores = chore->next))
        porter->chores_end = &porter->chores;
    pthread_mutex_unlock(&porter->lock);
    return chore;
}

static void disown(struct tutti_porter *porter) {
    if (atomic_fetch_sub(&porter->owners, 1) == 1)
        free(porter);
}

/* Peers may keep their communicators for any time, which must not hold up this process's exit. */
static void free_exported_memory(struct tutti_porter *porter) {
    porter->awaits_peers = true;
    serving_dismissed--;
    tutti_holdings_await_importers(porter->holdings);
    porter->awaits_peers = false;
    serving_dismissed++;
    if (exiting) { /* the runtime may be gone */
        serving_dismissed--;
        for (;;)
            tutti_sleep(TUTTI_SECOND);
    }
    tutti_holdings_free(porter->holdings);
}

static void *serve(void *argument) {
    struct tutti_porter *porter = argument;
    struct tutti_visit visit;
    bool entered = !tutti_device_enter(porter->holdings->device, &visit);
    for (struct chore *chore; (chore = take_chore(porter));) {
        if (entered)
            (chore->note.action == TUTTI_LOAN_OFFER ? map : recall)(porter, chore);
        else
            free(chore);
    }
    tutti_holdings_free_unshared(porter->holdings);
    tdestroy(porter->mapped, unmap);
    if (entered)
        tutti_device_leave(&visit);
    free_exported_memory(porter);
    serving_dismissed--;
    disown(porter);
    return NULL;
}

ncclResult_t tutti_porter_start(struct tutti_mesh *mesh, struct tutti_holdings *holdings,
                                struct tutti_porter **started) {
    struct tutti_porter *porter = malloc(sizeof *porter);
    if (!porter)
        return TUTTI_OUT_OF_MEMORY("the porter");
    *porter = (struct tutti_porter){.holdings = holdings,
                                    .owners = 2,
                                    .lock = PTHREAD_MUTEX_INITIALIZER,
                                    .changed = PTHREAD_COND_INITIALIZER,
                                    .mesh = mesh,
                                    .chores_end = &porter->chores};
    ncclResult_t result = tutti_thread_start(&porter->thread, "tutti-porter", serve, porter);
    if (result)
        free(porter);
    else
        *started = porter;
    return result;
}

/* If memory runs out, an offer goes unanswered and a mapping stays to the end, neither of which is a failure. */
void tutti_porter_add(struct tutti_porter *porter, int from, const struct tutti_loan_note *note) {
    struct chore *chore = malloc(sizeof *chore);
    if (!chore)
        return;
    *chore = (struct chore){.rank = from, .note = *note};
    pthread_mutex_lock(&porter->lock);
    *porter->chores_end = chore;
    porter->chores_end = &chore->next;
    pthread_cond_signal(&porter->changed);
    pthread_mutex_unlock(&porter->lock);
}

void tutti_porter_silence(struct tutti_porter *porter) {
    pthread_mutex_lock(&porter->lock);
    porter->mesh = NULL;
    pthread_mutex_unlock(&porter->lock);
}

/* It is registered after the runtime's own handlers, and so runs before they take the runtime from under a porter. */
static void await_porters(void) {
    struct tutti_backoff backoff = {0};
    exiting = true;
    while (serving_dismissed && tutti_runtime.fork_depth == tutti_fork_depth &&
           tutti_backoff_wait(&backoff, true) < WAIT_AT_EXIT) {
    }
}

void tutti_porter_dismiss(struct tutti_porter *porter) {
    static atomic_bool registered;
    struct tutti_backoff backoff = {0};
    serving_dismissed++;
    pthread_mutex_lock(&porter->lock);
    porter->dismissed = true;
    pthread_cond_signal(&porter->changed);
    pthread_mutex_unlock(&porter->lock);
    while (porter->owners > 1 &&
           tutti_backoff_wait(&backoff, true) < (porter->awaits_peers ? WAIT_FOR_PEERS : WAIT_FOR_END)) {
    }
    if (porter->owners > 1) {
        tutti_log(NCCL_LOG_INFO,
                  "the GPU is busy, or peers have its memory mapped, so that is freed in the background");
        pthread_detach(porter->thread);
        if (!atomic_exchange(&registered, true))
            atexit(await_porters);
    } else {
        pthread_join(porter->thread, NULL);
    }
    disown(porter);
}
