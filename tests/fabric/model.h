/* A model of an RDMA fabric, as a network plugin: latency, bandwidth, rails, and no buffering. This header is the file
 * that a job's ranks share. Whoever maps it may read the counters, and cut or restore a device, at any time.
 *
 * Loopback TCP buffers whatever is sent and has almost no latency, so it hides a protocol that waits. This plugin
 * behaves as the verbs plugins do. A receive sends an advert, which takes one latency. A send cannot start before its
 * advert has come. It then queues at both hosts' devices, arrives one latency after its last byte has left, and
 * completes at the sender one latency after that.
 *
 * It stands for 400 Gbit/s and 5 us, and reports those, but by default runs 5,000 times slower, so that the CPU's own
 * work vanishes beside it. Divide a time by MODEL_NET_LATENCY_US to count trips.
 *
 *   MODEL_NET_FILE        the shared file, which starts empty (needed)
 *   NCCL_HOSTID           ends in the host's number, below 64
 *   MODEL_NET_DEVICES     devices on each host (1)
 *   MODEL_NET_LATENCY_US  one way (25000); the bandwidth follows, so that a latency holds 250 kB. With 0, nothing waits
 *   MODEL_NET_RAILS=1     a device reaches only the same device of other hosts
 *   MODEL_NET_CUT=D:N     device D of host 0 fails once it has sent N bytes
 *   MODEL_NET_GPU=1       the devices take the memory of the simulated GPU, which the process must have loaded */
#ifndef TUTTI_TESTS_FABRIC_MODEL_H
#define TUTTI_TESTS_FABRIC_MODEL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>
#include <tutti/net.h>

enum {
    MODEL_HOSTS = 64,
    MODEL_DEVICES = 8,
    MODEL_PROCESSES = 512,
    MODEL_CONNECTIONS = 1 << 17,
    MODEL_SMALL_BYTES = 1024
};

struct model_device {
    _Atomic int64_t bytes, messages, small_messages, crossed_bytes; /* sent */
    _Atomic int64_t connections;                                    /* ends that were ever opened */
    _Atomic int64_t refusals;                                       /* of connections to another rail */
    _Atomic int64_t most_posted;                                    /* receives at once on one connection */
    /* If cut_after is not 0, the message that takes `bytes` to it cuts the device. Half of that message is written
     * and it never arrives; or, with cut_spares_message, it arrives and only its acknowledgement is lost. */
    _Atomic int64_t cut_after, cut_spares_message;
    _Atomic int64_t cut_at, restored_at; /* the latest outage */
    _Atomic int64_t sends_until, receives_until;
};

struct model_process {
    _Atomic int64_t pid;
    _Atomic int64_t connections, most_connections; /* ends that are open */
    _Atomic int64_t most_registered;               /* distinct bytes, however many connections registered them */
    /* The process's own addresses from watch_start up to watch_end, and the bytes that moved from and to them. */
    _Atomic int64_t watch_start, watch_end, watched_sent, watched_received;
};

/* A receive, and the send that meets it. */
struct model_slot {
    void *buffer;
    size_t room, size;
    int64_t advertised_at;
    _Atomic int64_t sent_at, arrives_at;
};

struct model_connection {
    int sender, receiver; /* indices of processes */
    int from, to;         /* indices of devices */
    atomic_bool is_connected, is_closed, is_being_written;
    _Atomic uint64_t advertised, sent;
    _Atomic uint64_t arrived; /* a count of messages, and MODEL_BROKEN once no more will arrive */
    struct model_slot slots[NCCL_NET_MAX_REQUESTS];
};
#define MODEL_BROKEN (UINT64_C(1) << 63)

struct model_fabric {
    struct model_device devices[MODEL_HOSTS * MODEL_DEVICES];
    struct model_process processes[MODEL_PROCESSES];
    atomic_int process_count, connection_count;
    atomic_bool has_read_cut; /* MODEL_NET_CUT */
    struct model_connection connections[MODEL_CONNECTIONS];
    _Atomic int64_t small_delay;     /* nanoseconds more until a small send completes or fails */
    _Atomic int64_t abandoned_sends; /* on a cut device, whose connection was closed before it had failed */
};
_Static_assert(offsetof(struct model_fabric, processes) == 53248 && sizeof(struct model_process) == 64,
               "tools/race/fabric_job.py reads the processes");

static inline int64_t model_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* As with queue pairs, a connection that loses a message stays broken, and an idle one outlives the outage. */
static inline void model_cut(struct model_device *device) {
    device->cut_at = model_now();
}

static inline void model_restore(struct model_device *device) {
    device->restored_at = model_now();
}

#endif
