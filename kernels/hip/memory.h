/* The layout of the memory that a kernel shares with a peer's kernel, the proxy and its own host. It is both C and C++.
 *
 * A connection has channels, each of which carries frames both ways between one block and the same block of the peer. A
 * frame takes the next of a few slots at the receiver. Its header is made of LL words: half data, and half a flag that
 * changes with each lap of the slots, so that a word needs no fence. The data of a small frame is LL too. Larger data
 * is Simple (written before the header, with a fence between) or zero-copy (the header says where to read it).
 *
 * A small collective within a host is one or two shots, in each of which every rank sends LL data to every other. That
 * data goes into one of the channel's two shot buffers, in turn. No shot is acknowledged: a rank that has received a
 * peer's shot knows that the peer is done with the shot before it, and with all earlier frames. A call's first shot has
 * a frame's header, so a peer that makes another kind of call finds the mismatch where it always looks.
 *
 * Over a network there are no slots. The proxy knows the launch's transfers, and hands each frame's place to its block.
 */
#ifndef TUTTI_KERNELS_HIP_MEMORY_H
#define TUTTI_KERNELS_HIP_MEMORY_H

#include <stdint.h>

/* An address as kernels see it. The host must not dereference it. */
typedef uint64_t tutti_gpu_address;

enum {
    TUTTI_GPU_MAX_CHANNELS = 64,
    TUTTI_GPU_SLOTS = 8,
    TUTTI_GPU_SIMPLE_SLOTS = 4, /* for the data of Simple frames, of which fewer may be under way */
    TUTTI_GPU_SMALL_BYTES = 1024,
    TUTTI_GPU_VECTOR_BYTES = 16,
    TUTTI_GPU_UNIT_BYTES = 8, /* the data of two LL words, which are stored together */
    TUTTI_GPU_FLAGS = 256,
    TUTTI_GPU_SHOT_FLAGS = 2048,
    TUTTI_GPU_HEADER_WORDS = 8,
    TUTTI_GPU_SHOT_RANKS = 8,        /* at most */
    TUTTI_GPU_HANDOFFS = 256,        /* of a channel's collectives */
    TUTTI_GPU_MESSAGE_HANDOFFS = 16, /* of the messages to or from a peer */
};

/* Frames and shots are counted from 0. No flag is 0. Twice in each cycle of flags, a sender pads its LL data with zeros
 * to the end of the slot or buffer, so that no word grows old enough to look new. */
#define TUTTI_GPU_FLAG(frame) ((uint32_t)((frame) / TUTTI_GPU_SLOTS % TUTTI_GPU_FLAGS) + 1)
#define TUTTI_GPU_SHOT_FLAG(shot) ((shot) / 2 % TUTTI_GPU_SHOT_FLAGS + 1)
#define TUTTI_GPU_PADS(frame) (TUTTI_GPU_FLAG(frame) % (TUTTI_GPU_FLAGS / 2) == 0)
#define TUTTI_GPU_SHOT_PADS(shot) (TUTTI_GPU_SHOT_FLAG(shot) % (TUTTI_GPU_SHOT_FLAGS / 2) == 0)

#define TUTTI_GPU_WORD(data, flag) ((uint64_t)(flag) << 32 | (uint32_t)(data))

/* A frame's header travels as LL words, the low half of each member first. */
struct tutti_gpu_header {
    uint64_t signature[2];
    uint64_t scalar; /* the sender's factor in a pre-multiplied sum, as an element */
    uint64_t detail; /* where zero-copy data is, or else 0 */
};

struct tutti_gpu_slot {
    uint64_t header[TUTTI_GPU_HEADER_WORDS];
    uint64_t sample; /* of zero-copy data, as the sender sees it */
    uint64_t unused[7];
    uint64_t small[TUTTI_GPU_SMALL_BYTES / 4]; /* LL words */
};

/* One end of a channel. The other end writes it, so that all polling is local. */
struct tutti_gpu_channel {
    uint64_t key;          /* in the first channel: the connection's, once the other end has cleared all channels */
    uint64_t acknowledged; /* this end's frames that the other is done with */
    uint64_t withdrawn;    /* the other end gave up, and its zero-copy data may have changed */
    uint64_t unused[13];
    struct tutti_gpu_slot slots[TUTTI_GPU_SLOTS];
};

/* The proxy stores a frame's address in `place`: that of data which has arrived, or of room for data to send. The
 * kernel replaces it with one of these when it is done. */
enum { TUTTI_GPU_TAKEN = 1, TUTTI_GPU_FILLED };
struct tutti_gpu_handoff {
    uint64_t place;
    uint64_t scalar; /* as in a header. Whoever has the data writes it, before `place`. */
};

enum tutti_gpu_failure { TUTTI_GPU_MISMATCH = 1, TUTTI_GPU_WITHDRAWN, TUTTI_GPU_REMAPPED };

/* A kernel reports to its host on one direction of a channel. A wait is reported again and again with no fence, so the
 * host may read parts of two reports. A failure is published by the status's `stop`. */
struct tutti_gpu_watch {
    uint64_t reports; /* of this wait so far, or 0 if there is none */
    uint64_t frame;
    uint64_t own[2], heard[2];
    uint64_t failure;
    uint64_t unused;
};

/* Cursors live on the GPU and only kernels change them, so a captured launch can be replayed. */
struct tutti_gpu_cursor {
    uint64_t frames;
    uint64_t acknowledged; /* as last read */
    uint64_t lock;         /* held by a launch that has messages here */
};

struct tutti_gpu_connection_info {
    tutti_gpu_address own_channels, peer_channels;
    tutti_gpu_address own_shots, peer_shots; /* by channel, then the two buffers */
    tutti_gpu_address own_data, peer_data;   /* by channel, then by slot */
    tutti_gpu_address watches;               /* by channel, then received (0) or sent (1) */
    uint64_t key; /* random, so that no junk passes for it; 0 if the channels began as zeros */
    uint32_t slot_bytes, shot_buffer_bytes;
    struct tutti_gpu_cursor cursors[TUTTI_GPU_MAX_CHANNELS][2];
};

/* A rank's status is in pinned host memory, where both its kernels and its host threads read and write it. */
struct tutti_gpu_status {
    uint64_t stop;     /* ends every wait. Kernels set it too, when they fail. */
    uint64_t finished; /* the ticket of the last launch whose work is done */
    uint64_t gave_up;  /* a kernel's work was not done */
    uint64_t release;  /* the program knows of the failure, so such a kernel may let its stream go on */
    uint64_t let_go;   /* after a failure, the network no longer touches the program's buffers */
    uint64_t job;      /* a kernel names its job here, and the proxy clears that when the kernel may end */
};

/* A captured launch may run after its graph has ended, so it has a lease on the peers' mappings of its buffers. The
 * lease is in pinned memory, and is followed by a word for each block of the launch. A block sets its word, and copies
 * its data if it then finds the lease revoked. The host revokes it, and may unmap once it then finds all words 0. */
struct tutti_gpu_lease {
    uint64_t revoked;
};

/* A rank's state on the GPU. */
struct tutti_gpu_state {
    uint64_t broken; /* a kernel gave up, so later ones must not start */
    uint64_t arrivals, generation;
    uint64_t finished_blocks;
    uint64_t job, job_blocks; /* the launch that has the network, and how many of its blocks have finished */
    uint64_t locks[TUTTI_GPU_MAX_CHANNELS]; /* held by a launch that runs collectives on the channel */
    uint32_t shots[TUTTI_GPU_MAX_CHANNELS]; /* so far */
    /* Where there can be shots, these are the connections for collectives, by rank. Each has a setup of its own. */
    struct tutti_gpu_connection_info peers[TUTTI_GPU_SHOT_RANKS];
};

/* A stamp is a reading of the GPU's clock, for a profiler. Its members are LL words, whose flag is the stamp's number,
 * counted from 1. Stamps fill a ring, and overwrite those that the host has not read. */
enum { TUTTI_GPU_STAMPS = 4096 };
struct tutti_gpu_stamp {
    uint64_t label, low, high;
};

/* A setup fills device memory with zeros, and then writes the given words at its start. An extra launch does this
 * before the memory is first needed. A memcpy would need a stream, which may share a queue with a blocked kernel. */
struct tutti_gpu_setup {
    tutti_gpu_address older; /* or 0 */
    uint64_t done;           /* so that a graph's replay does not do it again */
    tutti_gpu_address to;
    uint64_t word_count, given_count;
    uint64_t given[9];
};

#endif
