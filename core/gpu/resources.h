/* Owns the memory and events that a communicator gets from the GPU runtime. Nothing is freed before the communicator
 * ends or is suspended, since freeing waits for the device, and a captured launch may still use the memory. The
 * functions that create an event or only try need the device to be current. */
#ifndef TUTTI_GPU_RESOURCES_H
#define TUTTI_GPU_RESOURCES_H

#include "core/gpu/runtime/device.h"
#include "core/mem/fd_socket.h"
#include "kernels/hip/memory.h"

enum tutti_resource_kind {
    TUTTI_PRIVATE_RESOURCE,  /* device memory that only this GPU's kernels use */
    TUTTI_COHERENT_RESOURCE, /* device memory that peers or a network device write */
    TUTTI_PINNED_RESOURCE,
    TUTTI_IMPORTED_RESOURCE,
};

/* What suspending does to memory. It lasts unless tutti_resources_set_fate says otherwise. */
enum tutti_fate {
    TUTTI_LASTS,
    TUTTI_MOVES,   /* its struct stays, and resuming gives it new memory of the same kind and size */
    TUTTI_OWN_END, /* these two are a connection's, which gets others at resuming */
    TUTTI_PEERS_END,
};

/* One allocation or mapping. Ranks of one process share it by its id, and the last one to release it frees it. */
struct tutti_gpu_memory {
    enum tutti_resource_kind kind;
    int device;
    void *pointer; /* as the runtime knows it. The host may dereference it only if it is pinned. */
    tutti_gpu_address address;
    tutti_gpu_address former_address; /* of memory that moves, until tutti_resources_end_moves; or 0 */
    size_t size;
    uint64_t id;
    int references;     /* under TUTTI_LOCK_MEMORY */
    bool may_be_in_use; /* by a plugin, so if it is pinned, its addresses stay reserved */
    uint64_t importer;  /* the name of the resources in another process that may have it mapped; or 0 */
};

/* Memory must not be freed while another process has it mapped, and the control connections end before the resources.
 * So resources that map others' memory listen on a Unix socket, whose closing says that they no longer do. */
struct tutti_resources {
    int device;
    TAILQ_HEAD(, tutti_resource) list;
    uint64_t name; /* of the socket; 0 until there is one */
    int listener;
    _Atomic uint64_t device_bytes[2]; /* that were allocated here: those that last, and the others */
};

ncclResult_t tutti_resources_create(int device, struct tutti_resources **created);
/* Creates the socket if need be, and returns its name. Returns 0 if that fails, and peers then do not wait. */
uint64_t tutti_resources_name(struct tutti_resources *resources);

/* Teardown calls these three in order. The first waits for all work on the device, and frees what no other process has
 * mapped. The second waits for those processes, and does not call the runtime. The third frees the rest. */
void tutti_resources_free_unshared(struct tutti_resources *resources);
void tutti_resources_await_importers(const struct tutti_resources *resources);
void tutti_resources_free(struct tutti_resources *resources);

/* New pinned memory is zeroed. Device memory is not: tutti_launch_add_setup initialises it. */
ncclResult_t tutti_resources_allocate(struct tutti_resources *resources, enum tutti_resource_kind kind, size_t size,
                                      struct tutti_gpu_memory **memory);
ncclResult_t tutti_resources_create_event(struct tutti_resources *resources, hipEvent_t *event);

/* These return null on failure, and report no error; tutti_runtime_refusal says why a runtime call failed. The second
 * takes ownership of the mapping even if it fails. */
struct tutti_gpu_memory *tutti_resources_try_coherent(struct tutti_resources *resources, size_t size);
struct tutti_gpu_memory *tutti_resources_try_pin(struct tutti_resources *resources, struct tutti_mapping mapping);
struct tutti_gpu_memory *tutti_resources_try_import(struct tutti_resources *resources, hipIpcMemHandle_t handle);
struct tutti_gpu_memory *tutti_resources_try_share(struct tutti_resources *resources, uint64_t id);
/* Keeps another rank's memory until this one's resources end too. Returns false if host memory ran out. */
bool tutti_resources_hold(struct tutti_resources *resources, struct tutti_gpu_memory *memory);

/* ---- Suspending ---- */

/* Call it once, soon after getting the memory. It does nothing for null, and returns `memory`. */
struct tutti_gpu_memory *tutti_resources_set_fate(struct tutti_resources *resources, struct tutti_gpu_memory *memory,
                                                  enum tutti_fate fate);
/* These two wait for all work on the device. The first lets go of the peers' ends. The second frees the rank's own,
 * which no peer may have mapped, and the memory that moves. */
void tutti_resources_detach(struct tutti_resources *resources);
void tutti_resources_release(struct tutti_resources *resources);
/* Allocates the memory that moves. The device must be current. */
ncclResult_t tutti_resources_restore(struct tutti_resources *resources);
/* Returns where an address from before the suspension is now. The second function forgets those addresses. */
tutti_gpu_address tutti_resources_relocate(const struct tutti_resources *resources, tutti_gpu_address address);
void tutti_resources_end_moves(struct tutti_resources *resources);

#endif
