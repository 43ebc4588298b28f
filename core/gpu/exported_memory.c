#include "core/gpu/gpu.h"

#include "core/gpu/runtime/vmm.h"
#include "core/util/backoff.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <search.h>

struct tutti_importer {
    SLIST_ENTRY(tutti_importer) node;
    int rank;
    bool has_answered;
    tutti_gpu_address base; /* at the peer */
};

static int compare_ids(const void *first, const void *second) {
    const struct tutti_export *a = first, *b = second;
    return (a->id > b->id) - (a->id < b->id);
}

/* Only a program that has registered the buffer expects it to be read in place. */
static void report_copy(const struct tutti_export *export, const struct tutti_refusal *refusal) {
    if (export->is_registered)
        tutti_warn_once("a registered GPU buffer is copied after all, since peers cannot read it in place: %.*s",
                        (int)sizeof refusal->text, refusal->text);
    tutti_log(NCCL_LOG_INFO, "the GPU buffer at %p is copied: %.*s", (void *)export->base, (int)sizeof refusal->text,
              refusal->text);
}

/* ---- Making an export ---- */

/* Extends the export, which is one allocation so far, to the end of the range. */
static void cover_vmm(struct tutti_export *export, const char *end) {
    tutti_fd_close(tutti_vmm_export(export->base, &export->refusal));
    while (!*export->refusal.text && export->base + export->size < end) {
        void *next = export->base + export->size, *base = NULL;
        size_t size = 0;
        if (!TUTTI_GPU_TRY(get_range, &base, &size, next) || base != next || !size)
            export->refusal = (struct tutti_refusal){"a part of it is not mapped"};
        export->size += size;
    }
}

static void cover(struct tutti_export *export, char *start, size_t size) {
    const struct tutti_pointer found = tutti_runtime.vendor->describe_pointer(start);
    void *base = NULL;
    if (found.kind != TUTTI_DEVICE_MEMORY || found.device != export->gpu->device.index) {
        export->refusal = (struct tutti_refusal){"it is not in this GPU's own memory"};
        return;
    }
    const bool is_known = TUTTI_GPU_TRY(get_range, &base, &export->size, start);
    export->base = base;
    if (is_known && (export->is_vmm = tutti_is_vmm(base)))
        cover_vmm(export, start + size);
    else if (!is_known || !TUTTI_GPU_TRY(export_memory, &export->ipc, base))
        export->refusal = tutti_runtime_refusal();
    else if (size > export->size - (size_t)(start - export->base))
        export->refusal = (struct tutti_refusal){"it spans several allocations"};
}

struct tutti_export *tutti_export_create(struct tutti_gpu *gpu, tutti_gpu_address start, size_t size,
                                         bool is_registered) {
    struct tutti_export_table *table = &gpu->exports.table;
    struct tutti_export *export = malloc(sizeof *export);
    char *pointer = (char *)start; /* NOLINT(performance-no-int-to-ptr): the runtime takes pointers */
    if (!export)
        return NULL;
    *export = (struct tutti_export){.gpu = gpu, .is_registered = is_registered, .users = 1};
    cover(export, pointer, size);
    if (*export->refusal.text) {
        export->base = pointer;
        export->size = size;
    }
    pthread_mutex_lock(&table->lock);
    export->id = ++table->last_id;
    const bool is_listed = tsearch(export, &table->by_id, compare_ids);
    pthread_mutex_unlock(&table->lock);
    if (is_listed)
        return export;
    free(export);
    return NULL;
}

/* ---- Asking peers ---- */

static void post(const struct tutti_export *export, int rank, const struct tutti_ipc_note *note) {
    tutti_oob_post(export->gpu->peers->oob, rank, TUTTI_GPU_IPC, note, sizeof *note);
}

/* Sends the descriptor of the allocation at note->offset, and completes the note. Returns an errno value. */
static int pass_descriptor(const struct tutti_export *export, int rank, struct tutti_ipc_note *note) {
    const struct tutti_oob *oob = export->gpu->peers->oob;
    char *start = export->base + note->offset;
    void *base = NULL;
    size_t size = 0;
    if (!TUTTI_GPU_TRY(get_range, &base, &size, start) || base != start || size > note->total - note->offset) {
        note->refusal = (struct tutti_refusal){"its mapping has changed"};
        return EINVAL;
    }
    const int fd = tutti_vmm_export(start, &note->refusal);
    if (fd < 0)
        return EINVAL;
    note->size = size;
    note->descriptor = ++export->gpu->exports.table.last_descriptor;
    int error = tutti_fd_socket_post_retrying(&oob->peer_infos[rank], rank, tutti_name_descriptor(oob->rank, note), fd);
    tutti_fd_close(fd);
    if (error)
        snprintf(note->refusal.text, sizeof note->refusal.text, "its descriptor cannot pass the peer's Unix socket: %s",
                 tutti_errno_text(error));
    return error;
}

/* After a failure, one note stands for all that is left, so that the peer still answers. */
static void offer_vmm(const struct tutti_export *export, int rank, struct tutti_ipc_note *note) {
    struct tutti_export_table *table = &export->gpu->exports.table;
    for (; note->offset < note->total; note->offset += note->size) {
        const int error = pass_descriptor(export, rank, note);
        if (error) {
            note->descriptor = 0;
            note->size = note->total - note->offset;
            pthread_mutex_lock(&table->lock);
            table->is_late[rank] |= error == EAGAIN;
            pthread_mutex_unlock(&table->lock);
        }
        post(export, rank, note);
    }
}

static struct tutti_importer *find_importer(const struct tutti_export *export, int rank) {
    struct tutti_importer *importer = SLIST_FIRST(&export->importers);
    while (importer && importer->rank != rank)
        importer = SLIST_NEXT(importer, node);
    return importer;
}

/* Returns true if the peer is to be asked now. */
static bool add_importer(struct tutti_export *export, int rank) {
    struct tutti_export_table *table = &export->gpu->exports.table;
    struct tutti_importer *importer = NULL;
    pthread_mutex_lock(&table->lock);
    if (!table->is_late)
        table->is_late = calloc((size_t) export->gpu->peers->oob->nranks, sizeof *table->is_late);
    if (table->is_late && !table->is_late[rank] && !find_importer(export, rank) &&
        (importer = calloc(1, sizeof *importer))) {
        importer->rank = rank;
        SLIST_INSERT_HEAD(&export->importers, importer, node);
    }
    pthread_mutex_unlock(&table->lock);
    return importer;
}

bool tutti_export_needs_mapping(const struct tutti_export *export, int rank) {
    return export->is_vmm || !tutti_in_same_process(export->gpu, rank);
}

void tutti_export_offer(struct tutti_export *export, int rank) {
    if (*export->refusal.text || !tutti_export_needs_mapping(export, rank) || !add_importer(export, rank))
        return;
    struct tutti_ipc_note note = {export->is_vmm ? TUTTI_IPC_IMPORT_VMM : TUTTI_IPC_IMPORT, export->id,
                                  .total = export->size, .size = export->size, .handle = export->ipc};
    if (export->is_vmm)
        offer_vmm(export, rank, &note);
    else
        post(export, rank, &note);
}

void tutti_export_table_take_answer(struct tutti_export_table *table, int rank, const struct tutti_ipc_note *answer) {
    pthread_mutex_lock(&table->lock);
    struct tutti_export **export = tfind(&(struct tutti_export){.id = answer->id}, &table->by_id, compare_ids);
    struct tutti_importer *importer = export ? find_importer(*export, rank) : NULL;
    if (table->is_late)
        table->is_late[rank] = false;
    if (importer) {
        importer->has_answered = true;
        importer->base = answer->address;
        if (!answer->address)
            report_copy(*export, &answer->refusal);
    }
    pthread_mutex_unlock(&table->lock);
}

enum state { AWAITED, ANSWERED, LATE };

static enum state check_answer(const struct tutti_export *export, int rank, int64_t due, tutti_gpu_address *base) {
    struct tutti_export_table *table = &export->gpu->exports.table;
    pthread_mutex_lock(&table->lock);
    const struct tutti_importer *importer = find_importer(export, rank);
    enum state state = importer && importer->has_answered ? ANSWERED : LATE;
    if (importer && state == LATE && due && !(table->is_late[rank] |= tutti_now() >= due))
        state = AWAITED;
    *base = importer ? importer->base : 0;
    pthread_mutex_unlock(&table->lock);
    return state;
}

/* Peer access does not cover memory that has no handle, such as a pool's, so a refusal holds within a process too. */
tutti_gpu_address tutti_export_locate(struct tutti_export *export, int rank, int64_t due) {
    struct tutti_backoff backoff = {0};
    tutti_gpu_address base;
    enum state state;
    if (*export->refusal.text) {
        if (!export->is_reported)
            report_copy(export, &export->refusal);
        export->is_reported = true;
        return 0;
    }
    if (!tutti_export_needs_mapping(export, rank))
        return (uintptr_t) export->base;
    while ((state = check_answer(export, rank, due, &base)) == AWAITED && !tutti_health_result(export->gpu->health))
        tutti_backoff_wait(&backoff, true);
    if (state == LATE && due)
        report_copy(export, &(struct tutti_refusal){"a peer had not mapped it by the time that the call was captured"});
    return base;
}

/* ---- Ending an export ---- */

static void end(struct tutti_export *export, bool tells_peers) {
    tdelete(export, &export->gpu->exports.table.by_id, compare_ids);
    for (struct tutti_importer *importer; (importer = SLIST_FIRST(&export->importers)); free(importer)) {
        SLIST_REMOVE_HEAD(&export->importers, node);
        if (tells_peers)
            post(export, importer->rank, &(struct tutti_ipc_note){TUTTI_IPC_UNMAP, .id = export->id});
    }
    free(export);
}

/* Unmapping VMM memory does not wait for a kernel that reads it. A sender's kernel finishes only after its readers. */
static bool try_to_end(struct tutti_export *export) {
    const struct tutti_gpu *gpu = export->gpu;
    const bool is_started = gpu->started;
    if (is_started && tutti_gpu_load(&gpu->kernel.status->finished) < export->last_ticket)
        return false;
    end(export, is_started);
    return true;
}

void tutti_export_release(struct tutti_export *export) {
    struct tutti_export_table *table = &export->gpu->exports.table;
    if (--export->users)
        return;
    pthread_mutex_lock(&table->lock);
    if (!try_to_end(export))
        SLIST_INSERT_HEAD(&table->unused, export, node);
    pthread_mutex_unlock(&table->lock);
}

void tutti_export_table_collect(struct tutti_gpu *gpu) {
    struct tutti_export_table *table = &gpu->exports.table;
    pthread_mutex_lock(&table->lock);
    for (struct tutti_export **link = &SLIST_FIRST(&table->unused); *link;) {
        struct tutti_export *next = SLIST_NEXT(*link, node);
        if (try_to_end(*link))
            *link = next;
        else
            link = &SLIST_NEXT(*link, node);
    }
    pthread_mutex_unlock(&table->lock);
}

void tutti_export_table_stop(struct tutti_gpu *gpu) {
    struct tutti_export_table *table = &gpu->exports.table;
    tutti_export_table_collect(gpu);
    pthread_mutex_lock(&table->lock);
    free(table->is_late);
    table->is_late = NULL;
    pthread_mutex_unlock(&table->lock);
}
