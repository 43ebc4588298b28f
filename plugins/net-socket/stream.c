/* On the wire a message is its size as 32 bits, then its bytes, padded to a multiple of ALIGNMENT. In a large message
 * 16 bits follow the size, which say how far from the start the data begins. A receive takes one buffer, so tags select
 * nothing and are not sent. In place of a size, NOTICE comes before one of pairing's notices. A stream whose sends wait
 * for their acknowledgements starts with CONFIRMED. */
#include "plugins/net-socket/stream.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-socket/socket.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

/* A small message and its size arrive in one system call through the read-ahead buffer. They leave in one piece too,
 * since the kernel takes longer to read a list of pieces than it takes to copy these. */
enum { READ_AHEAD_BYTES = 8192, SMALL_BYTES = 4096 };

/* The kernel's copies are sensitive to where data lies in its pages, which it fills without gaps, from the start if
 * they are free. So padding places a large message's data. On AMD's CPUs, the sender's copy takes twice as long if its
 * target is up to ALIASING bytes further into a page than its source. Within one machine the receiver copies from the
 * same pages, and that is slow unless source and target lie alike within ALIGNMENT bytes. */
enum { ALIGNMENT = 32, ALIASING = 256, PAGE_BYTES = 4096, SHORTEST_LEAD = sizeof(uint32_t) + sizeof(uint16_t) };
/* This much of a page may hold a small message that went just before. */
enum { FORERUNNER_BYTES = 128, LONGEST_LEAD = SHORTEST_LEAD + ALIGNMENT + ALIASING + FORERUNNER_BYTES };

/* Unless it is paired, the receiver holds acknowledgements back. It sends one before a new connection's window of 10
 * packets is full, and when it has nothing else to do. */
enum { READS_PER_ACKNOWLEDGEMENT = 8, IDLE_POLLS = 64 };

/* The receiver of a confirmed stream does so even if it is paired. It also acknowledges at once what the sender may be
 * waiting for: a large message, and the one after it, which may be the short end of a large transfer. */
enum { LARGE_BYTES = 32 << 10 };

/* A connection's first messages soon show how short its round trip can be. */
enum { DISTANCE_CHECKS = 32 };

_Static_assert(sizeof(uint32_t) + sizeof(struct tutti_pairing_notice) <= ALIGNMENT, "a notice is padded to that");

#define NOTICE UINT32_MAX
#define CONFIRMED (UINT32_MAX - 1)

int tutti_socket_stream_reno_within_us;
bool tutti_socket_stream_confirms_sends;

struct request {
    struct stream *stream; /* null while the slot is free */
    char *data;
    size_t capacity;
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
    size_t ahead_start, ahead_end;
    char ahead[];
};

static void confirm(struct stream *stream) {
    stream->is_confirmed = true;
    tutti_end_close_gently(&stream->end);
}

ncclResult_t tutti_socket_stream_open(const struct tutti_line *line, struct tutti_directory *directory,
                                      struct tutti_parties parties, bool sending, void **stream) {
    struct stream *opened = calloc(1, sizeof *opened + (sending ? 0 : READ_AHEAD_BYTES));
    if (!opened || !tutti_end_open(&opened->end, directory, parties, line->fd, sending)) {
        free(opened);
        tutti_fd_close(line->fd);
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a connection");
    }
    opened->peer = line->peer;
    opened->draining_fd = -1;
    if (sending && tutti_socket_stream_confirms_sends) {
        confirm(opened);
        /* A new socket has room for this. If it has failed already, the shutdown makes the first send say so. */
        if (send(line->fd, &(uint32_t){CONFIRMED}, sizeof(uint32_t), MSG_NOSIGNAL) != sizeof(uint32_t))
            shutdown(line->fd, SHUT_WR);
    }
    *stream = opened;
    return ncclSuccess;
}

ncclResult_t tutti_socket_stream_close(void *comm) {
    struct stream *stream = comm;
    if (stream)
        tutti_end_close(&stream->end);
    free(stream);
    return ncclSuccess;
}

/* Whether a send or receive call moved bytes. Records the failure, if it was one. */
static bool moved_bytes(struct stream *stream, ssize_t result) {
    if (result > 0)
        return true;
    if (result < 0 && tutti_should_retry(errno))
        return false;
    int error = result ? errno : ECONNRESET;
    bool local = error == EFAULT || error == ENOMEM || error == ENOBUFS;
    stream->failure = TUTTI_PLUGIN_FAIL(
        local ? ncclSystemError : ncclRemoteError, "cannot %s %s: %s", stream->end.sends ? "send to" : "receive from",
        tutti_address_format(&stream->peer).text, result ? tutti_errno_text(error) : "the peer closed the connection");
    return false;
}

static size_t size_on_wire(const struct request *request) {
    return ((size_t)request->lead + request->size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

/* Sends the prefix, the data and zeros up to `total` bytes, apart from the first `moved`. */
static ssize_t send_small(int fd, uint32_t prefix, const char *data, size_t size, size_t total, size_t moved) {
    char joined[sizeof prefix + SMALL_BYTES + ALIGNMENT];
    memcpy(joined, &prefix, sizeof prefix);
    if (size)
        memcpy(joined + sizeof prefix, data, size);
    memset(joined + sizeof prefix + size, 0, ALIGNMENT);
    return send(fd, joined + moved, total - moved, MSG_NOSIGNAL);
}

static ssize_t send_large(int fd, const struct request *request) {
    static const char zeros[ALIGNMENT];
    unsigned char lead[LONGEST_LEAD] = {0};
    memcpy(lead, &request->size, sizeof request->size);
    memcpy(lead + sizeof request->size, &request->lead, sizeof request->lead);
    struct iovec parts[] = {{lead, request->lead},
                            {request->data, request->size},
                            {(char *)zeros, size_on_wire(request) - request->lead - request->size}};
    size_t first = 0, skipped = request->moved;
    for (; first < 2 && skipped >= parts[first].iov_len; first++)
        skipped -= parts[first].iov_len;
    parts[first] = (struct iovec){(char *)parts[first].iov_base + skipped, parts[first].iov_len - skipped};
    return sendmsg(fd, &(struct msghdr){.msg_iov = &parts[first], .msg_iovlen = 3 - first}, MSG_NOSIGNAL);
}

static bool send_notice(struct stream *stream) {
    ssize_t sent = send_small(stream->end.fd, NOTICE, (const char *)&stream->notice, sizeof stream->notice, ALIGNMENT,
                              stream->notice_moved);
    stream->notice_moved += moved_bytes(stream, sent) ? (size_t)sent : 0;
    if (stream->notice_moved < ALIGNMENT)
        return false;
    if (stream->is_confirmed && stream->notice.step == TUTTI_PAIRING_MOVE)
        stream->draining_fd = stream->end.fd;
    tutti_end_heed(&stream->end, &stream->notice);
    stream->notice.step = TUTTI_PAIRING_NONE;
    stream->notice_moved = 0;
    stream->distance_checks = 0; /* the socket may be another */
    if (!stream->is_confirmed)
        stream->safe = 0;
    return true;
}

static bool advance_send(struct stream *stream, struct request *request) {
    if (stream->notice.step && !send_notice(stream))
        return false;
    ssize_t sent = request->size > SMALL_BYTES ? send_large(stream->end.fd, request)
                                               : send_small(stream->end.fd, request->size, request->data, request->size,
                                                            size_on_wire(request), request->moved);
    if (!moved_bytes(stream, sent))
        return false;
    request->moved += (size_t)sent;
    stream->written += (size_t)sent;
    return request->moved == size_on_wire(request);
}

static void acknowledge_sparingly(struct stream *stream, bool has_read) {
    if (stream->end.is_paired && !stream->is_confirmed)
        return;
    stream->unacknowledged += has_read;
    stream->idle_polls = has_read || !stream->unacknowledged ? 0 : stream->idle_polls + 1;
    if (stream->unacknowledged < READS_PER_ACKNOWLEDGEMENT && stream->idle_polls < IDLE_POLLS)
        return;
    stream->unacknowledged = 0;
    tutti_tcp_acknowledge(stream->end.fd);
}

/* The kernel ignores the request while the socket holds unread bytes, unless they fill a packet, so this first takes
 * those. An error shows again at the next read. */
static void acknowledge_message(struct stream *stream, size_t size) {
    bool is_awaited = size > LARGE_BYTES || stream->follows_large;
    stream->follows_large = size > LARGE_BYTES;
    if (!is_awaited)
        return;
    size_t kept = stream->ahead_end - stream->ahead_start;
    memmove(stream->ahead, stream->ahead + stream->ahead_start, kept);
    ssize_t got = recv(stream->end.fd, stream->ahead + kept, READ_AHEAD_BYTES - kept, 0);
    stream->ahead_start = 0;
    stream->ahead_end = kept + (got > 0 ? (size_t)got : 0);
    stream->unacknowledged = 0;
    tutti_tcp_acknowledge(stream->end.fd);
}

/* The read-ahead buffer is empty. It takes the padding after a large message, which then needs no call of its own. */
static size_t read_socket(struct stream *stream, char *into, size_t room) {
    struct iovec parts[] = {{into, room}, {stream->ahead, ALIGNMENT}};
    ssize_t got = into == stream->ahead
                      ? recv(stream->end.fd, into, room, 0)
                      : recvmsg(stream->end.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
    if (!moved_bytes(stream, got) && stream->failure)
        return 0;
    acknowledge_sparingly(stream, got > 0);
    if (got <= (ssize_t)room)
        return got > 0 ? (size_t)got : 0;
    stream->ahead_start = 0;
    stream->ahead_end = (size_t)got - room;
    return room;
}

/* Reads up to `wanted` bytes, which is not 0, and returns how many. What comes beyond them is kept for later. */
static size_t read_some(struct stream *stream, char *into, size_t wanted) {
    if (stream->ahead_start == stream->ahead_end) {
        if (wanted >= READ_AHEAD_BYTES)
            return read_socket(stream, into, wanted);
        stream->ahead_start = 0;
        stream->ahead_end = read_socket(stream, stream->ahead, READ_AHEAD_BYTES);
    }
    size_t ahead = stream->ahead_end - stream->ahead_start, taken = ahead < wanted ? ahead : wanted;
    memcpy(into, stream->ahead + stream->ahead_start, taken);
    stream->ahead_start += taken;
    return taken;
}

/* Goes on until `moved` has come to `end`. `into` holds what comes from `start` on. */
static bool read_all(struct stream *stream, void *into, size_t start, size_t end, size_t *moved) {
    while (*moved < end) {
        size_t got = read_some(stream, (char *)into + (*moved - start), end - *moved);
        if (!got)
            return false;
        *moved += got;
    }
    return true;
}

static bool note_damage(struct stream *stream) {
    stream->failure =
        TUTTI_PLUGIN_FAIL(ncclRemoteError, "the stream from %s is damaged", tutti_address_format(&stream->peer).text);
    return false;
}

/* Heeds the notices that come before it. */
static bool read_prefix(struct stream *stream, struct request *request) {
    while (read_all(stream, &request->size, 0, sizeof request->size, &request->moved)) {
        if (request->size == CONFIRMED && !stream->is_confirmed && !stream->end.is_paired) {
            confirm(stream);
            request->moved = 0;
            continue;
        }
        if (request->size != NOTICE)
            return true;
        if (!read_all(stream, &stream->notice, 0, sizeof stream->notice, &stream->notice_moved) ||
            !read_all(stream, (char[ALIGNMENT]){0}, sizeof stream->notice, ALIGNMENT - sizeof request->size,
                      &stream->notice_moved))
            return false;
        request->moved = stream->notice_moved = 0;
        if (!tutti_end_heed(&stream->end, &stream->notice))
            return note_damage(stream);
        if (stream->end.is_paired)
            TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "the streams to and from %s share a socket",
                             tutti_address_format(&stream->peer).text);
    }
    return false;
}

static bool read_lead(struct stream *stream, struct request *request) {
    char padding[LONGEST_LEAD];
    if (request->size <= SMALL_BYTES) {
        request->lead = sizeof request->size;
        return true;
    }
    if (!read_all(stream, &request->lead, sizeof request->size, SHORTEST_LEAD, &request->moved))
        return false;
    if (request->lead < SHORTEST_LEAD || request->lead > LONGEST_LEAD)
        return note_damage(stream);
    return read_all(stream, padding, SHORTEST_LEAD, request->lead, &request->moved);
}

static bool advance_receive(struct stream *stream, struct request *request) {
    char padding[ALIGNMENT];
    if (!read_prefix(stream, request))
        return false;
    if (request->size > request->capacity) {
        stream->failure =
            TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "a message of %u bytes from %s does not fit its receive of %zu bytes",
                              request->size, tutti_address_format(&stream->peer).text, request->capacity);
        return false;
    }
    if (!read_lead(stream, request))
        return false;
    const size_t data_end = (size_t)request->lead + request->size;
    if (!read_all(stream, request->data, request->lead, data_end, &request->moved) ||
        !read_all(stream, padding, data_end, size_on_wire(request), &request->moved))
        return false;
    if (stream->is_confirmed)
        acknowledge_message(stream, request->size);
    return true;
}

/* Stops at `last`: reading further would spend system calls on what the caller has not asked about yet. */
static void advance(struct stream *stream, const struct request *last) {
    while (!last->done && !stream->failure) {
        struct request *oldest = stream->queue[stream->finished % NCCL_NET_MAX_REQUESTS];
        oldest->done = stream->end.sends ? advance_send(stream, oldest) : advance_receive(stream, oldest);
        if (!oldest->done)
            return;
        stream->finished++;
    }
}

/* Null if all slots are taken. */
static struct request *post(struct stream *stream, void *data, size_t capacity) {
    for (struct request *slot = stream->slots; slot < stream->slots + NCCL_NET_MAX_REQUESTS; slot++) {
        if (slot->stream)
            continue;
        *slot = (struct request){.stream = stream, .data = data, .capacity = capacity};
        stream->queue[stream->posted++ % NCCL_NET_MAX_REQUESTS] = slot;
        return slot;
    }
    return NULL;
}

static void replace_bbr_if_near(struct stream *stream) {
    if (stream->distance_checks == DISTANCE_CHECKS)
        return;
    stream->distance_checks++;
    if (tutti_tcp_shortest_round_trip_us(stream->end.fd) >= tutti_socket_stream_reno_within_us)
        return;
    stream->distance_checks = DISTANCE_CHECKS;
    if (tutti_tcp_replace_bbr(stream->end.fd))
        TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "%s is near, so Reno takes BBR's place",
                         tutti_address_format(&stream->peer).text);
}

/* Ranks allocate alike, so without a hint the receiver's buffer most likely lies as this one does. */
static uint16_t choose_lead(const void *data, int tag) {
    const uintptr_t source = (uintptr_t)data, target = tag == TUTTI_SOCKET_TAG_FOR_ALIGNED ? 0 : source;
    const size_t lead = SHORTEST_LEAD + (target - SHORTEST_LEAD) % ALIGNMENT, zone = FORERUNNER_BYTES + ALIASING;
    return (uint16_t)((lead + FORERUNNER_BYTES - source) % PAGE_BYTES < zone ? lead + zone : lead);
}

ncclResult_t tutti_socket_stream_send(void *comm, void *data, size_t size, int tag, void *memory, void *profile,
                                      void **request) {
    struct stream *stream = comm;
    if (size > TUTTI_STREAM_MAX_MESSAGE)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "a message of %zu bytes is over the limit of %zu", size,
                                 TUTTI_STREAM_MAX_MESSAGE);
    if (stream->failure)
        return stream->failure;
    if (stream->polls_for_empty)
        tutti_tcp_poll_for_empty(stream->end.fd, stream->polls_for_empty = false);
    struct request *posted = post(stream, data, size);
    if (posted) {
        posted->size = (uint32_t)size;
        posted->lead = size > SMALL_BYTES ? choose_lead(data, tag) : sizeof posted->size;
        posted->end = stream->queued += size_on_wire(posted);
        replace_bbr_if_near(stream);
        if (stream->posted - stream->finished == 1) {
            stream->notice = tutti_end_next_notice(&stream->end);
            advance(stream, posted);
        }
    }
    *request = posted;
    return ncclSuccess;
}

ncclResult_t tutti_socket_stream_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **memory,
                                         void **profile, void **request) {
    struct stream *stream = comm;
    if (count != 1)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "a receive takes 1 buffer, not %d", count);
    if (stream->failure)
        return stream->failure;
    *request = post(stream, data[0], sizes[0]);
    return ncclSuccess;
}

/* The receiver comes to the second socket only through the notice at the end of the first, so nothing on the second
 * counts until the first is acknowledged. Unacknowledged notices make the count too low for a while, never too high. */
static int64_t count_acknowledged(struct stream *stream) {
    if (stream->draining_fd >= 0 && tutti_tcp_unacknowledged(stream->draining_fd))
        return (int64_t)stream->safe;
    stream->draining_fd = -1;
    return (int64_t)stream->written - tutti_tcp_unacknowledged(stream->end.fd);
}

/* Even an unconfirmed send is not safe while the kernel holds some of it back for a slow receiver: were the sender to
 * exit, the kernel would give up on that after some minutes. */
static bool is_safe(struct stream *stream, const struct request *request) {
    if (stream->safe < request->end) {
        int64_t safe = stream->is_confirmed ? count_acknowledged(stream)
                                            : (int64_t)stream->written + tutti_tcp_room(stream->end.fd);
        stream->safe = safe > (int64_t)stream->safe ? (size_t)safe : stream->safe;
    }
    return stream->safe >= request->end;
}

/* Keeps later sends moving, and looks for an error. A peer that has closed may have acknowledged the request first. */
static bool await_safety(struct stream *stream, const struct request *request) {
    if (is_safe(stream, request))
        return true;
    if (stream->finished < stream->posted)
        advance(stream, stream->queue[(stream->posted - 1) % NCCL_NET_MAX_REQUESTS]);
    bool is_draining = stream->draining_fd >= 0;
    if (!stream->failure && (is_draining || stream->finished == stream->posted) &&
        send(is_draining ? stream->draining_fd : stream->end.fd, "", 0, MSG_NOSIGNAL) < 0)
        moved_bytes(stream, -1);
    return stream->failure && stream->is_confirmed && is_safe(stream, request);
}

ncclResult_t tutti_socket_stream_test(void *handle, int *done, int *size) {
    struct request *request = handle;
    advance(request->stream, request);
    *done = request->done && await_safety(request->stream, request);
    if (!*done)
        return request->stream->failure;
    if (size)
        *size = (int)request->size;
    request->stream = NULL;
    return ncclSuccess;
}

/* No poll shows an acknowledgement. One can show that the kernel holds nothing back any more. */
bool tutti_net_find_socket(void *handle, struct pollfd *socket) {
    const struct request *request = handle;
    struct stream *stream = request->stream;
    const bool awaits_room = request->done && stream->finished == stream->posted;
    if (request->done && stream->is_confirmed)
        return false;
    if (awaits_room && !stream->polls_for_empty)
        tutti_tcp_poll_for_empty(stream->end.fd, stream->polls_for_empty = true);
    *socket = (struct pollfd){stream->end.fd, stream->end.sends ? POLLOUT : POLLIN, 0};
    return true;
}
