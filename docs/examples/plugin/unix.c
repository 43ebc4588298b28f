/* A whole network plugin, over Unix sockets. docs/plugins.md walks through it.
 *
 *     cc -shared -fPIC $(pkg-config --cflags tutti) unix.c -o librccl-net-unix.so
 *     tutti check-net ./librccl-net-unix.so
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <tutti/net.h>

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* ---- 1. Devices ---- */

static _Atomic(ncclDebugLogger_t) logger;

static ncclResult_t fail(const char *action, int error) {
    atomic_load (&logger)(NCCL_LOG_WARN, NCCL_NET, __FILE__, __LINE__, "Unix: cannot %s: %s", action, strerror(error));
    return ncclSystemError;
}

static ncclResult_t init(void **context, uint64_t comm_id, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t log,
                         ncclProfilerCallback_t profiler) {
    logger = log;
    return ncclSuccess;
}

static ncclResult_t finalize(void *context) {
    return ncclSuccess;
}

static ncclResult_t count_devices(int *count) {
    *count = 1;
    return ncclSuccess;
}

static ncclResult_t get_properties(int device, ncclNetProperties_v12_t *properties) {
    *properties = (ncclNetProperties_v12_t){.name = "unix",
                                            .ptrSupport = NCCL_PTR_HOST,
                                            .speed = 10000,
                                            .maxComms = 1024,
                                            .maxRecvs = 1,
                                            .vProps = {.ndevs = 1},
                                            .maxP2pBytes = 1 << 30,
                                            .maxCollBytes = 1 << 30,
                                            .maxMultiRequestSize = 1,
                                            .railId = NCCL_NET_ID_UNDEF,
                                            .planeId = NCCL_NET_ID_UNDEF};
    return ncclSuccess;
}

/* ---- 2. Connections ---- */

struct handle {
    socklen_t length;
    struct sockaddr_un address;
};
_Static_assert(sizeof(struct handle) <= NCCL_NET_HANDLE_MAXSIZE, "the handle must fit");

struct request {
    struct connection *connection; /* null while the slot is free */
    char *data;
    size_t capacity, moved;
    int size; /* goes ahead of the data */
    bool done;
};

/* Also a listener, which has no requests. */
struct connection {
    int fd;
    bool sends;
    unsigned posted, finished;
    struct request requests[NCCL_NET_MAX_REQUESTS];
};

/* Ends an attempt to make `fd` into a connection. EAGAIN is "not yet": success, with a null result. */
static ncclResult_t conclude(int fd, bool succeeded, const char *action, bool sends, void **result) {
    struct connection *connection = *result = succeeded ? calloc(1, sizeof *connection) : NULL;
    if (connection) {
        connection->fd = fd;
        connection->sends = sends;
        return ncclSuccess;
    }
    int error = errno;
    if (fd >= 0)
        close(fd);
    return error == EAGAIN ? ncclSuccess : fail(action, error);
}

static ncclResult_t listen_on(void *context, int device, void *opaque, void **listener) {
    struct handle handle = {sizeof handle.address, {.sun_family = AF_UNIX}};
    struct sockaddr *address = (struct sockaddr *)&handle.address;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    /* An address with no name has the kernel pick one. */
    bool listens = fd >= 0 && bind(fd, address, sizeof(sa_family_t)) == 0 && listen(fd, 1) == 0 &&
                   getsockname(fd, address, &handle.length) == 0;
    memcpy(opaque, &handle, sizeof handle);
    return conclude(fd, listens, "listen", false, listener);
}

static ncclResult_t connect_to(void *context, int device, void *opaque, void **connection,
                               ncclNetDeviceHandle_v12_t **unused) {
    struct handle handle;
    memcpy(&handle, opaque, sizeof handle);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return conclude(fd, fd >= 0 && connect(fd, (struct sockaddr *)&handle.address, handle.length) == 0, "connect", true,
                    connection);
}

static ncclResult_t accept_on(void *listener, void **connection, ncclNetDeviceHandle_v12_t **unused) {
    int fd = accept4(((struct connection *)listener)->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    return conclude(fd, fd >= 0, "accept", false, connection);
}

static ncclResult_t close_connection(void *connection) {
    close(((struct connection *)connection)->fd);
    free(connection);
    return ncclSuccess;
}

/* ---- 3. Memory ---- */

static ncclResult_t register_memory(void *connection, void *data, size_t size, int type, void **mhandle) {
    *mhandle = NULL;
    return type == NCCL_PTR_HOST ? ncclSuccess : fail("register GPU memory", ENOTSUP);
}

static ncclResult_t deregister_memory(void *connection, void *mhandle) {
    return ncclSuccess;
}

/* ---- 4. Messages ---- */

/* Null, for "not yet", while the next slot is taken. */
static struct request *post(struct connection *connection, void *data, size_t size) {
    struct request *request = &connection->requests[connection->posted % NCCL_NET_MAX_REQUESTS];
    if (request->connection)
        return NULL;
    connection->posted++;
    *request = (struct request){connection, data, size, .size = (int)size};
    return request;
}

static ncclResult_t post_send(void *connection, void *data, size_t size, int tag, void *mhandle, void *profile,
                              void **request) {
    *request = post(connection, data, size);
    return ncclSuccess;
}

static ncclResult_t post_receive(void *connection, int count, void **data, size_t *sizes, int *tags, void **mhandles,
                                 void **profiles, void **request) {
    *request = post(connection, data[0], sizes[0]);
    return ncclSuccess;
}

/* Moves some of the size, or else of the data. Returns an errno value. */
static int move(const struct connection *connection, struct request *request) {
    const size_t head = sizeof request->size;
    bool in_head = request->moved < head;
    char *at = in_head ? (char *)&request->size + request->moved : request->data + (request->moved - head);
    size_t left = (in_head ? head : head + (size_t)request->size) - request->moved;
    if (!in_head && (size_t)request->size > request->capacity)
        return EMSGSIZE;
    ssize_t moved =
        connection->sends ? send(connection->fd, at, left, MSG_NOSIGNAL) : recv(connection->fd, at, left, 0);
    if (moved <= 0)
        return moved ? errno : ECONNRESET;
    request->moved += (size_t)moved;
    request->done = request->moved == head + (size_t)request->size;
    return 0;
}

/* Whichever request is tested, the oldest ones move first. */
static ncclResult_t test(void *opaque, int *done, int *size) {
    struct request *request = opaque;
    struct connection *connection = request->connection;
    int error = 0;
    while (!request->done && !error) {
        struct request *oldest = &connection->requests[connection->finished % NCCL_NET_MAX_REQUESTS];
        error = move(connection, oldest);
        connection->finished += oldest->done;
    }
    *done = request->done;
    if (*done && size)
        *size = request->size;
    if (*done)
        request->connection = NULL;
    return !error || error == EAGAIN || error == EINTR ? ncclSuccess
                                                       : fail(connection->sends ? "send" : "receive", error);
}

/* ---- 5. The table ---- */

__attribute__((visibility("default"))) const ncclNet_v12_t ncclNetPlugin_v12 = {
    .name = "Unix",
    .init = init,
    .devices = count_devices,
    .getProperties = get_properties,
    .listen = listen_on,
    .connect = connect_to,
    .accept = accept_on,
    .regMr = register_memory,
    .deregMr = deregister_memory,
    .isend = post_send,
    .irecv = post_receive,
    .test = test,
    .closeSend = close_connection,
    .closeRecv = close_connection,
    .closeListen = close_connection,
    .finalize = finalize,
};
