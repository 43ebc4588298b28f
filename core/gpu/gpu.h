/* A communicator's GPU side. It costs nothing until the first call with GPU buffers starts it.
 *
 * The thread that runs calls opens connections and launches kernels. The proxy thread serves the network and listens to
 * the kernels, and never calls the runtime. The IPC thread thread makes the calls that can wait for the whole device.
 */
#ifndef TUTTI_GPU_GPU_H
#define TUTTI_GPU_GPU_H

#include "core/gpu/resources.h"
#include "core/run/executor.h"
#include "core/util/range_tree.h"

/* Numbers of calls: those of the work in hand, if it has any, or else the last that was submitted. */
struct tutti_span {
    uint32_t first, last;
    bool in_hand;
};

/* Another rank of the communicator in this process, on the same GPU. */
struct tutti_colocated_rank {
    int rank;
    struct tutti_span messages[2]; /* received, then sent */
};

struct tutti_bytes_list {
    char *data;
    size_t size, capacity;
};

/* Where a rank's work records are in a program. A block of messages is a work record of its own. */
struct tutti_gpu_layout {
    uint32_t collectives, channels;
    bool must_meet; /* all its channels need to run at once */
    uint32_t messages, message_blocks, message_stride;
};

enum { TUTTI_DEFAULT_BLOCKS = 32 };

struct tutti_gpu {
    struct tutti_peers *peers;
    struct tutti_health *health;
    struct tutti_device device;
    int most_blocks;
    bool direct_network; /* the network devices may be given GPU memory */
    bool has_dma_buf;

    /* Fixed once it has started. All ranks have the same channels and slot size. */
    atomic_bool started;
    uint32_t channels, slot_bytes, threads, width;
    hipFunction_t kernel;
    tutti_gpu_address state, status_address;
    _Atomic uint64_t *stop, *finished, *gave_up, *release, *relayed;
    struct tutti_resources *resources;
    struct tutti_plan_cache plans;

    /* For the thread that runs calls; or, while the rank is pending, for a sibling's that holds the lock. */
    struct tutti_gpu *next_in_submission, *next_in_joint;
    bool in_submission;
    bool networked;      /* a connection for collectives is proxied */
    int64_t imports_due; /* how long the call that is being captured waits for peers to map its buffers */
    struct tutti_operation *operations, **operations_end;
    struct tutti_gpu_connection *opening;
    bool launched;
    struct tutti_gpu_memory *workspace, *overlap_copy;
    struct tutti_bytes_list program, notes;
    struct tutti_gpu_layout layout;
    struct tutti_launch_order *order;
    _Atomic uint64_t tickets; /* given to launches outside graphs */
    bool last_call_on_gpu;

    /* Under TUTTI_LOCK_COLOCATED. */
    struct tutti_colocated_rank *colocated;
    int colocated_count;
    struct tutti_span collectives;
    bool pending, may_join;
    pthread_t caller; /* that last announced work */
    int64_t waits_until;
    struct tutti_secret comm_key; /* the same on all ranks of the communicator */

    pthread_mutex_t lock;                        /* of the next four, and of each peer's connections */
    struct tutti_gpu_connection *gpu_conns;      /* all */
    struct tutti_range_tree exports;             /* registered buffers */
    void *exports_by_key;                        /* a search tree */
    struct tutti_ipc_thread *ipc_thread;         /* null until it has started */
    struct tutti_gpu_connection *_Atomic opened; /* for the proxy */
    struct tutti_proxy *proxy;
};

/* Gives null if there is no GPU. `device` is -1 for the current one, and `most_blocks` 0 for the setting. */
ncclResult_t tutti_gpu_create(struct tutti_peers *peers, struct tutti_health *health, int device, int most_blocks,
                              struct tutti_gpu **created);
void tutti_gpu_fill_peer_info(const struct tutti_gpu *gpu, struct tutti_peer_info *info);
/* Once the communicator has joined. It may be called again. */
ncclResult_t tutti_gpu_start(struct tutti_gpu *gpu, const struct tutti_plan_cache *host_plans);

/* For the control thread. False if the message makes no sense. */
bool tutti_gpu_on_message(struct tutti_gpu *gpu, int from, enum tutti_message type, const char *payload, size_t size);
/* For any thread: makes sure that a kernel that has given up shows in the communicator's health. */
void tutti_gpu_heed(struct tutti_gpu *gpu);
/* For any thread: whether a launch or a replay is still at work, or any kernel has given up. If calls have been
 * captured it asks the runtime. */
bool tutti_gpu_has_unfinished_work(const struct tutti_gpu *gpu);

/* The end, in this order. The first waits for all work, or for a failure. The second ends the kernels and the proxy.
 * The third is for when the links are closed, and leaves to the background what the runtime does not free promptly. */
void tutti_gpu_drain(struct tutti_gpu *gpu);
void tutti_gpu_halt(struct tutti_gpu *gpu);
void tutti_gpu_free(struct tutti_gpu *gpu);

#endif
