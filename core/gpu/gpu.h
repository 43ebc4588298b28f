/* The GPU back end's state for one communicator. It costs nothing until the first call with GPU buffers starts it.
 *
 * Each part of struct tutti_gpu belongs to the module whose header defines it. The thread that runs calls opens
 * connections and launches kernels. The proxy thread serves the network and reads the kernels' reports, and never calls
 * the runtime. The IPC thread makes the runtime calls that can wait for the whole device. */
#ifndef TUTTI_GPU_GPU_H
#define TUTTI_GPU_GPU_H

#include "core/gpu/colocated.h"
#include "core/gpu/exports.h"
#include "core/gpu/gpudirect.h"
#include "core/gpu/job.h"
#include "core/gpu/launch.h"
#include "core/gpu/one_sided.h"
#include "core/gpu/program.h"
#include "core/gpu/program_cache.h"
#include "core/gpu/proxy.h"
#include "core/gpu/relocation.h"
#include "core/gpu/stamps.h"
#include "core/gpu/suspend.h"
#include "core/transport/net/net.h"

/* The kernels' launch configuration for this communicator. It is fixed once the back end has started. */
struct tutti_gpu_kernel {
    struct tutti_kernels loaded;
    /* These three are the same on all ranks. The last is 0 if there are no shots. */
    uint32_t channels, slot_bytes, shot_buffer_bytes;
    uint32_t threads, width;
    tutti_gpu_address state, status_address;
    struct tutti_gpu_status *status; /* as the host sees it */
};

struct tutti_gpu {
    struct tutti_backend backend;
    struct tutti_peers *peers; /* these two are the context's */
    struct tutti_health *health;
    struct tutti_device device;
    uint32_t max_channels;
    bool last_call_on_gpu; /* backend.c */
    atomic_bool started;   /* its store publishes the parts to the control thread */
    struct tutti_gpu_kernel kernel;
    struct tutti_gpudirect gpudirect;
    struct tutti_resources *resources;
    struct tutti_gpu_connections connections;
    struct tutti_submission submission;
    struct tutti_colocated colocated;
    struct tutti_gpu_program program;
    struct tutti_program_cache programs;
    struct tutti_stagings staging;
    struct tutti_launch_order order;
    struct tutti_exports exports;
    struct tutti_relocations relocations;
    struct tutti_gpu_suspension suspension;
    struct tutti_ipc_thread *ipc_thread;
    struct tutti_proxy *proxy;
    struct tutti_gpu_one_sided *_Atomic one_sided; /* null until it is needed */
    struct tutti_stamps *stamps;                   /* or null */
};

enum {
    TUTTI_GPU_IPC = 2 * TUTTI_MESSAGES_PER_LAYER, /* struct tutti_ipc_note */
    TUTTI_GPU_SUSPEND,                            /* struct tutti_suspend_note */
};

/* This is what a rank publishes about its GPU, in tutti_peer_info.device. */
union tutti_gpu_summary {
    uint64_t bits;
    struct {
        uint32_t id; /* never 0. On one machine it is equal for ranks that share a GPU. */
        uint16_t cus, max_channels;
    };
};

static inline union tutti_gpu_summary tutti_gpu_of_rank(const struct tutti_gpu *gpu, int rank) {
    return (union tutti_gpu_summary){gpu->peers->oob->peer_infos[rank].device};
}

static inline bool tutti_in_same_process(const struct tutti_gpu *gpu, int rank) {
    return tutti_peers_share_process(&gpu->peers->oob->peer_infos[rank],
                                     &gpu->peers->oob->peer_infos[gpu->peers->oob->rank]);
}

/* A message up to this size is eager, so that it fills at most one of the slots that are always posted. */
static inline size_t tutti_small_message_bytes(const struct tutti_gpu *gpu) {
    return gpu->backend.plans.topology.sizes.eager / TUTTI_EAGER_SLOTS;
}

static inline size_t tutti_early_pieces(const struct tutti_gpu *gpu) {
    return tutti_min(tutti_max(TUTTI_EARLY_BYTES / gpu->backend.plans.topology.sizes.message_piece, TUTTI_EAGER_SLOTS),
                     TUTTI_GPU_MESSAGE_HANDOFFS);
}

/* These two load (acquire) and store (release) a word that a kernel and the host share. */
static inline uint64_t tutti_gpu_load(const uint64_t *word) {
    return atomic_load_explicit((const _Atomic uint64_t *)word, memory_order_acquire);
}

static inline void tutti_gpu_store(uint64_t *word, uint64_t value) {
    atomic_store_explicit((_Atomic uint64_t *)word, value, memory_order_release);
}

/* Loads the kernels and starts the threads, once the communicator has joined. */
ncclResult_t tutti_gpu_start(struct tutti_gpu *gpu);

#endif
