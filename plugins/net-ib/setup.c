#include "plugins/net-ib/setup.h"

#include "plugins/common/clock.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/common/tuning.h"
#include "plugins/net-ib/connection.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define PROTOCOL "TuttiI2"

enum { ABANDONED_MS = 1000 };

enum step { PREPARE, TELL, HEAR, JOIN, TELL_READY, HEAR_READY, DONE };
static const enum step senders_steps[] = {PREPARE, TELL, HEAR, JOIN, TELL_READY, DONE};
static const enum step receivers_steps[] = {HEAR, PREPARE, JOIN, TELL, HEAR_READY, DONE};

struct attempt {
    struct attempt *next;
    char handle[TUTTI_HANDSHAKE_HANDLE_BYTES];
    struct ib_connection *connection;
    const enum step *step;
    size_t moved;      /* bytes of the step */
    double checked_ms; /* when a sender was last polled, or found to have its peer still */
};

struct context {
    struct ib_settings settings;
    struct tutti_interface interface;
    struct tutti_dialer *dialer;
    pthread_mutex_t lock;
    struct attempt *attempts;
};

struct listener {
    struct tutti_listener *tcp;
    struct ib_device *device;
    struct ib_settings settings;
    struct attempt attempt;
};

ncclResult_t ib_init(void **opaque, uint64_t comm_id, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t logger,
                     ncclProfilerCallback_t profiler) {
    struct ib_settings settings;
    struct tutti_interfaces interfaces;
    tutti_plugin_set_logger(logger);
    ncclResult_t result = ib_settings_read(config, &settings);
    if (!result)
        result = ib_devices_acquire(&settings);
    if (result)
        return result;
    result = tutti_plugin_interfaces(&interfaces);
    struct context *context = result ? NULL : malloc(sizeof *context);
    struct tutti_dialer *dialer = context ? tutti_dialer_create(PROTOCOL) : NULL;
    if (!dialer) {
        free(context);
        ib_devices_release();
        return result ? result : TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a context");
    }
    *context = (struct context){settings, interfaces.list[0], dialer, PTHREAD_MUTEX_INITIALIZER, NULL};
    *opaque = context;
    return ncclSuccess;
}

ncclResult_t ib_finalize(void *opaque) {
    struct context *context = opaque;
    for (struct attempt *next; context->attempts; context->attempts = next) {
        next = context->attempts->next;
        ib_connection_close(context->attempts->connection);
        free(context->attempts);
    }
    tutti_dialer_destroy(context->dialer);
    free(context);
    ib_devices_release();
    return ncclSuccess;
}

/* True once all the bytes have moved. */
static bool exchange(struct attempt *attempt, bool tells, void *bytes, size_t size) {
    int fd = attempt->connection->line.fd;
    char *rest = (char *)bytes + attempt->moved;
    ssize_t moved =
        tells ? send(fd, rest, size - attempt->moved, MSG_NOSIGNAL) : recv(fd, rest, size - attempt->moved, 0);
    if (moved > 0)
        attempt->moved += (size_t)moved;
    else if (!moved || !tutti_should_retry(errno))
        ib_connection_fail(attempt->connection, ncclRemoteError, "the peer gave up during set-up: %s",
                           tutti_errno_text(moved ? errno : ECONNRESET));
    return attempt->moved == size;
}

static bool take_step(struct attempt *attempt) {
    struct ib_connection *connection = attempt->connection;
    switch (*attempt->step) {
    case PREPARE:
        if (!connection->sends && (!connection->peer.queue_pairs || connection->peer.queue_pairs > IB_MAX_QUEUE_PAIRS))
            return !ib_connection_fail(connection, ncclInternalError, "the peer asks for %d queue pairs",
                                       connection->peer.queue_pairs);
        return !(connection->failure = ib_connection_prepare(connection));
    case JOIN:
        return ib_connection_join(connection);
    case TELL:
        return exchange(attempt, true, &connection->own, sizeof connection->own);
    case HEAR:
        return exchange(attempt, false, &connection->peer, sizeof connection->peer);
    default:
        return exchange(attempt, *attempt->step == TELL_READY, &(char){0}, 1);
    }
}

/* Once it has ended, well or badly, the attempt has no connection. */
static ncclResult_t advance(struct attempt *attempt, void **made) {
    for (; *attempt->step != DONE && take_step(attempt); attempt->step++)
        attempt->moved = 0;
    ncclResult_t result = attempt->connection->failure;
    if (result) {
        ib_connection_close(attempt->connection);
    } else if (*attempt->step == DONE) {
        tutti_fd_close(attempt->connection->line.fd);
        attempt->connection->line.fd = -1;
        *made = attempt->connection;
    }
    if (result || *made)
        attempt->connection = NULL;
    return result;
}

static ncclResult_t find_working_device(int index, struct ib_device **device) {
    struct ibv_port_attr port;
    tutti_plugin_give_kept_warnings();
    ncclResult_t result = ib_device_get(index, device);
    return result ? result : ib_device_check_port(*device, &port);
}

static ncclResult_t begin_attempt(struct context *context, int index, const void *handle, struct attempt **begun) {
    struct ib_device *device = NULL;
    struct tutti_line line;
    ncclResult_t result = find_working_device(index, &device);
    if (!result)
        result = tutti_dialer_connect(context->dialer, &context->interface, handle, &line);
    if (result || line.fd < 0)
        return result;
    struct ib_connection *connection = ib_connection_create(device, &context->settings, true, line);
    struct attempt *attempt = connection ? malloc(sizeof *attempt) : NULL;
    if (!attempt) {
        ib_connection_close(connection);
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a connection");
    }
    *attempt = (struct attempt){.connection = connection, .step = senders_steps};
    memcpy(attempt->handle, handle, sizeof attempt->handle);
    *begun = attempt;
    return ncclSuccess;
}

/* The ABI cannot cancel an attempt, and a caller that probes a dead link gives many up. One whose peer has hung up
 * could only fail, as it still does if it is wanted after all: the listener is gone. */
static void drop_abandoned(struct context *context) {
    const double now = tutti_plugin_now_ms();
    for (struct attempt **link = &context->attempts, *attempt; (attempt = *link);) {
        bool is_stale = now - attempt->checked_ms >= ABANDONED_MS;
        if (is_stale && tutti_tcp_has_ended(attempt->connection->line.fd)) {
            *link = attempt->next;
            ib_connection_close(attempt->connection);
            free(attempt);
            continue;
        }
        if (is_stale)
            attempt->checked_ms = now;
        link = &attempt->next;
    }
}

ncclResult_t ib_connect(void *opaque, int device, void *handle, void **connection,
                        ncclNetDeviceHandle_v12_t **device_handle) {
    struct context *context = opaque;
    *connection = NULL;
    pthread_mutex_lock(&context->lock);
    struct attempt **link = &context->attempts;
    while (*link && memcmp((*link)->handle, handle, TUTTI_HANDSHAKE_HANDLE_BYTES) != 0)
        link = &(*link)->next;
    ncclResult_t result = *link ? ncclSuccess : begin_attempt(context, device, handle, link);
    struct attempt *attempt = *link;
    if (attempt) {
        result = advance(attempt, connection);
        attempt->checked_ms = tutti_plugin_now_ms();
    }
    if (attempt && !attempt->connection) {
        *link = attempt->next;
        free(attempt);
    }
    drop_abandoned(context);
    pthread_mutex_unlock(&context->lock);
    return result;
}

ncclResult_t ib_listen(void *opaque, int device, void *handle, void **opened) {
    const struct context *context = opaque;
    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return TUTTI_PLUGIN_FAIL(ncclSystemError, "out of memory for a listener");
    *listener = (struct listener){.settings = context->settings};
    ncclResult_t result = find_working_device(device, &listener->device);
    if (!result)
        result = tutti_listener_open(PROTOCOL, &context->interface, handle, &listener->tcp);
    if (result)
        free(listener);
    else
        *opened = listener;
    return result;
}

ncclResult_t ib_accept(void *opaque, void **connection, ncclNetDeviceHandle_v12_t **device_handle) {
    struct listener *listener = opaque;
    *connection = NULL;
    if (!listener->attempt.connection) {
        struct tutti_line line;
        ncclResult_t result = tutti_listener_accept(listener->tcp, &line);
        if (result || line.fd < 0)
            return result;
        listener->attempt =
            (struct attempt){.connection = ib_connection_create(listener->device, &listener->settings, false, line),
                             .step = receivers_steps};
    }
    return listener->attempt.connection ? advance(&listener->attempt, connection) : ncclSystemError;
}

ncclResult_t ib_close_listener(void *opaque) {
    struct listener *listener = opaque;
    if (listener) {
        ib_connection_close(listener->attempt.connection);
        tutti_listener_close(listener->tcp);
    }
    free(listener);
    return ncclSuccess;
}
