/* Passes file descriptors between processes of one user, with RCCL's interface.
 *
 * A socket has an abstract name made of a rank and a hash, so it leaves no file behind. Each descriptor travels on
 * a connection of its own, which lets both ends check that the other is the same user. */
#ifndef TUTTI_IPC_SOCKET_H
#define TUTTI_IPC_SOCKET_H

#include <rccl/rccl.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NCCL_IPC_SOCKNAME_LEN 64

/* A program may also set fd by hand to a connected Unix socket. ncclIpcSocketSendFd then ignores its rank and hash. */
struct ncclIpcSocket {
    int fd;
    char socketName[NCCL_IPC_SOCKNAME_LEN];
    volatile uint32_t *abortFlag; /* may be null. Once the flag is not 0, waits end with ncclInternalError. */
};

/* Listens under the name that the rank and the hash make. */
ncclResult_t ncclIpcSocketInit(struct ncclIpcSocket *handle, int rank, uint64_t hash, volatile uint32_t *abortFlag);
ncclResult_t ncclIpcSocketGetFd(struct ncclIpcSocket *handle, int *fd);
/* Sends to the socket of that rank and hash, without waiting for the receiver's call. The caller keeps fd. */
ncclResult_t ncclIpcSocketSendFd(struct ncclIpcSocket *handle, int fd, int rank, uint64_t hash);
/* Waits for a descriptor, and ignores other users' processes. The caller owns *fd, which is close-on-exec. */
ncclResult_t ncclIpcSocketRecvFd(struct ncclIpcSocket *handle, int *fd);
ncclResult_t ncclIpcSocketClose(struct ncclIpcSocket *handle);

#ifdef __cplusplus
}
#endif

#endif
