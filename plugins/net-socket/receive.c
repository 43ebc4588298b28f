/* A stream's receiver. */
#include "plugins/common/host.h"
#include "plugins/net-socket/socket.h"
#include "plugins/net-socket/state.h"

#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

/* Unless it is paired, the receiver holds acknowledgements back. It sends one before a new connection's window of 10
 * packets is full, and when it has nothing else to do. */
enum { READS_PER_ACKNOWLEDGEMENT = 8, IDLE_POLLS = 64 };

/* The receiver of a confirmed stream does so even if it is paired. It also acknowledges at once what the sender may be
 * waiting for: a large message, and the one after it, which may be the short end of a large transfer. */
enum { LARGE_BYTES = 32 << 10 };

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

static void move_read_ahead(struct stream *stream, size_t start) {
    const size_t held = stream->ahead_end - stream->ahead_start;
    if (held && start != stream->ahead_start)
        memmove(stream->ahead + start, stream->ahead + stream->ahead_start, held);
    stream->ahead_start = start;
    stream->ahead_end = start + held;
}

/* The kernel ignores the request while the socket holds unread bytes, unless they fill a packet, so this first takes
 * those. An error shows again at the next read. */
static void acknowledge_message(struct stream *stream, size_t size) {
    bool is_awaited = size > LARGE_BYTES || stream->follows_large;
    stream->follows_large = size > LARGE_BYTES;
    if (!is_awaited)
        return;
    move_read_ahead(stream, 0);
    ssize_t got =
        recv(stream->end.fd, stream->ahead + stream->ahead_end, stream->ahead_capacity - stream->ahead_end, 0);
    stream->ahead_end += got > 0 ? (size_t)got : 0;
    stream->unacknowledged = 0;
    tutti_tcp_acknowledge(stream->end.fd);
}

static size_t count_read(struct stream *stream, ssize_t got) {
    if (moved_bytes(stream, got) || !stream->failure)
        acknowledge_sparingly(stream, got > 0);
    return got > 0 ? (size_t)got : 0;
}

/* Fills the read-ahead buffer at most up to the offset `end`, which it has not reached. */
static void read_ahead(struct stream *stream, size_t end) {
    stream->ahead_end +=
        count_read(stream, recv(stream->end.fd, stream->ahead + stream->ahead_end, end - stream->ahead_end, 0));
}

/* The read-ahead buffer is empty. It takes the padding after a large message, which then needs no call of its own. */
static size_t read_directly(struct stream *stream, char *into, size_t room) {
    struct iovec parts[] = {{into, room}, {stream->ahead, ALIGNMENT}};
    const size_t got =
        count_read(stream, recvmsg(stream->end.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0));
    stream->ahead_end = got > room ? got - room : 0;
    return got - stream->ahead_end;
}

/* Reads up to `wanted` bytes, which is not 0, and returns how many. What comes beyond them is kept for later. */
static size_t read_some(struct stream *stream, char *into, size_t wanted) {
    if (stream->ahead_start == stream->ahead_end) {
        stream->ahead_start = stream->ahead_end = 0;
        if (wanted >= READ_AHEAD_BYTES)
            return read_directly(stream, into, wanted);
        read_ahead(stream, READ_AHEAD_BYTES);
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

static bool is_valid_lead(uint16_t lead) {
    return lead >= SHORTEST_LEAD && lead <= LONGEST_LEAD;
}

static bool read_lead(struct stream *stream, struct request *request) {
    char padding[LONGEST_LEAD];
    if (request->size <= SMALL_BYTES) {
        request->lead = sizeof request->size;
        return true;
    }
    if (!read_all(stream, &request->lead, sizeof request->size, SHORTEST_LEAD, &request->moved))
        return false;
    if (!is_valid_lead(request->lead))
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

/* Reading further would spend system calls on what the caller has not asked about yet. */
bool tutti_socket_test_receive(struct request *request) {
    struct stream *stream = request->stream;
    while (!request->done && !stream->failure && advance_receive(stream, oldest_request(stream))) {
        oldest_request(stream)->done = true;
        stream->finished++;
    }
    return request->done;
}

/* ---- Messages that are read in place ---- */

static bool widen_read_ahead(struct stream *stream, size_t capacity) {
    char *wider = aligned_alloc(ALIGNMENT, capacity);
    if (!wider)
        return false;
    memcpy(wider, stream->ahead, stream->ahead_end);
    free(stream->ahead);
    stream->ahead = wider;
    stream->ahead_capacity = capacity;
    return true;
}

/* Returns the lead of the message that has been read ahead, 0 if some of it has yet to come, or -1 if it is not one of
 * that size. */
static int find_whole_message(const struct stream *stream, size_t size) {
    const char *start = stream->ahead + stream->ahead_start;
    const size_t held = stream->ahead_end - stream->ahead_start;
    uint32_t its_size;
    uint16_t lead = sizeof its_size;
    if (held < SHORTEST_LEAD)
        return 0;
    memcpy(&its_size, start, sizeof its_size);
    if (size > SMALL_BYTES)
        memcpy(&lead, start + sizeof its_size, sizeof lead);
    if (its_size != size || (size > SMALL_BYTES && !is_valid_lead(lead)))
        return -1;
    return held < pad(lead + size) ? 0 : lead;
}

/* A small message is read to where its data is aligned. A large one has been padded for that. */
enum tutti_socket_sight tutti_socket_peek(void *comm, size_t size, const char **data) {
    struct stream *stream = comm;
    const size_t longest = pad(LONGEST_LEAD + size);
    if (stream->failure || stream->is_confirmed || stream->finished == stream->posted ||
        oldest_request(stream)->moved || (longest > stream->ahead_capacity && !widen_read_ahead(stream, longest)))
        return TUTTI_SOCKET_SEES_OTHER;
    int lead = find_whole_message(stream, size);
    if (!lead) {
        move_read_ahead(stream, size > SMALL_BYTES ? 0 : sizeof(uint64_t) - sizeof(uint32_t));
        read_ahead(stream, longest > READ_AHEAD_BYTES ? longest : READ_AHEAD_BYTES);
        lead = find_whole_message(stream, size);
    }
    if (lead <= 0)
        return lead || stream->failure ? TUTTI_SOCKET_SEES_OTHER : TUTTI_SOCKET_SEES_NOTHING;
    *data = stream->ahead + stream->ahead_start + lead;
    return (uintptr_t)*data % sizeof(uint64_t) ? TUTTI_SOCKET_SEES_OTHER : TUTTI_SOCKET_SEES_IT;
}

void tutti_socket_skip(void *comm, const char *end) {
    struct stream *stream = comm;
    stream->ahead_start += pad((size_t)(end - stream->ahead) - stream->ahead_start);
}
