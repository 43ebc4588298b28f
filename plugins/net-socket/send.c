/* A stream's sender. */
#include "plugins/common/host.h"
#include "plugins/net-socket/socket.h"
#include "plugins/net-socket/state.h"

#include <string.h>
#include <sys/uio.h>

/* A connection's first messages soon show how short its round trip can be. */
enum { DISTANCE_CHECKS = 32 };

/* Sends the prefix, the request's bytes and zeros, apart from what has moved. */
static ssize_t send_small(int fd, uint32_t prefix, const struct request *request) {
    char joined[sizeof prefix + SMALL_BYTES + ALIGNMENT];
    const size_t head_size = request->size - request->body_size;
    memcpy(joined, &prefix, sizeof prefix);
    if (head_size)
        memcpy(joined + sizeof prefix, request->data, head_size);
    if (request->body_size)
        memcpy(joined + sizeof prefix + head_size, request->body, request->body_size);
    memset(joined + sizeof prefix + request->size, 0, ALIGNMENT);
    return send(fd, joined + request->moved, size_on_wire(request) - request->moved, MSG_NOSIGNAL);
}

static ssize_t send_large(int fd, const struct request *request) {
    static const char zeros[ALIGNMENT];
    unsigned char lead[LONGEST_LEAD] = {0};
    memcpy(lead, &request->size, sizeof request->size);
    memcpy(lead + sizeof request->size, &request->lead, sizeof request->lead);
    struct iovec parts[] = {{lead, request->lead},
                            {request->data, request->size - request->body_size},
                            {(char *)request->body, request->body_size},
                            {(char *)zeros, size_on_wire(request) - request->lead - request->size}};
    size_t first = 0, skipped = request->moved;
    for (; first < 3 && skipped >= parts[first].iov_len; first++)
        skipped -= parts[first].iov_len;
    parts[first] = (struct iovec){(char *)parts[first].iov_base + skipped, parts[first].iov_len - skipped};
    return sendmsg(fd, &(struct msghdr){.msg_iov = &parts[first], .msg_iovlen = 4 - first}, MSG_NOSIGNAL);
}

static bool send_notice(struct stream *stream) {
    const struct request notice = {.data = (char *)&stream->notice,
                                   .size = sizeof stream->notice,
                                   .lead = sizeof notice.size,
                                   .moved = stream->notice_moved};
    ssize_t sent = send_small(stream->end.fd, NOTICE, &notice);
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
                                               : send_small(stream->end.fd, request->size, request);
    if (!moved_bytes(stream, sent))
        return false;
    request->moved += (size_t)sent;
    stream->written += (size_t)sent;
    return request->moved == size_on_wire(request);
}

static void advance(struct stream *stream, const struct request *last) {
    while (!last->done && !stream->failure && advance_send(stream, oldest_request(stream))) {
        oldest_request(stream)->done = true;
        stream->finished++;
    }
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
static uint16_t choose_lead(uintptr_t source, int tag) {
    const uintptr_t target = tag == TUTTI_SOCKET_TAG_FOR_ALIGNED ? 0 : source;
    const size_t lead = SHORTEST_LEAD + (target - SHORTEST_LEAD) % ALIGNMENT, zone = FORERUNNER_BYTES + ALIASING;
    return (uint16_t)((lead + FORERUNNER_BYTES - source) % PAGE_BYTES < zone ? lead + zone : lead);
}

/* Returns null if the stream has no room for another request. */
static struct request *post_send(struct stream *stream, char *data, size_t size, const char *body, size_t body_size,
                                 int tag) {
    if (stream->polls_for_empty)
        tutti_tcp_poll_for_empty(stream->end.fd, stream->polls_for_empty = false);
    struct request *posted = post(stream, data, size);
    if (!posted)
        return NULL;
    const uintptr_t source = body_size ? (uintptr_t)body - (size - body_size) : (uintptr_t)data;
    posted->size = (uint32_t)size;
    posted->body = body;
    posted->body_size = body_size;
    posted->lead = size > SMALL_BYTES ? choose_lead(source, tag) : sizeof posted->size;
    posted->end = stream->queued += size_on_wire(posted);
    replace_bbr_if_near(stream);
    if (stream->posted - stream->finished == 1) {
        stream->notice = tutti_end_next_notice(&stream->end);
        advance(stream, posted);
    }
    return posted;
}

ncclResult_t tutti_socket_stream_send(void *comm, void *data, size_t size, int tag, void *memory, void *profile,
                                      void **request) {
    struct stream *stream = comm;
    if (size > TUTTI_STREAM_MAX_MESSAGE)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "a message of %zu bytes is over the limit of %zu", size,
                                 TUTTI_STREAM_MAX_MESSAGE);
    if (stream->failure)
        return stream->failure;
    *request = post_send(stream, data, size, NULL, 0, tag);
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

bool tutti_socket_test_send(struct request *request) {
    advance(request->stream, request);
    return request->done && await_safety(request->stream, request);
}

/* A stream that has failed keeps the request, whose test then says so. */
void *tutti_socket_send_parts(void *comm, char *data, size_t head_size, const void *body, size_t body_size) {
    struct stream *stream = comm;
    struct request *request =
        post_send(stream, data, head_size + body_size, body, body_size, TUTTI_SOCKET_TAG_FOR_ALIGNED);
    if (request->done && is_safe(stream, request)) {
        request->stream = NULL;
        return NULL;
    }
    if (!request->done && body_size)
        memcpy(data + head_size, body, body_size);
    request->body_size = 0;
    return request;
}
