/* RCCL's ncclIpcSocket functions. The library does not call them, so only a program that does links this file. */
#include "core/util/log.h"
#include "core/util/unix_socket.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <string.h>
#include <tutti/ipc_socket.h>
#include <unistd.h>

enum { ABORT_CHECK_MS = 5 };

ncclResult_t ncclIpcSocketInit(struct ncclIpcSocket *handle, int rank, uint64_t hash, volatile uint32_t *abortFlag) {
    if (!handle)
        return TUTTI_FAIL(ncclInternalError, "ncclIpcSocketInit: the handle is null");
    struct sockaddr_un address;
    tutti_ipc_address(rank, hash, &address);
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
        error =
            listening ? tutti_ipc_try_send(rank, hash, &note, 1, fd) : tutti_ipc_try_send_on(handle->fd, &note, 1, fd);
    } while (error == EAGAIN && (error = pause_for(handle, -1, 0)) == EAGAIN);
    if (error && listening) {
        struct sockaddr_un address;
        tutti_ipc_address(rank, hash, &address);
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
        error = tutti_ipc_check_peer(handle->fd, NULL);
    if (!error)
        error = listening ? wait_for_sender(handle, fd) : wait_for_descriptor(handle, handle->fd, fd);
    return conclude("receive a descriptor", error);
}
