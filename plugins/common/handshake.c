#include "plugins/common/handshake.h"

#include "plugins/common/clock.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/common/loopback.h"
#include "plugins/common/retry.h"
#include "plugins/common/tuning.h"

#include <errno.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/random.h>

enum { TICKET_BYTES = 16, MAX_CALLERS = 16 };

struct handle {
    char protocol[8];
    struct tutti_address address;
    uint8_t ticket[TICKET_BYTES];
};
_Static_assert(sizeof(struct handle) == TUTTI_HANDSHAKE_HANDLE_BYTES, "the handle has changed size");

enum { ABANDONED_MS = 10000 };

struct attempt {
    struct attempt *next;
    struct handle handle;
    int fd; /* -1 between tries */
    size_t sent;
    double checked_ms; /* when it was last polled, or found to have a live socket */
    struct tutti_retry retry;
};

struct tutti_dialer {
    const char *protocol;
    struct tutti_retry_policy retries;
    pthread_mutex_t lock;
    struct attempt *attempts;
};

/* A connection that has yet to show the whole ticket. */
struct caller {
    int fd;
    size_t received;
    uint8_t ticket[TICKET_BYTES];
};

struct tutti_listener {
    int fd;
    struct handle handle;
    size_t arrivals;
    struct caller callers[MAX_CALLERS];
};

struct tutti_dialer *tutti_dialer_create(const char *protocol) {
    struct tutti_retry_policy retries = TUTTI_DEFAULT_RETRY_POLICY;
    tutti_plugin_tune_quietly("NCCL_SOCKET_RETRY_CNT", &retries.count);
    tutti_plugin_tune_quietly("NCCL_SOCKET_RETRY_SLEEP_MSEC", &retries.pause_ms);
    struct tutti_dialer *dialer = malloc(sizeof *dialer);
    if (dialer)
        *dialer = (struct tutti_dialer){.protocol = protocol, .retries = retries, .lock = PTHREAD_MUTEX_INITIALIZER};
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

/* Returns an errno value: 0 once the peer's kernel has the ticket, and EAGAIN until then. So a connection that has been
 * made here can be accepted there, whatever becomes of the link. A failure leaves no socket. */
static int send_ticket(struct attempt *attempt) {
    if (attempt->fd < 0) {
        attempt->sent = 0;
        attempt->fd = tutti_tcp_connect(&attempt->handle.address);
    }
    ssize_t sent = attempt->fd < 0 ? -1
                                   : send(attempt->fd, attempt->handle.ticket + attempt->sent,
                                          TICKET_BYTES - attempt->sent, MSG_NOSIGNAL);
    if (sent >= 0) {
        attempt->sent += (size_t)sent;
        return attempt->sent < TICKET_BYTES || tutti_tcp_unacknowledged(attempt->fd) ? EAGAIN : 0;
    }
    if (tutti_should_retry(errno))
        return EAGAIN;
    tutti_fd_close(attempt->fd);
    attempt->fd = -1;
    return errno;
}

/* A caller that probes a dead link gives many attempts up. One can begin again if it is wanted after all, unless the
 * listener may have taken its connection and be using it. */
static void drop_abandoned(struct tutti_dialer *dialer) {
    const double now = tutti_plugin_now_ms();
    for (struct attempt **place = &dialer->attempts, *attempt; (attempt = *place);) {
        bool is_stale = now - attempt->checked_ms >= ABANDONED_MS;
        if (is_stale)
            attempt->checked_ms = now;
        if (!is_stale || (attempt->sent && attempt->fd >= 0 && !tutti_tcp_has_ended(attempt->fd))) {
            place = &attempt->next;
            continue;
        }
        *place = attempt->next;
        tutti_fd_close(attempt->fd);
        free(attempt);
    }
}

/* Like send_ticket, with retries. On success *fd is the caller's. */
static int advance_attempt(struct tutti_dialer *dialer, const struct handle *handle, int *fd) {
    struct attempt **place = &dialer->attempts;
    while (*place && memcmp((*place)->handle.ticket, handle->ticket, TICKET_BYTES) != 0)
        place = &(*place)->next;
    if (!*place) {
        *place = malloc(sizeof **place);
        if (!*place)
            return ENOMEM;
        **place = (struct attempt){.handle = *handle, .fd = -1};
    }
    struct attempt *attempt = *place;
    attempt->checked_ms = tutti_plugin_now_ms();
    int error = tutti_retry_is_due(&attempt->retry) ? send_ticket(attempt) : EAGAIN;
    if (error == EAGAIN)
        return EAGAIN;
    if (error && tutti_retry_after(&attempt->retry, dialer->retries, error)) {
        TUTTI_PLUGIN_LOG(NCCL_LOG_INFO, "cannot connect to %s yet: %s", tutti_address_format(&handle->address).text,
                         tutti_errno_text(error));
        return EAGAIN;
    }
    *fd = attempt->fd;
    *place = attempt->next;
    free(attempt);
    return error;
}

ncclResult_t tutti_dialer_connect(struct tutti_dialer *dialer, const struct tutti_interface *from, const void *opaque,
                                  struct tutti_line *line) {
    struct handle handle;
    memcpy(&handle, opaque, sizeof handle);
    *line = (struct tutti_line){-1, handle.address};
    if (strncmp(handle.protocol, dialer->protocol, sizeof handle.protocol) != 0)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "the peer's handle is not from this version of this plugin");
    int fd = -1;
    pthread_mutex_lock(&dialer->lock);
    int error = advance_attempt(dialer, &handle, &fd);
    drop_abandoned(dialer);
    pthread_mutex_unlock(&dialer->lock);
    if (error == EAGAIN)
        return ncclSuccess;
    if (error)
        return TUTTI_PLUGIN_FAIL(error == ECONNREFUSED ? ncclRemoteError : ncclSystemError,
                                 "cannot connect to %s: %s. Check NCCL_SOCKET_IFNAME (using %s, %s)",
                                 tutti_address_format(&handle.address).text, tutti_errno_text(error), from->name,
                                 tutti_address_format(&from->address).text);
    line->fd = fd;
    return ncclSuccess;
}

bool tutti_handle_address(const void *opaque, const char *protocol, struct tutti_address *address) {
    struct handle handle;
    memcpy(&handle, opaque, sizeof handle);
    *address = handle.address;
    return strncmp(handle.protocol, protocol, strlen(protocol)) == 0;
}

ncclResult_t tutti_listener_open(const char *protocol, const struct tutti_interface *on, void *opaque,
                                 struct tutti_listener **opened) {
    struct handle handle = {.address = on->address};
    strncpy(handle.protocol, protocol, sizeof handle.protocol - 1);
    if (getentropy(handle.ticket, TICKET_BYTES) != 0)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot get random bytes: %s", tutti_errno_text(errno));
    struct tutti_listener *listener = calloc(1, sizeof *listener);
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

static ncclResult_t admit(struct caller *caller, struct tutti_line *line) {
    struct sockaddr_in6 remote = {0};
    socklen_t length = sizeof remote;
    line->fd = caller->fd;
    caller->fd = -1;
    if (getpeername(line->fd, (struct sockaddr *)&remote, &length) == 0)
        tutti_address_from((struct sockaddr *)&remote, &line->peer);
    return ncclSuccess;
}

ncclResult_t tutti_listener_accept(struct tutti_listener *listener, struct tutti_line *line) {
    *line = (struct tutti_line){.fd = -1};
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
            return admit(caller, line);
    return ncclSuccess;
}

void tutti_listener_close(struct tutti_listener *listener) {
    if (!listener)
        return;
    for (int i = 0; i < MAX_CALLERS; i++)
        tutti_fd_close(listener->callers[i].fd);
    tutti_fd_close(listener->fd);
    free(listener);
}

ncclResult_t tutti_plugin_interfaces(struct tutti_interfaces *interfaces) {
    struct tutti_interface_request request = {.filter = tutti_plugin_setting("NCCL_SOCKET_IFNAME")};
    if (tutti_plugin_setting_is("NCCL_SOCKET_FAMILY", "AF_INET"))
        request.family = AF_INET;
    else if (tutti_plugin_setting_is("NCCL_SOCKET_FAMILY", "AF_INET6"))
        request.family = AF_INET6;
    struct tutti_address meeting_point;
    const char *comm_id = tutti_plugin_setting("NCCL_COMM_ID");
    if (comm_id && !tutti_address_resolve(comm_id, request.family, &meeting_point) &&
        !tutti_is_loopback_unasked(comm_id, &meeting_point))
        request.near = &meeting_point;

    ncclResult_t result = tutti_interfaces_choose(&request, interfaces);
    return result ? TUTTI_PLUGIN_FAIL(result, "%s", interfaces->problem) : ncclSuccess;
}
