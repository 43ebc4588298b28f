/* A stream carries messages in order from one rank to another, and outlives a network device. It deals the messages out
 * to its lanes in turn. A message stays queued until the plugin says that it has arrived. If a lane fails, both ends
 * move to new lanes (failover.c), and the sender repeats what the receiver lacks.
 *
 * The caller of each function holds the lock of the connection's engine. */
#ifndef TUTTI_TRANSPORT_NET_STREAM_H
#define TUTTI_TRANSPORT_NET_STREAM_H

#include "core/transport/net/memory.h"
#include "core/transport/net/note.h"
#include "plugins/net-socket/socket.h"

enum { TUTTI_STREAM_DEPTH = 16, TUTTI_SIZE_UNKNOWN = -1 /* some plugins never say */ };

struct tutti_message {
    char *data;
    size_t size;                     /* of a receive, its room */
    struct tutti_net_memory *memory; /* null if the plugin needs no registration */
    bool is_pooled;                  /* `data` is a slot, which goes back to its pool with the message */
    bool lands_in_slot;              /* a send whose receive is pooled */
    enum { TUTTI_UNDER_WAY, TUTTI_FLUSHING, TUTTI_ARRIVED, TUTTI_LOST } state;
    int arrived_size;
    void *request, *mhandle;
};

/* Messages are numbered from 0, and each counter gives the first that has not got that far. A sender retires a message
 * when it has arrived, and a receiver when it has been read. */
struct tutti_stream {
    struct tutti_connection *conn;
    bool is_bulk;
    bool has_failed; /* for good */
    uint64_t sleep;  /* the number of the last in which a call has slept on it, from 1 */
    bool is_busy;    /* it is on the engine's list, through `node` */
    TAILQ_ENTRY(tutti_stream) node;
    uint64_t queued, posted, completed, retired;
    struct tutti_message messages[TUTTI_STREAM_DEPTH];
    struct tutti_lane lanes[TUTTI_MAX_LANES];
    uint32_t lane_count;                                                            /* 0 until it is open */
    enum { TUTTI_HANDLES_UNKNOWN, TUTTI_HANDLES_NULL, TUTTI_HANDLES_REAL } handles; /* of its first registration */

    uint64_t nudged;    /* the count in the last NUDGE */
    int64_t idle_since; /* of a sender with messages under way; also when it failed */
    ncclResult_t error; /* the first on these lanes */
    char *cause;

    /* The rest is for failover.c. */
    uint32_t attempts, lanes_attempt; /* how many have begun, and which one made the lanes */
    bool is_broken, is_asking, is_probing, awaits_resume;
    struct tutti_note *next;   /* the lanes to move to */
    uint32_t avoided, refused; /* rails: all that have failed, and those on which the receiver's plugin has given up */
    uint32_t fruitless;        /* failovers since a message last arrived */
    int64_t probe_at, probe_pause, move_at;
    uint64_t watched, tally; /* the oldest send at the last look, and the count in the last TALLY */
    int64_t watched_since;
    uint32_t overdue_looks;
    bool awaits_tally;
};

static inline struct tutti_message *tutti_stream_message(struct tutti_stream *stream, uint64_t number) {
    return &stream->messages[number % TUTTI_STREAM_DEPTH];
}

static inline struct tutti_lane *tutti_stream_lane(struct tutti_stream *stream, uint64_t number) {
    return &stream->lanes[stream->lane_count > 1 ? number % stream->lane_count : 0];
}

/* There must be room: fewer than TUTTI_STREAM_DEPTH messages that are not retired. */
void tutti_stream_queue(struct tutti_stream *stream, struct tutti_message message);
bool tutti_stream_post_queued(struct tutti_stream *stream);

/* The first only posts messages, and the second also tests them. Both return whether anything moved. */
static inline bool tutti_stream_post(struct tutti_stream *stream) {
    return stream->posted < stream->queued && tutti_stream_post_queued(stream);
}

bool tutti_stream_drive(struct tutti_stream *stream);
/* Adds the sockets of the requests that tutti_stream_drive tests. */
void tutti_stream_list_wakers(struct tutti_stream *stream, struct tutti_wakers *wakers);
void tutti_stream_retire(struct tutti_stream *stream);
/* Registers the memory with all lanes. The cause of a failure is the plugin's last warning. */
ncclResult_t tutti_stream_register(struct tutti_stream *stream, struct tutti_net_memory *memory);
/* Keeps the first error on these lanes. */
void tutti_stream_note_error(struct tutti_stream *stream, ncclResult_t error, const char *cause);
/* Returns whether a lane on these rails has a send under way, and has not reported a failure. */
bool tutti_stream_may_still_write(struct tutti_stream *stream, uint32_t rails);
/* Closes the lanes. The messages that have not arrived may then be posted again. */
void tutti_stream_close_lanes(struct tutti_stream *stream);
void tutti_stream_close(struct tutti_stream *stream);

/* ---- The bypass, with which a message on the built-in sockets needs no request. It is for the eager stream. ---- */

/* Returns whether the next message may take it. The other functions require that. */
bool tutti_stream_can_bypass(const struct tutti_stream *stream);
/* Sends the message with a body behind it, for which it has room. The body is not needed afterwards. */
void tutti_stream_send_parts(struct tutti_stream *stream, struct tutti_message head, const void *body, size_t size);

/* These are tutti_socket_peek and tutti_socket_skip. The caller holds the lock from the one to the other. */
static inline enum tutti_socket_sight tutti_stream_peek(struct tutti_stream *stream, size_t size, const char **data) {
    return tutti_socket_peek(stream->lanes->comm, size, data);
}

void tutti_stream_skip(struct tutti_stream *stream, const char *end);

/* ---- failover.c ---- */

/* A sender asks for its first lanes, unless it has. */
void tutti_stream_open(struct tutti_stream *stream);
/* The lane on these rails has failed. The stream moves to others, or else fails for good. */
void tutti_stream_break(struct tutti_stream *stream, uint32_t rails);
/* Takes the next step of a failover or of the way back, if one is due. */
void tutti_stream_steer(struct tutti_stream *stream);
/* Finds a link that has died between a message's arrival and its acknowledgement, which the receiver cannot notice. */
void tutti_stream_watch_sends(struct tutti_stream *stream);
/* Acts on a note. It takes the comms that it uses out of a CONNECTED note. */
void tutti_stream_heed(struct tutti_stream *stream, struct tutti_note *note);

#endif
