#include "core/util/ipc_socket.h"

#include "core/util/log.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { ABORT_CHECK_MS = 5 };

union descriptor_space {
    struct cmsghdr aligned;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static socklen_t make_address(int rank, uint64_t hash, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, NCCL_IPC_SOCKNAME_LEN, "tutti-%d-%" PRIx64, rank, hash);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static int check_peer(int connection, pid_t *pid) {
    struct ucred peer;
    socklen_t length = sizeof peer;
    if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0)
        return errno;
    if (pid)
        *pid = peer.pid;
    return peer.uid == geteuid() ? 0 : EACCES;
}

/* Too many descriptors in flight is cured by receivers taking theirs. */
static int last_error(void) {
    return errno == EINTR || errno == ETOOMANYREFS ? EAGAIN : errno;
}

static int send_on(int connection, const void *note, size_t size, int fd) {
    int error = check_peer(connection, NULL);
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
    socklen_t length = make_address(rank, hash, &address);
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
    socklen_t length = make_address(rank, hash, &address);
    int connection = tutti_fd_socket(AF_UNIX, SOCK_SEQPACKET);
    if (connection < 0)
        return errno;
    int error = connect(connection, (struct sockaddr *)&address, length) == 0 ? send_on(connection, note, size, fd)
                                                                              : last_error();
    tutti_fd_close(connection);
    return error;
}

int tutti_ipc_try_accept(int listener, int *connection, pid_t *sender) {
    int fd = tutti_fd_accept(listener);
    if (fd < 0)
        return last_error();
    int error = check_peer(fd, sender);
    if (error)
        tutti_fd_close(fd);
    else
        *connection = fd;
    return error;
}

/* The first descriptor of a message, or -1. Any others are closed. */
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

ncclResult_t ncclIpcSocketInit(struct ncclIpcSocket *handle, int rank, uint64_t hash, volatile uint32_t *abortFlag) {
    if (!handle)
        return TUTTI_FAIL(ncclInternalError, "ncclIpcSocketInit: the handle is null");
    struct sockaddr_un address;
    make_address(rank, hash, &address);
    *handle = (struct ncclIpcSocket){.fd = -1, .abortFlag = abortFlag};
    int error = tutti_ipc_try_listen(rank, hash, &handle->fd);
    if (error)
        return TUTTI_FAIL(ncclSystemError, "cannot listen on the Unix socket @%s: %s", address.sun_path + 1,
                          tutti_errno_text(error));
    memcpy(handle->socketName, address.sun_path + 1, sizeof handle->socketName);
    return ncclSuccess;
}

ncclResult_t ncclIpcSocketGetFd(struct ncclIpcSocket *handle, int *fd) {
    if (!handle)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclIpcSocketGetFd: the handle is null");
    if (fd)
        *fd = handle->fd;
    return ncclSuccess;
}

ncclResult_t ncclIpcSocketClose(struct ncclIpcSocket *handle) {
    if (!handle)
        return TUTTI_FAIL(ncclInternalError, "ncclIpcSocketClose: the handle is null");
    /* A handle that was only zeroed does not own stdin. */
    if (handle->fd > 0)
        close(handle->fd);
    handle->fd = -1;
    return ncclSuccess;
}

/* Waits a little for fd to be ready, or just waits if it is -1. Returns EAGAIN, or ECANCELED after an abort. */
static int pause_for(const struct ncclIpcSocket *handle, int fd, short events) {
    if (handle->abortFlag && __atomic_load_n(handle->abortFlag, __ATOMIC_ACQUIRE))
        return ECANCELED;
    poll(&(struct pollfd){.fd = fd, .events = events}, 1, ABORT_CHECK_MS);
    return EAGAIN;
}

static int is_listener(int fd, bool *listening) {
    int value = 0;
    socklen_t length = sizeof value;
    int error = getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &value, &length) == 0 ? 0 : errno;
    *listening = value;
    return error;
}

static ncclResult_t conclude(const char *action, int error) {
    if (!error)
        return ncclSuccess;
    return TUTTI_FAIL(error == ECANCELED ? ncclInternalError : ncclSystemError, "cannot %s: %s", action,
                      error == EACCES ? "the other process belongs to another user" : tutti_errno_text(error));
}

ncclResult_t ncclIpcSocketSendFd(struct ncclIpcSocket *handle, int fd, int rank, uint64_t hash) {
    if (!handle)
        return TUTTI_FAIL(ncclInternalError, "ncclIpcSocketSendFd: the handle is null");
    const char note = 0;
    bool listening;
    int error = is_listener(handle->fd, &listening);
    char action[2 * NCCL_IPC_SOCKNAME_LEN] = "send a descriptor";
    if (error)
        return conclude(action, error);
    do {
        error = listening ? tutti_ipc_try_send(rank, hash, &note, 1, fd) : send_on(handle->fd, &note, 1, fd);
    } while (error == EAGAIN && (error = pause_for(handle, -1, 0)) == EAGAIN);
    if (error && listening) {
        struct sockaddr_un address;
        make_address(rank, hash, &address);
        tutti_append(action, sizeof action, " to @%s", address.sun_path + 1);
    }
    return conclude(action, error);
}

static int wait_for_descriptor(const struct ncclIpcSocket *handle, int connection, int *fd) {
    char note;
    int error;
    do {
        error = tutti_ipc_try_receive(connection, &note, 1, fd);
    } while (error == EAGAIN && (error = pause_for(handle, connection, POLLIN)) == EAGAIN);
    return error;
}

static int wait_for_sender(const struct ncclIpcSocket *handle, int *fd) {
    int error;
    do {
        int connection = -1;
        error = tutti_ipc_try_accept(handle->fd, &connection, NULL);
        if (!error)
            error = wait_for_descriptor(handle, connection, fd);
        tutti_fd_close(connection);
        if (error == EACCES)
            tutti_warn_once("refused another user's process at the Unix socket @%s", handle->socketName);
        if (error == EAGAIN || error == EACCES || error == ECONNRESET)
            error = pause_for(handle, handle->fd, POLLIN);
    } while (error == EAGAIN);
    return error;
}

ncclResult_t ncclIpcSocketRecvFd(struct ncclIpcSocket *handle, int *fd) {
    if (!handle)
        return TUTTI_FAIL(ncclInternalError, "ncclIpcSocketRecvFd: the handle is null");
    if (!fd)
        return TUTTI_FAIL(ncclInvalidArgument, "ncclIpcSocketRecvFd: fd is null");
    bool listening;
    int error = is_listener(handle->fd, &listening);
    if (!error && !listening)
        error = check_peer(handle->fd, NULL);
    if (!error)
        error = listening ? wait_for_sender(handle, fd) : wait_for_descriptor(handle, handle->fd, fd);
    return conclude("receive a descriptor", error);
}
