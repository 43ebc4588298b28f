#include "tools/tutti/check_side.h"

#include "core/util/system.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { HANDLE_GUARD_BYTES = 4096, GUARD = 0x5a };

void end_side(struct side *side, int status, const char *format, ...) {
    va_list arguments;
    side->record->failed_at = tutti_real_time();
    va_start(arguments, format);
    vsnprintf(side->record->remark, sizeof side->record->remark, format, arguments);
    va_end(arguments);
    fflush(NULL);
    _exit(status);
}

ncclResult_t leave_call(struct side *side, ncclResult_t result) {
    side->record->call = NULL;
    return result;
}

void require_success(struct side *side, const char *name, ncclResult_t result) {
    if (result)
        violation(side, "%s failed with result %d: %s", name, (int)result, tutti_network_take_warning(result));
}

void start_plugin(struct side *side, const char *item) {
    struct tutti_network_request request = {
        .settings = side->settings, .comm_id = 1, .traffic_class = NCCL_NET_TRAFFIC_CLASS_UNDEF};
    char reason[TUTTI_MESSAGE_BYTES];
    if (CALL(side, "init", tutti_network_try(&request, item, &side->network, reason)))
        violation(side, "%s", reason);
    if (side->device >= side->network.device_count)
        violation(side, "it has no device %d among its %d", side->device, side->network.device_count);
    if (side->device < 0)
        side->device = side->network.usable[0];
    MUST(side, "getProperties", tutti_plugin_properties(&side->network.plugin, side->device, &side->properties));
    if (!side->properties.maxP2pBytes)
        side->properties.maxP2pBytes = TUTTI_INT_ABI_MAX_BYTES;
}

void tell(struct side *side, const void *bytes, size_t size) {
    if (TEMP_FAILURE_RETRY(send(side->partner, bytes, size, MSG_NOSIGNAL)) != (ssize_t)size)
        violation(side, "the other side ended early");
}

void hear(struct side *side, void *bytes, size_t size) {
    if (TEMP_FAILURE_RETRY(recv(side->partner, bytes, size, 0)) != (ssize_t)size)
        violation(side, "the other side ended early");
}

void meet(struct side *side) {
    char byte = 0;
    tell(side, &byte, 1);
    hear(side, &byte, 1);
}

bool keep_waiting(const struct side *side, int64_t *since) {
    int64_t now = tutti_real_time();
    if (!*since)
        *since = now;
    if (now - *since > 20 * TUTTI_MICROSECOND)
        sched_yield();
    return now - *since < side->patience;
}

struct link begin_link(struct side *side, bool sends) {
    struct link link = {.side = side, .sends = sends};
    if (sends) {
        hear(side, link.handle, sizeof link.handle);
        return link;
    }
    _Alignas(max_align_t) unsigned char space[sizeof link.handle + HANDLE_GUARD_BYTES] = {0};
    memset(space + sizeof link.handle, GUARD, HANDLE_GUARD_BYTES);
    MUST(side, "listen", side->network.plugin.listen(&side->network.plugin, side->device, space, &link.listener));
    if (!link.listener)
        violation(side, "listen gave no listener");
    for (size_t at = sizeof link.handle; at < sizeof space; at++)
        if (space[at] != GUARD)
            violation(side, "listen wrote byte %zu of a handle that has %zu", at, sizeof link.handle);
    tell(side, space, sizeof link.handle);
    return link;
}

bool try_link(struct link *link) {
    const struct tutti_plugin *plugin = &link->side->network.plugin;
    if (link->connection)
        return true;
    if (link->sends)
        MUST(link->side, "connect", plugin->connect(plugin, link->side->device, link->handle, &link->connection));
    else
        MUST(link->side, "accept", plugin->accept(plugin, link->listener, &link->connection));
    return link->connection != NULL;
}

void finish_link(struct link *link, size_t size) {
    struct side *side = link->side;
    for (int64_t since = 0; !try_link(link);)
        if (!keep_waiting(side, &since))
            violation(side, "%s never gave a connection", link->sends ? "connect" : "accept");
    link->size = size;
    link->memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (link->memory == MAP_FAILED)
        violation(side, "there is no memory for %zu bytes of messages", size);
    MUST(side, "regMr",
         side->network.plugin.regMr(&side->network.plugin, link->connection, link->memory, size, NCCL_PTR_HOST,
                                    &link->mhandle));
}

struct link open_link(struct side *side, bool sends, size_t size) {
    struct link link = begin_link(side, sends);
    finish_link(&link, size);
    return link;
}

void close_listener(struct link *link) {
    if (link->listener)
        MUST(link->side, "closeListen", link->side->network.plugin.closeListen(link->listener));
    link->listener = NULL;
}

void close_link(struct link *link) {
    const struct tutti_plugin *plugin = &link->side->network.plugin;
    MUST(link->side, "deregMr", plugin->deregMr(link->connection, link->mhandle));
    MUST(link->side, link->sends ? "closeSend" : "closeRecv",
         tutti_plugin_close(plugin, link->connection, link->sends));
    close_listener(link);
    munmap(link->memory, link->size);
}

void abandon_link(struct link *link) {
    const struct tutti_plugin *plugin = &link->side->network.plugin;
    CALL(link->side, "deregMr", plugin->deregMr(link->connection, link->mhandle));
    CALL(link->side, link->sends ? "closeSend" : "closeRecv",
         tutti_plugin_close(plugin, link->connection, link->sends));
    close_listener(link);
}

ncclResult_t try_post(struct link *link, const struct piece *pieces, int count, void **request) {
    const struct tutti_plugin *plugin = &link->side->network.plugin;
    if (link->sends)
        return CALL(link->side, "isend",
                    plugin->isend(plugin, link->connection, link->memory + pieces->offset, pieces->size, pieces->tag,
                                  link->mhandle, request));
    void *data[TUTTI_MAX_GROUPED_RECEIVES], *mhandles[TUTTI_MAX_GROUPED_RECEIVES];
    size_t sizes[TUTTI_MAX_GROUPED_RECEIVES];
    int tags[TUTTI_MAX_GROUPED_RECEIVES];
    for (int i = 0; i < count; i++) {
        data[i] = link->memory + pieces[i].offset;
        sizes[i] = pieces[i].size;
        tags[i] = pieces[i].tag;
        mhandles[i] = link->mhandle;
    }
    return CALL(link->side, "irecv",
                plugin->irecv(plugin, link->connection, count, data, sizes, tags, mhandles, request));
}

void *post(struct link *link, const struct piece *pieces, int count) {
    const char *name = link->sends ? "isend" : "irecv";
    void *request = NULL;
    for (int64_t since = 0;;) {
        require_success(link->side, name, try_post(link, pieces, count, &request));
        if (request)
            return request;
        if (!keep_waiting(link->side, &since))
            violation(link->side, "%s kept answering \"not yet\" for a message of %zu bytes", name, pieces->size);
    }
}

ncclResult_t try_test(struct link *link, void *request, bool *done, int *sizes) {
    int flag = 0, unused[TUTTI_MAX_GROUPED_RECEIVES];
    ncclResult_t result =
        CALL(link->side, "test", link->side->network.plugin.test(request, &flag, sizes ? sizes : unused));
    *done = !result && flag;
    return result;
}

void complete(struct link *link, void *request, int *sizes) {
    bool done;
    for (int64_t since = 0;;) {
        require_success(link->side, "test", try_test(link, request, &done, sizes));
        if (done)
            return;
        if (!keep_waiting(link->side, &since))
            violation(link->side, "a %s never completed", link->sends ? "send" : "receive");
    }
}

/* Never 0, which is what untouched memory holds. */
static unsigned char byte_at(size_t index, size_t number) {
    return (unsigned char)((index + index / 251 + number * 37) % 255 + 1);
}

void fill_piece(struct link *link, struct piece piece, size_t number) {
    for (size_t i = 0; i < piece.size; i++)
        link->memory[piece.offset + i] = link->sends ? byte_at(i, number) : 0;
}

void check_piece(struct link *link, struct piece piece, size_t number) {
    for (size_t i = 0; i < piece.size && !link->sends; i++)
        if (link->memory[piece.offset + i] != byte_at(i, number))
            violation(link->side, "message %zu, of %zu bytes, is wrong at byte %zu", number, piece.size, i);
}
