/* Passes file descriptors between processes of one user, with RCCL's interface.
 *
 * A socket has an abstract name made of a rank and a hash, so it leaves no file behind. Each descriptor travels on
 * a connection of its own, which lets both ends check that the other is the same user. */
#ifndef TUTTI_UTIL_IPC_SOCKET_H
#define TUTTI_UTIL_IPC_SOCKET_H

#include <rccl/rccl.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_IPC_SOCKNAME_LEN 64

/* fd may also be set by hand to a connected Unix socket; SendFd then ignores its rank and hash. */
struct ncclIpcSocket {
    int fd;
    char socketName[NCCL_IPC_SOCKNAME_LEN];
    volatile uint32_t *abortFlag; /* may be null. Once it is not 0, waits end with ncclInternalError. */
};

ncclResult_t ncclIpcSocketInit(struct ncclIpcSocket *handle, int rank, uint64_t hash, volatile uint32_t *abortFlag);
ncclResult_t ncclIpcSocketGetFd(struct ncclIpcSocket *handle, int *fd);
/* Does not wait for the receiver to call RecvFd. The caller keeps fd. */
ncclResult_t ncclIpcSocketSendFd(struct ncclIpcSocket *handle, int fd, int rank, uint64_t hash);
/* Waits past other users' processes. The caller owns *fd, which is close-on-exec. */
ncclResult_t ncclIpcSocketRecvFd(struct ncclIpcSocket *handle, int *fd);
ncclResult_t ncclIpcSocketClose(struct ncclIpcSocket *handle);

/* The same steps with a note beside the descriptor, for callers that cannot wait. They report nothing, and return
 * an errno value: EAGAIN for "try again", and EACCES for another user. */
int tutti_ipc_try_listen(int rank, uint64_t hash, int *listener);
int tutti_ipc_try_send(int rank, uint64_t hash, const void *note, size_t size, int fd);
/* *sender is the pid as this process sees it: 0 if it cannot. Close *connection with tutti_fd_close. */
int tutti_ipc_try_accept(int listener, int *connection, pid_t *sender);
/* EMFILE means that the note came but there was no room for its descriptor. */
int tutti_ipc_try_receive(int connection, void *note, size_t size, int *fd);

#ifdef __cplusplus
}
#endif

#endif
