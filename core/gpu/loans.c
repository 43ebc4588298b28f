#include "core/gpu/loans.h"

#include "core/gpu/porter.h"
#include "core/util/backoff.h"
#include "core/util/system.h"

#include <search.h>
#include <stdlib.h>

#define WAIT_IN_CAPTURE (250 * TUTTI_MILLISECOND)

struct borrower {
    struct borrower *next;
    int rank;
    bool answered;
    tutti_gpu_address base;
};

struct tutti_export {
    struct tutti_range_node range;
    uint64_t key, id;
    tutti_gpu_address base; /* of its allocation, which is what peers map */
    bool captured;
    hipIpcMemHandle_t handle;
    struct tutti_refusal refusal; /* why there is no handle */
    struct borrower *borrowers;
};

static int compare_keys(const void *first, const void *second) {
    const struct tutti_export *a = first, *b = second;
    return (a->key > b->key) - (a->key < b->key);
}

static struct tutti_export *find_export(const struct tutti_gpu *gpu, uint64_t key) {
    struct tutti_export **found = tfind(&(struct tutti_export){.key = key}, &gpu->exports_by_key, compare_keys);
    return found ? *found : NULL;
}

static void warn_of_copy(const struct tutti_refusal *refusal) {
    tutti_warn_once("a registered GPU buffer is copied after all, since peers cannot read it in place: %.*s",
                    (int)sizeof refusal->text, refusal->text);
}

ncclResult_t tutti_loans_add(struct tutti_gpu *gpu, const void *key, void *start, size_t size) {
    static _Atomic uint64_t last_id;
    struct tutti_pointer found = tutti_runtime.vendor->describe_pointer(start);
    struct tutti_visit visit;
    void *base = NULL;
    size_t whole = 0;
    if (found.kind != TUTTI_DEVICE_MEMORY || found.device != gpu->device.index)
        return ncclSuccess;
    struct tutti_export *export = malloc(sizeof *export);
    ncclResult_t result = export ? tutti_device_enter(found.device, &visit) : TUTTI_OUT_OF_MEMORY("a registration");
    if (result) {
        free(export);
        return result;
    }
    *export = (struct tutti_export){.key = (uintptr_t)key, .id = ++last_id};
    if (!TUTTI_GPU_TRY(get_range, &base, &whole, start) || !TUTTI_GPU_TRY(export_memory, &export->handle, base))
        export->refusal = tutti_runtime_refusal();
    else if (size > whole - ((uintptr_t)start - (uintptr_t)base))
        export->refusal = (struct tutti_refusal){"it spans several allocations"};
    export->base = (uintptr_t)base;
    tutti_device_leave(&visit);
    pthread_mutex_lock(&gpu->lock);
    bool listed = tsearch(export, &gpu->exports_by_key, compare_keys);
    if (listed)
        tutti_range_tree_add(&gpu->exports, &export->range, start, size);
    pthread_mutex_unlock(&gpu->lock);
    if (!listed)
        free(export);
    return listed ? ncclSuccess : TUTTI_OUT_OF_MEMORY("a registration");
}

static void free_export(void *argument) {
    struct tutti_export *export = argument;
    for (struct borrower *borrower; (borrower = export->borrowers); free(borrower))
        export->borrowers = borrower->next;
    free(export);
}

void tutti_loans_remove(struct tutti_gpu *gpu, const void *key) {
    pthread_mutex_lock(&gpu->lock);
    struct tutti_export *export = find_export(gpu, (uintptr_t)key);
    if (export) {
        struct tutti_loan_note note = {.action = TUTTI_LOAN_RECALL, .id = export->id};
        for (const struct borrower *borrower = export->borrowers; borrower && !export->captured;
             borrower = borrower->next)
            tutti_mesh_post(gpu->peers->mesh, borrower->rank, TUTTI_GPU_LOAN, &note, sizeof note);
        tdelete(export, &gpu->exports_by_key, compare_keys);
        tutti_range_tree_remove(&gpu->exports, &export->range);
        free_export(export);
    }
    pthread_mutex_unlock(&gpu->lock);
}

void tutti_loans_free(struct tutti_gpu *gpu) {
    tdestroy(gpu->exports_by_key, free_export);
}

static struct borrower *find_borrower(const struct tutti_export *export, int rank) {
    struct borrower *borrower = export->borrowers;
    while (borrower && borrower->rank != rank)
        borrower = borrower->next;
    return borrower;
}

static struct borrower *offer(struct tutti_gpu *gpu, struct tutti_export *export, int rank) {
    struct borrower *borrower = malloc(sizeof *borrower);
    struct tutti_loan_note note = {
        .action = TUTTI_LOAN_OFFER, .key = export->key, .id = export->id, .handle = export->handle};
    if (!borrower)
        return NULL;
    *borrower = (struct borrower){.next = export->borrowers, .rank = rank};
    export->borrowers = borrower;
    tutti_mesh_post(gpu->peers->mesh, rank, TUTTI_GPU_LOAN, &note, sizeof note);
    return borrower;
}

/* Under the lock. False while the peer has yet to answer. */
static bool look_up(struct tutti_gpu *gpu, int rank, tutti_gpu_address start, size_t size, bool captured,
                    tutti_gpu_address *loan) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
    struct tutti_export *export = (struct tutti_export *)tutti_range_tree_find(&gpu->exports, (void *)start, size);
    if (!export)
        return true;
    /* Peer access does not cover the memory that has no handle, such as a pool's. */
    if (*export->refusal.text) {
        warn_of_copy(&export->refusal);
        return true;
    }
    if (tutti_in_same_process(gpu->peers->mesh, rank)) {
        *loan = start;
        return true;
    }
    struct borrower *borrower = find_borrower(export, rank);
    if (!borrower && !(borrower = offer(gpu, export, rank)))
        return true;
    if (borrower->base) {
        *loan = borrower->base + (start - export->base);
        export->captured |= captured;
    }
    return borrower->answered;
}

void tutti_loans_begin_capture(struct tutti_gpu *gpu) {
    gpu->loans_due = tutti_now() + WAIT_IN_CAPTURE;
}

tutti_gpu_address tutti_loans_find(struct tutti_gpu *gpu, const struct tutti_gpu_connection *conn,
                                   tutti_gpu_address start, size_t size, bool captured) {
    struct tutti_backoff backoff = {0};
    tutti_gpu_address loan = 0;
    if (!conn->may_lend || size <= TUTTI_GPU_SMALL_BYTES || start % TUTTI_GPU_VECTOR_BYTES)
        return 0;
    for (;; tutti_backoff_wait(&backoff, true)) {
        pthread_mutex_lock(&gpu->lock);
        bool known = look_up(gpu, conn->peer->rank, start, size, captured, &loan);
        pthread_mutex_unlock(&gpu->lock);
        if (known || !captured || tutti_health_result(gpu->health))
            return loan;
        if (tutti_now() >= gpu->loans_due) {
            warn_of_copy(&(struct tutti_refusal){"a peer had not mapped it by the time that the call was captured"});
            return 0;
        }
    }
}

bool tutti_loans_on_note(struct tutti_gpu *gpu, int from, const struct tutti_loan_note *note) {
    pthread_mutex_lock(&gpu->lock);
    const struct tutti_export *export = note->action == TUTTI_LOAN_ANSWER ? find_export(gpu, note->key) : NULL;
    struct borrower *borrower = export && export->id == note->id ? find_borrower(export, from) : NULL;
    if (borrower) {
        borrower->base = note->address;
        borrower->answered = true;
    }
    if (borrower && !note->address)
        warn_of_copy(&note->refusal);
    if (note->action != TUTTI_LOAN_ANSWER && gpu->porter)
        tutti_porter_add(gpu->porter, from, note);
    pthread_mutex_unlock(&gpu->lock);
    return note->action <= TUTTI_LOAN_RECALL;
}
