#include "plugins/net-ib/events.h"

#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/common/thread.h"
#include "plugins/net-ib/completions.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

static struct {
    pthread_t thread;
    struct ib_device *devices;
    int count, stop_fd;
} reader;

#define LOG_EVENT(level, format, ...)                                                                                  \
    TUTTI_PLUGIN_LOG(level, "%s port %d" format, device->name, device->port, ##__VA_ARGS__)

/* A card tells each of its users about all of its ports, and may repeat itself. */
static void note_port_event(struct ib_device *device, const struct ibv_async_event *event) {
    bool is_down = event->event_type == IBV_EVENT_PORT_ERR;
    if (event->element.port_num != device->port)
        return;
    if (!is_down && event->event_type != IBV_EVENT_PORT_ACTIVE) {
        LOG_EVENT(NCCL_LOG_INFO, ": %s", ibv_event_type_str(event->event_type));
    } else if (is_down != device->was_down) {
        device->was_down = is_down;
        if (is_down)
            LOG_EVENT(NCCL_LOG_WARN, " has gone down");
        else
            LOG_EVENT(NCCL_LOG_INFO, " is up again");
    }
}

/* An event's queue cannot be destroyed until the event is acknowledged. A queue pair that fails ends its posted
 * receives with errors, from which its connection learns of it. */
static void note_event(struct ib_device *device, const struct ibv_async_event *event) {
    const char *text = ibv_event_type_str(event->event_type);
    switch (event->event_type) {
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
        note_port_event(device, event);
        break;
    case IBV_EVENT_DEVICE_FATAL:
        if (!atomic_exchange(&device->has_failed, true))
            LOG_EVENT(NCCL_LOG_WARN, ": the card has failed: %s", text);
        break;
    case IBV_EVENT_CQ_ERR:
        ib_completion_queue_break(event->element.cq->cq_context);
        LOG_EVENT(NCCL_LOG_WARN, ": a completion queue has failed: %s", text);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        LOG_EVENT(NCCL_LOG_WARN, ": queue pair %u has failed: %s", event->element.qp->qp_num, text);
        break;
    case IBV_EVENT_COMM_EST:
        break;
    default:
        LOG_EVENT(NCCL_LOG_INFO, ": event %d, %s", (int)event->event_type, text);
    }
}

/* Returns false if no more events can come, as when the card has been removed. */
static bool read_event(struct ib_device *device, short readiness) {
    struct ibv_async_event event;
    if (ibv_get_async_event(device->context, &event) != 0)
        return (errno == EAGAIN || errno == EINTR) && readiness == POLLIN;
    note_event(device, &event);
    ibv_ack_async_event(&event);
    return true;
}

static void *read_events(void *unused) {
    struct pollfd sources[IB_MAX_DEVICES + 1];
    for (int i = 0; i <= reader.count; i++)
        sources[i] =
            (struct pollfd){i < reader.count ? reader.devices[i].context->async_fd : reader.stop_fd, POLLIN, 0};
    while (!sources[reader.count].revents) {
        if (poll(sources, (nfds_t)reader.count + 1, -1) < 0 && errno != EINTR)
            break;
        for (int i = 0; i < reader.count; i++)
            if (sources[i].revents && !read_event(&reader.devices[i], sources[i].revents))
                sources[i].fd = -1;
    }
    return NULL;
}

ncclResult_t ib_events_start(struct ib_device *devices, int count) {
    reader.devices = devices;
    reader.count = count;
    /* An event that poll has seen is withdrawn if its queue is destroyed, and then a blocking read would wait. */
    for (int i = 0; i < count; i++)
        fcntl(devices[i].context->async_fd, F_SETFL, O_NONBLOCK);
    reader.stop_fd = tutti_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    int error = reader.stop_fd < 0 ? errno : tutti_plugin_thread_start(&reader.thread, "tutti-ib-events", read_events);
    if (!error)
        return ncclSuccess;
    tutti_fd_close(reader.stop_fd);
    return TUTTI_PLUGIN_FAIL(ncclSystemError, "cannot start a thread for the cards' events: %s",
                             tutti_errno_text(error));
}

void ib_events_stop(void) {
    eventfd_write(reader.stop_fd, 1);
    pthread_join(reader.thread, NULL);
    tutti_fd_close(reader.stop_fd);
}
