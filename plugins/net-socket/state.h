/* What a stream's sending and receiving have in common.
 *
 * On the wire a message is its size as 32 bits, then its bytes, padded to a multiple of ALIGNMENT. In a large message
 * 16 bits follow the size, which say how far from the start the data begins. A receive takes one buffer, so tags select
 * nothing and are not sent. In place of a size, NOTICE comes before one of pairing's notices. A stream whose sends wait
 * for their acknowledgements starts with CONFIRMED. */
#ifndef TUTTI_NET_SOCKET_STATE_H
#define TUTTI_NET_SOCKET_STATE_H

#include "plugins/net-socket/stream.h"

#include <sys/types.h>

/* A small message leaves in one piece, since the kernel takes longer to read a list of pieces than it takes to copy
 * these. It arrives in one system call too, through the read-ahead buffer. */
enum { SMALL_BYTES = 4096, READ_AHEAD_BYTES = 8192 };

/* The kernel's copies are sensitive to where data lies in its pages, which it fills without gaps, from the start if
 * they are free. So padding places a large message's data. On AMD's CPUs, the sender's copy takes twice as long if its
 * target is up to ALIASING bytes further into a page than its source. Within one machine the receiver copies from the
 * same pages, and that is slow unless source and target lie alike within ALIGNMENT bytes. */
enum { ALIGNMENT = 32, ALIASING = 256, PAGE_BYTES = 4096, SHORTEST_LEAD = sizeof(uint32_t) + sizeof(uint16_t) };
/* This much of a page may hold a small message that went just before. */
enum { FORERUNNER_BYTES = 128, LONGEST_LEAD = SHORTEST_LEAD + ALIGNMENT + ALIASING + FORERUNNER_BYTES };

_Static_assert(sizeof(uint32_t) + sizeof(struct tutti_pairing_notice) <= ALIGNMENT, "a notice is padded to that");

#define NOTICE UINT32_MAX
#define CONFIRMED (UINT32_MAX - 1)

struct request {
    struct stream *stream; /* null while the slot is free */
    char *data;
    size_t capacity;
    const char *body; /* a send's last `body_size` bytes, which `data` lacks */
    size_t body_size;
    uint32_t size;
    uint16_t lead; /* the bytes on the wire before the data */
    size_t moved;  /* of all its bytes on the wire */
    size_t end;    /* of a send, in the stream */
    bool done;
};

struct stream {
    struct tutti_end end;
    struct tutti_pairing_notice notice; /* on its way */
    size_t notice_moved;
    ncclResult_t failure;
    struct tutti_address peer;
    /* Requests are numbered in order. Those from `finished` up to `posted` still have bytes to move. */
    size_t posted, finished;
    struct request *queue[NCCL_NET_MAX_REQUESTS];
    struct request slots[NCCL_NET_MAX_REQUESTS];
    /* These count the bytes of sends: posted, given to the kernel, and safe, which is what completes a send. */
    size_t queued, written, safe;
    bool is_confirmed, follows_large;
    bool polls_for_empty; /* until the next send */
    int draining_fd;      /* a confirmed sender's first socket after it has moved, until that is acknowledged; or -1 */
    int unacknowledged, idle_polls, distance_checks;
    char *ahead; /* a receiver's read-ahead buffer */
    size_t ahead_start, ahead_end, ahead_capacity;
};

static inline void confirm(struct stream *stream) {
    stream->is_confirmed = true;
    tutti_end_close_gently(&stream->end);
}

static inline size_t pad(size_t size) {
    return (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static inline size_t size_on_wire(const struct request *request) {
    return pad((size_t)request->lead + request->size);
}

static inline struct request *oldest_request(const struct stream *stream) {
    return stream->queue[stream->finished % NCCL_NET_MAX_REQUESTS];
}

/* Null if all slots are taken. */
static inline struct request *post(struct stream *stream, void *data, size_t capacity) {
    for (struct request *slot = stream->slots; slot < stream->slots + NCCL_NET_MAX_REQUESTS; slot++) {
        if (slot->stream)
            continue;
        *slot = (struct request){.stream = stream, .data = data, .capacity = capacity};
        stream->queue[stream->posted++ % NCCL_NET_MAX_REQUESTS] = slot;
        return slot;
    }
    return NULL;
}

/* Records the failure of a send or receive call that moved nothing, if it was one. */
void tutti_socket_note_failure(struct stream *stream, ssize_t result);

static inline bool moved_bytes(struct stream *stream, ssize_t result) {
    if (result <= 0)
        tutti_socket_note_failure(stream, result);
    return result > 0;
}

/* These move bytes for the requests up to this one, and return whether it is complete. */
bool tutti_socket_test_send(struct request *request);
bool tutti_socket_test_receive(struct request *request);

#endif
