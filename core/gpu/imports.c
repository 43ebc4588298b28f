#include "core/gpu/imports.h"

#include "core/gpu/runtime/vmm.h"

#include <search.h>

struct import {
    int rank;
    uint64_t id;
    size_t heard_bytes; /* that the notes so far were about */
    void *mapping;      /* of an IPC handle */
    struct tutti_vmm_reservation reservation;
    struct tutti_refusal refusal;
};

static int compare_imports(const void *first, const void *second) {
    const struct import *a = first, *b = second;
    return a->rank != b->rank ? a->rank - b->rank : (a->id > b->id) - (a->id < b->id);
}

static struct import *find(const struct tutti_imports *imports, int rank, uint64_t id) {
    struct import **found = tfind(&(struct import){.rank = rank, .id = id}, &imports->tree, compare_imports);
    return found ? *found : NULL;
}

static struct import *create(struct tutti_imports *imports, int rank, const struct tutti_ipc_note *note) {
    struct import *import = malloc(sizeof *import);
    if (import)
        *import = (struct import){rank, note->id, .reservation.size = note->total};
    if (import && tsearch(import, &imports->tree, compare_imports))
        return import;
    free(import);
    return NULL;
}

static void map(struct import *import, const struct tutti_ipc_note *note, int fd, int device) {
    void *mapping;
    if (note->action == TUTTI_IPC_IMPORT) {
        if (TUTTI_GPU_TRY(import_memory, &mapping, note->handle, tutti_runtime.import_flags))
            import->mapping = mapping;
        else
            import->refusal = tutti_runtime_refusal();
        return;
    }
    if (fd < 0)
        import->refusal =
            note->descriptor ? (struct tutti_refusal){"the peer could not receive its file descriptor"} : note->refusal;
    if (fd < 0 || !tutti_vmm_import(&import->reservation, note->offset, note->size, fd, device, &import->refusal))
        tutti_vmm_free(&import->reservation);
}

bool tutti_imports_add(struct tutti_imports *imports, int rank, const struct tutti_ipc_note *note, int fd,
                       struct tutti_ipc_note *answer) {
    struct import *import = find(imports, rank, note->id);
    *answer =
        (struct tutti_ipc_note){.action = TUTTI_IPC_ANSWER, .id = note->id, .refusal = {"the peer is out of memory"}};
    if (!import && !(import = create(imports, rank, note)))
        return true;
    if (!*import->refusal.text)
        map(import, note, fd, imports->device);
    if ((import->heard_bytes += note->size) < note->total)
        return false;
    answer->address = (uintptr_t)(import->mapping ? import->mapping : import->reservation.start);
    answer->refusal = import->refusal;
    if (answer->address)
        tutti_log(NCCL_LOG_INFO, "GPU %d reads a registered buffer of rank %d in place", imports->device, rank);
    return true;
}

static void unmap(void *argument) {
    struct import *import = argument;
    if (import->mapping)
        TUTTI_GPU_TRY(close_import, import->mapping);
    tutti_vmm_free(&import->reservation);
    free(import);
}

void tutti_imports_remove(struct tutti_imports *imports, int rank, uint64_t id) {
    struct import *import = find(imports, rank, id);
    if (!import)
        return;
    tdelete(import, &imports->tree, compare_imports);
    unmap(import);
}

void tutti_imports_clear(struct tutti_imports *imports) {
    tdestroy(imports->tree, unmap);
    imports->tree = NULL;
}
