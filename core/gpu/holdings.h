/* What a communicator has from the GPU runtime. It keeps everything to its end, since freeing waits for the device,
 * and since a captured launch may still use it. All of these are for a visit to the device. */
#ifndef TUTTI_GPU_HOLDINGS_H
#define TUTTI_GPU_HOLDINGS_H

#include "core/device/device.h"
#include "core/transport/inbox.h"
#include "kernels/hip/memory.h"

enum tutti_holding_kind {
    TUTTI_HELD_PRIVATE,  /* device memory that only this GPU's kernels use */
    TUTTI_HELD_COHERENT, /* device memory that peers or a network device write */
    TUTTI_HELD_PINNED,
    TUTTI_HELD_IMPORT,
};

/* Ranks of one process share it by its id, and the last one frees it. */
struct tutti_gpu_memory {
    enum tutti_holding_kind kind;
    int device;
    void *pointer; /* as the runtime knows it. Only the host may follow a pinned one. */
    tutti_gpu_address address;
    size_t size;
    uint64_t id;
    int references;    /* under TUTTI_LOCK_MEMORY */
    uint64_t importer; /* the name of the holdings in another process that may have it mapped; or 0 */
};

/* Memory must not be freed while another process has it mapped, and the control connections end before the holdings.
 * So holdings that map others' memory listen on a Unix socket, whose closing says that they no longer do. */
struct tutti_holdings {
    int device;
    struct tutti_holding *list;
    uint64_t name; /* of the socket; 0 until there is one */
    int listener;
};

ncclResult_t tutti_holdings_create(int device, struct tutti_holdings **created);
/* Makes the socket. 0 if that fails, and peers then do not wait. */
uint64_t tutti_holdings_name(struct tutti_holdings *holdings);

/* The end, in this order. The first waits for all work on the device, and frees what no other process has mapped. The
 * second waits for those processes, and does not call the runtime. */
void tutti_holdings_free_unshared(struct tutti_holdings *holdings);
void tutti_holdings_await_importers(const struct tutti_holdings *holdings);
void tutti_holdings_free(struct tutti_holdings *holdings);

/* Pinned memory is zeros. Device memory is not, until tutti_launch_add_setup. */
ncclResult_t tutti_holdings_allocate(struct tutti_holdings *holdings, enum tutti_holding_kind kind, size_t size,
                                     struct tutti_gpu_memory **memory);
ncclResult_t tutti_holdings_create_event(struct tutti_holdings *holdings, hipEvent_t *event);

/* These are tries, and give null and leave tutti_runtime_refusal. The second takes the mapping over in any case. */
struct tutti_gpu_memory *tutti_holdings_try_coherent(struct tutti_holdings *holdings, size_t size);
struct tutti_gpu_memory *tutti_holdings_try_pin(struct tutti_holdings *holdings, struct tutti_mapping mapping);
struct tutti_gpu_memory *tutti_holdings_try_import(struct tutti_holdings *holdings, hipIpcMemHandle_t handle);
struct tutti_gpu_memory *tutti_holdings_try_share(struct tutti_holdings *holdings, uint64_t id);

#endif
