/* A rank's mappings of its peers' buffers. They belong to the IPC thread, whose device must be current.
 *
 * An exporter asks for a mapping with a note, or for VMM memory with a note for each physical allocation. The importer
 * answers once all of them have come. Whatever the answer, it keeps a record until the exporter says to unmap. */
#ifndef TUTTI_GPU_IMPORTS_H
#define TUTTI_GPU_IMPORTS_H

#include "core/gpu/runtime/runtime.h"
#include "core/mem/fd_socket.h"
#include "kernels/hip/memory.h"

enum tutti_ipc_action { TUTTI_IPC_IMPORT, TUTTI_IPC_IMPORT_VMM, TUTTI_IPC_UNMAP, TUTTI_IPC_ANSWER };

struct tutti_ipc_note {
    uint64_t action;
    uint64_t id;                  /* of the export. The exporter never uses it again. */
    uint64_t total, offset, size; /* the export's size, and the part that this note is about */
    uint64_t descriptor;          /* the number of that part's VMM descriptor, or 0 if the exporter has failed */
    tutti_gpu_address address;    /* in an answer: where the export is mapped, or 0 */
    hipIpcMemHandle_t handle;     /* of memory other than VMM */
    struct tutti_refusal refusal; /* why there is no descriptor, or no address */
};

static inline struct tutti_fd_name tutti_name_descriptor(int exporter, const struct tutti_ipc_note *note) {
    return (struct tutti_fd_name){exporter, TUTTI_FD_UNMAPPED, .block = note->descriptor};
}

/* It starts as zeros, apart from `device`. */
struct tutti_imports {
    int device;
    void *tree;
};

/* `fd` is the note's descriptor or -1, and the caller keeps it. Returns true if *answer is to be sent. */
bool tutti_imports_add(struct tutti_imports *imports, int rank, const struct tutti_ipc_note *note, int fd,
                       struct tutti_ipc_note *answer);
void tutti_imports_remove(struct tutti_imports *imports, int rank, uint64_t id);
/* No kernel may still read the mappings. */
void tutti_imports_clear(struct tutti_imports *imports);

#endif
