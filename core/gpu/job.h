/* A job is the proxy's part in a launch: the list of its transfers over the network. The encoder writes it along with
 * the kernel's program. The kernel names it when it starts, so a replayed graph needs nothing more.
 *
 * Since the proxy knows what is to come, it posts receives before the kernel needs them. The frames that neighbouring
 * channels have in one pass are consecutive, and cross the network as one piece. */
#ifndef TUTTI_GPU_JOB_H
#define TUTTI_GPU_JOB_H

#include "core/gpu/connection.h"
#include "core/gpu/graph_watch.h"
#include "core/gpu/staging.h"
#include "core/plan/plan.h"

/* A flow is a step's send, one of its sources, or a message. */
struct tutti_flow {
    struct tutti_gpu_connection *conn;
    struct tutti_signature signature;
    size_t bytes;
    uint32_t frame_bytes, lag;
    tutti_gpu_address address;       /* in the program's buffers, if the network may use it there; or 0 */
    struct tutti_net_memory *memory; /* of the registered buffer at that address, or null */
    bool sends, is_bulk;
    bool ends_round; /* of the plan */
    bool more;       /* the next flow can share its message */
    bool is_first;   /* a small send whose place is known in advance, so that the kernel need not wait for it */
};

/* A run is the flows of one collective, or of the messages to or from one peer. */
struct tutti_run {
    uint32_t first_flow, flow_count;
    uint32_t counted_flows[2]; /* for the encoder: those that are staged on the host, and on the GPU */
    uint32_t passes, channels, piece_channels, first_handoff; /* of a collective. `passes` is 0 for messages. */
};

struct tutti_job {
    TAILQ_ENTRY(tutti_job) node;
    bool is_captured;
    bool is_retired;                 /* its graph has ended, so that it keeps the proxy awake no more */
    struct tutti_graph_watch *watch; /* of a captured job's graph, until that ends; or null */
    struct tutti_flow *flows;
    struct tutti_run *runs; /* the collectives, and then the queues of messages */
    size_t flow_count, run_count, flow_capacity, run_capacity;
    size_t collective_count;
    size_t widest_round; /* in pieces */
    /* A receive lags its send. The proxy then works up to six rounds ahead, of which three send, before it has posted
     * the receive that the peer's oldest send is waiting for. */
    bool is_pipelined;
    struct tutti_staging *rings[2][2];

    /* The rest is for the encoder. */
    size_t round_bytes[2][2], ring_bytes[2][2], round_pieces, first_bytes;
    bool is_past_first_sends;
    uint32_t handoffs;
};

static inline bool tutti_flow_on_device(const struct tutti_flow *flow) {
    return flow->is_bulk && flow->conn->network->is_direct[flow->sends];
}

/* Rings are dealt out in whole cache lines, so that a kernel may read a frame's last vector whole. */
static inline size_t tutti_ring_space(size_t bytes) {
    return (bytes + 63) / 64 * 64;
}

/* These append to the job that is being encoded for the rank, which the first call makes. They return null or false if
 * memory ran out. A run's flows start as zeros. */
struct tutti_run *tutti_job_add_run(struct tutti_gpu *gpu, size_t flow_count);
struct tutti_flow *tutti_job_add_flow(struct tutti_gpu *gpu, struct tutti_flow flow);
/* The encoder calls this after each round of a plan. */
void tutti_job_end_round(struct tutti_job *job);
/* Gets the memory that the job needs, and gives it to the proxy. Buffers are used in place only if `is_isolated`: no
 * collective of the launch touches another's memory. `graph` is null outside a capture. */
ncclResult_t tutti_job_submit(struct tutti_gpu *gpu, hipGraph_t graph, bool is_isolated);
/* Lets go of the job's registered buffers and its watch. The job can still run, through staging memory. */
void tutti_job_retire(struct tutti_gpu *gpu, struct tutti_job *job);
void tutti_job_free(struct tutti_gpu *gpu, struct tutti_job *job);

#endif
