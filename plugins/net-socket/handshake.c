#include "plugins/net-socket/handshake.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-socket/stream.h"

#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

enum { TICKET_BYTES = 16, MAX_CALLERS = 16 };
/* Changes with the wire format. */
static const char handle_magic[8] = "TuttiS1";

struct handle {
    char magic[sizeof handle_magic];
    struct tutti_address address;
    uint8_t ticket[TICKET_BYTES];
};
_Static_assert(sizeof(struct handle) <= NCCL_NET_HANDLE_MAXSIZE, "the handle is too large");

struct attempt {
    struct attempt *next;
    struct handle handle;
    int fd;
    size_t sent;
};

struct tutti_dialer {
    pthread_mutex_t lock;
    struct attempt *attempts;
};

/* A connection that has yet to show the whole ticket. */
struct caller {
    int fd;
    size_t received;
    uint8_t ticket[TICKET_BYTES];
};

struct listener {
    int fd;
    struct handle handle;
    size_t arrivals;
    struct caller callers[MAX_CALLERS];
};

struct tutti_dialer *tutti_dialer_create(void) {
    struct tutti_dialer *dialer = calloc(1, sizeof *dialer);
    if (dialer)
        pthread_mutex_init(&dialer->lock, NULL);
    return dialer;
}

void tutti_dialer_destroy(struct tutti_dialer *dialer) {
    while (dialer->attempts) {
        struct attempt *attempt = dialer->attempts;
        dialer->attempts = attempt->next;
        tutti_fd_close(attempt->fd);
        free(attempt);
    }
    pthread_mutex_destroy(&dialer->lock);
    free(dialer);
}

/* Returns an errno value: 0 once the ticket is sent, when *fd is the caller's. */
static int advance_attempt(struct tutti_dialer *dialer, const struct handle *handle, int *fd) {
    struct attempt **place = &dialer->attempts;
    while (*place && memcmp((*place)->handle.ticket, handle->ticket, TICKET_BYTES) != 0)
        place = &(*place)->next;
    if (!*place) {
        *place = malloc(sizeof **place);
        if (!*place)
            return ENOMEM;
        **place = (struct attempt){.handle = *handle, .fd = tutti_tcp_connect(&handle->address)};
    }
    struct attempt *attempt = *place;
    ssize_t sent = attempt->fd < 0
                       ? -1
                       : send(attempt->fd, handle->ticket + attempt->sent, TICKET_BYTES - attempt->sent, MSG_NOSIGNAL);
    int error = sent < 0 ? errno : 0;
    if (sent > 0)
        attempt->sent += (size_t)sent;
    if (attempt->fd >= 0 && attempt->sent < TICKET_BYTES && (!error || tutti_should_retry(error)))
        return EAGAIN;
    if (error)
        tutti_fd_close(attempt->fd);
    *fd = attempt->fd;
    *place = attempt->next;
    free(attempt);
    return error;
}

ncclResult_t tutti_dialer_connect(struct tutti_dialer *dialer, const struct tutti_interface *from, void *opaque,
                                  void **stream) {
    struct handle handle;
    memcpy(&handle, opaque, sizeof handle);
    *stream = NULL;
    if (memcmp(handle.magic, handle_magic, sizeof handle_magic) != 0)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage,
                                 "the peer's handle is not from this version of Tutti's socket plugin");
    int fd = -1;
    pthread_mutex_lock(&dialer->lock);
    int error = advance_attempt(dialer, &handle, &fd);
    pthread_mutex_unlock(&dialer->lock);
    if (error == EAGAIN)
        return ncclSuccess;
    if (error)
        return TUTTI_PLUGIN_FAIL(error == ECONNREFUSED ? ncclRemoteError : ncclSystemError,
                                 "cannot connect to %s: %s. Check NCCL_SOCKET_IFNAME (using %s, %s)",
                                 tutti_address_format(&handle.address).text, tutti_errno_text(error), from->name,
                                 tutti_address_format(&from->address).text);
    return tutti_stream_open(fd, &handle.address, true, stream);
}

ncclResult_t tutti_listener_open(const struct tutti_interface *on, void *opaque, void **opened) {
    struct handle handle = {.address = on->address};
    memcpy(handle.magic, handle_magic, sizeof handle_magic);
    if (getentropy(handle.ticket, TICKET_BYTES) != 0)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot get random bytes: %s", tutti_errno_text(errno));
    struct listener *listener = calloc(1, sizeof *listener);
    if (!listener)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a listener");
    listener->fd = tutti_tcp_listen(&handle.address);
    if (listener->fd < 0) {
        int error = errno;
        free(listener);
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot listen on %s (%s): %s", on->name,
                                 tutti_address_format(&on->address).text, tutti_errno_text(error));
    }
    for (int i = 0; i < MAX_CALLERS; i++)
        listener->callers[i].fd = -1;
    listener->handle = handle;
    memcpy(opaque, &handle, sizeof handle);
    *opened = listener;
    return ncclSuccess;
}

/* Drops a caller that hung up or showed another ticket. */
static bool shows_ticket(struct caller *caller, const uint8_t *ticket) {
    ssize_t got = recv(caller->fd, caller->ticket + caller->received, TICKET_BYTES - caller->received, 0);
    if (got < 0 && tutti_should_retry(errno))
        return false;
    if (got > 0) {
        caller->received += (size_t)got;
        if (caller->received < TICKET_BYTES)
            return false;
        if (memcmp(caller->ticket, ticket, TICKET_BYTES) == 0)
            return true;
    }
    tutti_fd_close(caller->fd);
    caller->fd = -1;
    return false;
}

static ncclResult_t admit(struct caller *caller, void **stream) {
    struct sockaddr_in6 remote = {0};
    socklen_t length = sizeof remote;
    struct tutti_address peer = {0};
    int fd = caller->fd;
    caller->fd = -1;
    if (getpeername(fd, (struct sockaddr *)&remote, &length) == 0)
        tutti_address_from((struct sockaddr *)&remote, &peer);
    return tutti_stream_open(fd, &peer, false, stream);
}

ncclResult_t tutti_listener_accept(void *opaque, void **stream, ncclNetDeviceHandle_v12_t **device_handle) {
    struct listener *listener = opaque;
    *stream = NULL;
    int fd = tutti_tcp_accept(listener->fd);
    if (fd < 0 && errno != EAGAIN)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot accept on %s: %s",
                                 tutti_address_format(&listener->handle.address).text, tutti_errno_text(errno));
    if (fd >= 0) {
        struct caller *oldest = &listener->callers[listener->arrivals++ % MAX_CALLERS];
        tutti_fd_close(oldest->fd);
        *oldest = (struct caller){.fd = fd};
    }
    for (struct caller *caller = listener->callers; caller < listener->callers + MAX_CALLERS; caller++)
        if (caller->fd >= 0 && shows_ticket(caller, listener->handle.ticket))
            return admit(caller, stream);
    return ncclSuccess;
}

ncclResult_t tutti_listener_close(void *opaque) {
    struct listener *listener = opaque;
    if (!listener)
        return ncclSuccess;
    for (int i = 0; i < MAX_CALLERS; i++)
        tutti_fd_close(listener->callers[i].fd);
    tutti_fd_close(listener->fd);
    free(listener);
    return ncclSuccess;
}
