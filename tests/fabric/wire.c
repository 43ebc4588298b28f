/* The model plugin's messages. A send writes its bytes at once, and the clock says when either end may know of it. */
#include "tests/fabric/plugin.h"

#include <sys/uio.h>

enum { DEPTH = NCCL_NET_MAX_REQUESTS, BYTES_PER_LATENCY = 250000 };

static bool was_down(const struct model_device *device, int64_t start, int64_t end) {
    int64_t cut_at = device->cut_at, restored_at = device->restored_at;
    return cut_at && cut_at <= end && (restored_at < cut_at || start < restored_at);
}

bool model_is_cut(const struct model_connection *connection, int64_t start, int64_t end) {
    const struct model_device *devices = model.fabric->devices;
    return was_down(&devices[connection->from], start, end) || was_down(&devices[connection->to], start, end);
}

/* Decides the fate of the messages that are due, once and in order, so that both ends agree on it. Gives `arrived`. */
static uint64_t settle(struct model_connection *connection, int64_t now) {
    for (;;) {
        uint64_t arrived = connection->arrived;
        if (arrived & MODEL_BROKEN || arrived == connection->sent)
            return arrived;
        const struct model_slot *slot = &connection->slots[arrived % DEPTH];
        int64_t arrives_at = slot->arrives_at;
        if (arrives_at > now && arrived == connection->arrived)
            return arrived;
        bool is_lost = model_is_cut(connection, slot->sent_at, arrives_at);
        atomic_compare_exchange_strong(&connection->arrived, &arrived, is_lost ? arrived | MODEL_BROKEN : arrived + 1);
    }
}

static ncclResult_t break_connection(struct model_end *end, int64_t now) {
    struct model_connection *connection = end->connection;
    end->has_failed = true;
    settle(connection, now);
    connection->arrived |= MODEL_BROKEN;
    return MODEL_FAIL(ncclRemoteError, "transport retry counter exceeded on model%d", connection->from % MODEL_DEVICES);
}

/* Queues a transfer at one side of a device, and gives the time of its last byte. */
static int64_t occupy(_Atomic int64_t *until, int64_t start, int64_t duration) {
    int64_t busy = *until, end;
    do
        end = (busy > start ? busy : start) + duration;
    while (!atomic_compare_exchange_weak(until, &busy, end));
    return end;
}

static int64_t count_watched(const char *data, size_t size) {
    int64_t start = (int64_t)(uintptr_t)data;
    return start >= model.process->watch_start && start + (int64_t)size <= model.process->watch_end ? (int64_t)size : 0;
}

/* Gives whether this is the message that cuts the device. */
static bool count_message(const struct model_connection *connection, const char *data, size_t size) {
    struct model_device *from = &model.fabric->devices[connection->from];
    int64_t bytes = atomic_fetch_add(&from->bytes, (int64_t)size) + (int64_t)size, limit = from->cut_after;
    from->messages++;
    from->small_messages += size <= MODEL_SMALL_BYTES;
    if (connection->from % MODEL_DEVICES != connection->to % MODEL_DEVICES)
        from->crossed_bytes += (int64_t)size;
    model.process->watched_sent += count_watched(data, size);
    return limit && bytes >= limit && atomic_compare_exchange_strong(&from->cut_after, &limit, 0);
}

/* The flag is raised before is_closed is read, and closeRecv does the reverse, so nothing is written after a close. */
static bool write_to_receiver(struct model_connection *connection, void *from, void *to, size_t size) {
    pid_t receiver = (pid_t)model.fabric->processes[connection->receiver].pid;
    connection->is_being_written = true;
    bool is_written =
        !size || connection->is_closed ||
        process_vm_writev(receiver, &(struct iovec){from, size}, 1, &(struct iovec){to, size}, 1, 0) == (ssize_t)size;
    connection->is_being_written = false;
    return is_written;
}

ncclResult_t model_send(void *comm, void *data, size_t size, int tag, void *handle, void *profile, void **out) {
    struct model_end *end = comm;
    struct model_connection *connection = end->connection;
    struct model_request *request = &end->requests[connection->sent % DEPTH];
    struct model_slot *slot = &connection->slots[connection->sent % DEPTH];
    struct model_device *from = &model.fabric->devices[connection->from], *to = &model.fabric->devices[connection->to];
    int64_t start = model_now(), duration = model.latency * (int64_t)size / BYTES_PER_LATENCY;
    void *source;
    *out = NULL;
    if (connection->arrived & MODEL_BROKEN || model_is_cut(connection, start, start))
        return break_connection(end, start);
    if (request->end || connection->is_closed || connection->advertised == connection->sent ||
        slot->advertised_at + model.latency > start)
        return ncclSuccess;
    if (size > slot->room)
        return MODEL_FAIL(ncclInvalidUsage, "%zu bytes do not fit a receive of %zu", size, slot->room);
    ncclResult_t result = model_locate(end, handle, data, size, &source);
    if (result)
        return result;

    bool cuts = count_message(connection, data, size), is_torn = cuts && !from->cut_spares_message;
    if (!write_to_receiver(connection, source, slot->buffer, is_torn ? size / 2 : size))
        return MODEL_FAIL(ncclRemoteError, "cannot write to the receiver's buffer");
    int64_t left = occupy(&from->sends_until, start, duration);
    int64_t arrives_at = occupy(&to->receives_until, left - duration, duration) + model.latency;
    if (cuts)
        from->cut_at = is_torn ? left : arrives_at + 1;
    slot->sent_at = start;
    slot->arrives_at = arrives_at;
    slot->size = size;
    *request = (struct model_request){end, connection->sent, start, arrives_at + model.latency, data, size};
    request->done_at += size <= MODEL_SMALL_BYTES ? model.fabric->small_delay : 0;
    connection->sent++;
    *out = request;
    return ncclSuccess;
}

ncclResult_t model_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **handles,
                           void **profiles, void **out) {
    struct model_end *end = comm;
    struct model_connection *connection = end->connection;
    struct model_request *request = &end->requests[connection->advertised % DEPTH];
    struct model_slot *slot = &connection->slots[connection->advertised % DEPTH];
    *out = NULL;
    if (count != 1)
        return MODEL_FAIL(ncclInvalidArgument, "a receive takes 1 buffer, not %d", count);
    if (request->end)
        return ncclSuccess;
    ncclResult_t result = model_locate(end, *handles, *data, *sizes, &slot->buffer);
    if (result)
        return result;
    slot->room = *sizes;
    slot->advertised_at = model_now();
    *request = (struct model_request){.end = end, .number = connection->advertised, .data = *data};
    connection->advertised++;
    model_raise(&model.fabric->devices[connection->to].most_posted, ++end->unfinished);
    *out = request;
    return ncclSuccess;
}

/* A receiver hears nothing of a cut: only the sender's request fails, and it may do so after its message arrived. */
ncclResult_t model_test(void *pending, int *done, int *size) {
    struct model_request *request = pending;
    struct model_end *end = request->end;
    struct model_connection *connection = end->connection;
    int64_t now = model_now();
    bool has_arrived = (settle(connection, now) & ~MODEL_BROKEN) > request->number;
    *done = 0;
    if (end->sends ? request->done_at > now : !has_arrived)
        return ncclSuccess;
    if (end->sends && (!has_arrived || model_is_cut(connection, request->sent_at, request->done_at)))
        return break_connection(end, now);
    if (!end->sends) {
        request->size = connection->slots[request->number % DEPTH].size;
        model.process->watched_received += count_watched(request->data, request->size);
        end->unfinished--;
    }
    *done = 1;
    if (size)
        *size = (int)request->size;
    request->end = NULL;
    return ncclSuccess;
}
