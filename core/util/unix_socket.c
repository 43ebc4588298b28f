#include "core/util/unix_socket.h"

#include "plugins/common/descriptor.h"

#include <errno.h>
#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

union descriptor_space {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
};

socklen_t tutti_ipc_address(int rank, uint64_t hash, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "tutti-%d-%" PRIx64, rank, hash);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

int tutti_ipc_check_peer(int connection, pid_t *pid) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        return errno;
    if (pid)
        *pid = peer.pid;
    return peer.uid == geteuid() ? 0 : EACCES;
}

/* ETOOMANYREFS means too many descriptors in flight, which passes as the receivers take theirs. */
static int last_error(void) {
    return errno == EINTR || errno == ETOOMANYREFS ? EAGAIN : errno;
}

int tutti_ipc_try_send_on(int connection, const void *note, size_t size, int fd) {
    int error = tutti_ipc_check_peer(connection, NULL);
    if (error)
        return error;
    union descriptor_space space = {0};
    struct iovec part = {(void *)note, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    space.aligned.cmsg_len = CMSG_LEN(sizeof fd);
    space.aligned.cmsg_level = SOL_SOCKET;
    space.aligned.cmsg_type = SCM_RIGHTS;
    memcpy(space.bytes + CMSG_LEN(0), &fd, sizeof fd);
    return sendmsg(connection, &message, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? last_error() : 0;
}

int tutti_ipc_try_listen(int rank, uint64_t hash, int *listener) {
    struct sockaddr_un address;
    socklen_t length = tutti_ipc_address(rank, hash, &address);
    tutti_fd_reserve_standard();
    int fd = tutti_fd_avoid_standard(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (fd < 0)
        return errno;
    int error = bind(fd, (struct sockaddr *)&address, length) == 0 && listen(fd, SOMAXCONN) == 0 ? 0 : errno;
    if (error)
        close(fd);
    else
        *listener = fd;
    return error;
}

int tutti_ipc_try_send(int rank, uint64_t hash, const void *note, size_t size, int fd) {
    struct sockaddr_un address;
    socklen_t length = tutti_ipc_address(rank, hash, &address);
    int connection = tutti_fd_socket(AF_UNIX, SOCK_SEQPACKET);
    if (connection < 0)
        return errno;
    int error = connect(connection, (struct sockaddr *)&address, length) == 0
                    ? tutti_ipc_try_send_on(connection, note, size, fd)
                    : last_error();
    tutti_fd_close(connection);
    return error;
}

int tutti_ipc_try_accept(int listener, int *connection, pid_t *sender) {
    int fd = tutti_fd_accept(listener);
    if (fd < 0)
        return last_error();
    int error = tutti_ipc_check_peer(fd, sender);
    if (error)
        tutti_fd_close(fd);
    else
        *connection = fd;
    return error;
}

/* Returns the first descriptor of a message, or -1. Any others are closed. */
static int take_descriptor(struct msghdr *message) {
    int first = -1;
    for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header; header = CMSG_NXTHDR(message, header)) {
        if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
            continue;
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
            if (first < 0)
                first = fd;
            else
                close(fd);
        }
    }
    return first;
}

int tutti_ipc_try_receive(int connection, void *note, size_t size, int *fd) {
    union descriptor_space space;
    struct iovec part = {note, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = &space, .msg_controllen = sizeof space};
    ssize_t got = recvmsg(connection, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (got < 0)
        return last_error();
    int received = take_descriptor(&message);
    if (received < 0)
        return message.msg_flags & MSG_CTRUNC ? EMFILE : got ? EBADMSG : ECONNRESET;
    if ((size_t)got != size) {
        close(received);
        return EBADMSG;
    }
    received = tutti_fd_avoid_standard(received);
    if (received < 0)
        return errno;
    *fd = received;
    return 0;
}
