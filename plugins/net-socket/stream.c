/* A stream's life, and the ABI's calls that are the same in both directions. */
#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-socket/socket.h"
#include "plugins/net-socket/state.h"

#include <errno.h>
#include <stdlib.h>

int tutti_socket_stream_reno_within_us;
bool tutti_socket_stream_confirms_sends;

ncclResult_t tutti_socket_stream_open(const struct tutti_line *line, struct tutti_directory *directory,
                                      struct tutti_parties parties, bool sending, void **stream) {
    struct stream *opened = calloc(1, sizeof *opened);
    char *ahead = sending ? NULL : aligned_alloc(ALIGNMENT, READ_AHEAD_BYTES);
    if (!opened || !(sending || ahead) || !tutti_end_open(&opened->end, directory, parties, line->fd, sending)) {
        free(opened);
        free(ahead);
        tutti_fd_close(line->fd);
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a connection");
    }
    opened->peer = line->peer;
    opened->draining_fd = -1;
    opened->ahead = ahead;
    opened->ahead_capacity = READ_AHEAD_BYTES;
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
    if (!stream)
        return ncclSuccess;
    tutti_end_close(&stream->end);
    free(stream->ahead);
    free(stream);
    return ncclSuccess;
}

void tutti_socket_note_failure(struct stream *stream, ssize_t result) {
    if (result < 0 && tutti_should_retry(errno))
        return;
    int error = result ? errno : ECONNRESET;
    bool local = error == EFAULT || error == ENOMEM || error == ENOBUFS;
    stream->failure = TUTTI_PLUGIN_FAIL(
        local ? ncclSystemError : ncclRemoteError, "cannot %s %s: %s", stream->end.sends ? "send to" : "receive from",
        tutti_address_format(&stream->peer).text, result ? tutti_errno_text(error) : "the peer closed the connection");
}

ncclResult_t tutti_socket_stream_test(void *handle, int *done, int *size) {
    struct request *request = handle;
    *done = request->stream->end.sends ? tutti_socket_test_send(request) : tutti_socket_test_receive(request);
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
