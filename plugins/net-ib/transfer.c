#include "plugins/net-ib/transfer.h"

#include "plugins/common/clock.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/host.h"
#include "plugins/net-ib/connection.h"
#include "plugins/net-ib/memory.h"

#include <errno.h>
#include <sched.h>
#include <string.h>

enum { SMALLEST_CHUNK = 16 * 1024, CHUNK_ALIGNMENT = 128, BULK_UNIT = 4096 };
enum { DRAIN_MS = 1000 }; /* only a card that does not flush its queues takes this long */
/* Nothing waits for an advert's completion, but a send queue frees its entries only up to one that is signalled. */
enum { ADVERTS_PER_SIGNAL = 16 };
_Static_assert(IB_ADVERTS + ADVERTS_PER_SIGNAL <= IB_ADVERTS_IN_FLIGHT, "unsignalled adverts could hold up a receive");

/* A chunk's immediate data. No chunks means that the message was too large, and is not coming. */
union notice {
    uint32_t word;
    struct {
        uint32_t request : 5, buffer : 3, chunks : 5;
        uint32_t bulk : 19; /* how many BULK_UNITs of the chunk came just before, in a write without immediate data */
    };
};
_Static_assert(IB_ADVERTS == 1 << 5 && IB_MAX_RECEIVES == 1 << 3 && IB_MAX_QUEUE_PAIRS < 1 << 5 &&
                   IB_MAX_MESSAGE / BULK_UNIT < 1 << 19,
               "a notice's fields do not fit");

static ncclResult_t fail_to_post(struct ib_connection *connection, int error) {
    return ib_connection_fail(connection, ncclSystemError, "cannot post a work request: %s", tutti_errno_text(error));
}

static void take_chunk(struct ib_connection *connection, const struct ib_completion *completion) {
    union notice notice = {completion->immediate};
    struct ib_request *request = &connection->requests[notice.request];
    int error = ib_expect_chunk(connection, (unsigned)(completion->work - IB_CHUNK_CAME));
    if (error)
        fail_to_post(connection, error);
    if (!request->connection || !request->awaited || notice.buffer >= request->count) {
        ib_connection_fail(connection, ncclInternalError, "the peer wrote to a buffer that was not on offer");
    } else if (!notice.chunks) {
        ib_connection_fail(connection, ncclInvalidUsage, "a message does not fit its receive of %u bytes",
                           connection->mailbox->adverts[notice.request].buffers[notice.buffer].size);
    } else {
        request->sizes[notice.buffer] += notice.bulk * BULK_UNIT + (int)completion->size;
        request->awaited -= ++request->chunks[notice.buffer] == notice.chunks;
    }
}

static bool is_flush(const struct ib_connection *connection, ptrdiff_t request) {
    return !connection->sends && request >= IB_ADVERTS && request < IB_ADVERTS + IB_FLUSHES;
}

static void take_error(struct ib_connection *connection, const struct ib_completion *completion) {
    if (!connection->first_error.status)
        connection->first_error = *completion;
    if (completion->work >= IB_CHUNK_CAME)
        connection->flushed_pairs |= 1u << (completion->work - IB_CHUNK_CAME);
    connection->cannot_flush |= is_flush(connection, completion->work);
}

static void take_completion(struct ib_connection *connection, const struct ib_completion *completion) {
    if (completion->status != IBV_WC_SUCCESS)
        take_error(connection, completion);
    else if (completion->work >= IB_CHUNK_CAME)
        take_chunk(connection, completion);
    else if (completion->work == IB_ADVERT_CAME)
        connection->adverts_come++;
    else if (completion->work == IB_ADVERTS_SENT)
        connection->adverts_acknowledged += ADVERTS_PER_SIGNAL;
    else if (completion->work != IB_UNSIGNALLED && !--connection->requests[completion->work].awaited)
        connection->sends_in_flight -= connection->sends;
}

static void take_completions(struct ib_connection *connection) {
    bool works = ib_inbox_fill(connection->inbox) && !connection->device->has_failed;
    for (struct ib_completion completion; ib_inbox_take(connection->inbox, &completion);)
        take_completion(connection, &completion);
    connection->has_lost_queue = !works;
}

/* A message whose send completes must not be reported lost, and the other queue pairs would go on acknowledging chunks.
 * So a receiver that has failed stops them all. Each has receives posted, which complete in order, so the first that
 * comes back flushed follows all that arrived. */
static void stop_receiving(struct ib_connection *connection) {
    unsigned stopped = 0;
    connection->is_stopped = true;
    for (unsigned pair = 0; pair < connection->own.queue_pairs; pair++)
        if (!ibv_modify_qp(connection->queue_pairs[pair], &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE))
            stopped |= 1u << pair;
    const double deadline = tutti_plugin_now_ms() + DRAIN_MS;
    for (bool is_late = false; !is_late; sched_yield()) {
        is_late = tutti_plugin_now_ms() > deadline;
        take_completions(connection);
        if (!(stopped & ~connection->flushed_pairs) || connection->has_lost_queue)
            break;
    }
}

static void poll_completions(struct ib_connection *connection) {
    take_completions(connection);
    if (!connection->sends && !connection->is_stopped &&
        (connection->first_error.status || connection->failure || connection->has_lost_queue))
        stop_receiving(connection);
}

/* The library takes a failure's cause from what the failing call has logged on its thread. So an error that a poll has
 * found is logged here, by the call that returns it. */
static ncclResult_t check_health(struct ib_connection *connection) {
    enum ibv_wc_status status = connection->first_error.status;
    if (connection->failure || (status == IBV_WC_SUCCESS && !connection->has_lost_queue))
        return connection->failure;
    if (status == IBV_WC_SUCCESS)
        return ib_connection_fail(connection, ncclSystemError, "the %s has failed",
                                  connection->device->has_failed ? "card" : "completion queue");
    return ib_connection_fail(
        connection,
        status == IBV_WC_RETRY_EXC_ERR || status == IBV_WC_REM_ACCESS_ERR ? ncclRemoteError : ncclSystemError,
        "a work request ended with status %d, %s (vendor error %#x)%s", (int)status, ibv_wc_status_str(status),
        connection->first_error.vendor_error,
        status == IBV_WC_RETRY_EXC_ERR ? ". The peer or the link is down, or needs longer than NCCL_IB_TIMEOUT" : "");
}

/* Null if those from `first` up to `end` are all taken. */
static struct ib_request *find_request(struct ib_connection *connection, unsigned first, unsigned end) {
    for (unsigned tries = 0; tries < end - first; tries++) {
        struct ib_request *request = &connection->requests[first + connection->next_request++ % (end - first)];
        if (!request->connection)
            return request;
    }
    return NULL;
}

static ncclResult_t check_buffer(const struct ib_region *region, const char *data, size_t size) {
    if (size > IB_MAX_MESSAGE)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "a message of %zu bytes is over the limit of %zu", size,
                                 IB_MAX_MESSAGE);
    if (size && (!region || data < region->start || data + size > region->start + region->size))
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "%zu bytes at %p are not in the memory of their handle", size,
                                 (const void *)data);
    return ncclSuccess;
}

/* The buffer of the oldest advert that waits for this tag, or -1. */
static int find_buffer(struct ib_connection *connection, int tag) {
    if (connection->adverts_used == connection->adverts_come || connection->sends_in_flight == IB_SENDS_IN_FLIGHT)
        poll_completions(connection);
    const struct ib_advert *advert = &connection->mailbox->adverts[connection->adverts_used % IB_ADVERTS];
    for (uint32_t i = 0;
         connection->adverts_used < connection->adverts_come && i < advert->count && i < IB_MAX_RECEIVES; i++)
        if (advert->buffers[i].tag == tag && !(connection->buffers_filled >> i & 1))
            return (int)i;
    return -1;
}

struct target {
    uint64_t address;
    uint32_t key, size;
    union notice notice;
};

/* An advert's slot is given back before its last message goes, since that lets the receiver send another. */
static struct target take_buffer(struct ib_connection *connection, int index) {
    const struct ib_advert *advert = &connection->mailbox->adverts[connection->adverts_used % IB_ADVERTS];
    struct target target = {
        advert->buffers[index].address, advert->buffers[index].key, advert->buffers[index].size, {0}};
    target.notice.request = advert->request % IB_ADVERTS;
    target.notice.buffer = (unsigned)index % IB_MAX_RECEIVES;
    connection->buffers_filled |= 1u << index;
    if ((uint32_t)__builtin_popcount(connection->buffers_filled) == advert->count) {
        connection->buffers_filled = 0;
        int error = ib_expect_advert(connection, connection->adverts_used++);
        if (error)
            fail_to_post(connection, error);
    }
    return target;
}

/* Only a write without immediate data may be routed adaptively, so a large message's bulk goes ahead in such a write.
 *
 * The write with immediate data is always signalled. It may be the connection's last, and a later write that asked for
 * its acknowledgement would cost a round trip, and fail if the receiver had closed by then. */
static void write_chunk(struct ib_connection *connection, struct ib_request *request, const struct target *target,
                        const struct ib_region *region, const char *data, size_t offset, size_t size) {
    union notice notice = target->notice;
    notice.bulk = (size_t)*request->sizes > connection->split_above ? size / BULK_UNIT & ((1 << 19) - 1) : 0;
    uint32_t bulk = (uint32_t)notice.bulk * BULK_UNIT, rest = (uint32_t)size - bulk, key = size ? region->mr->lkey : 0;
    bool is_inline = rest && rest <= connection->max_inline && region->type == NCCL_PTR_HOST;
    struct ibv_send_wr last = {
        .wr_id = connection->inbox->first_id + (uint64_t)(request - connection->requests),
        .sg_list = &(struct ibv_sge){(uintptr_t)data + offset + bulk, rest, key},
        .num_sge = rest != 0,
        .opcode = IBV_WR_RDMA_WRITE_WITH_IMM,
        .send_flags = IBV_SEND_SIGNALED | (is_inline ? IBV_SEND_INLINE : 0),
        .imm_data = notice.word,
        .wr.rdma = {target->address + offset + (rest ? bulk : 0), target->key},
    };
    struct ibv_send_wr first = {
        .wr_id = connection->inbox->first_id + IB_UNSIGNALLED,
        .next = &last,
        .sg_list = &(struct ibv_sge){(uintptr_t)data + offset, bulk, key},
        .num_sge = 1,
        .opcode = IBV_WR_RDMA_WRITE,
        .wr.rdma = {target->address + offset, target->key},
    };
    struct ibv_send_wr *refused;
    int error = ibv_post_send(connection->queue_pairs[connection->next_pair++ % connection->own.queue_pairs],
                              bulk ? &first : &last, &refused);
    if (error)
        fail_to_post(connection, error);
}

ncclResult_t ib_send(void *comm, void *data, size_t size, int tag, void *mhandle, void *profile, void **handle) {
    struct ib_connection *connection = comm;
    ncclResult_t result = check_health(connection) ? connection->failure : check_buffer(mhandle, data, size);
    *handle = NULL;
    if (result)
        return result;
    int buffer = find_buffer(connection, tag);
    struct ib_request *request = buffer < 0 || connection->sends_in_flight == IB_SENDS_IN_FLIGHT
                                     ? NULL
                                     : find_request(connection, 0, IB_REQUESTS);
    if (check_health(connection) || !request)
        return connection->failure;
    connection->sends_in_flight++;
    struct target target = take_buffer(connection, buffer);
    size_t chunks = size / SMALLEST_CHUNK;
    chunks = !chunks ? 1 : chunks < connection->own.queue_pairs ? chunks : connection->own.queue_pairs;
    *request = (struct ib_request){.connection = connection, .awaited = (int)chunks, .count = 1, .sizes = {(int)size}};
    if (size > target.size) {
        write_chunk(connection, request, &target, NULL, NULL, 0, 0);
        return ib_connection_fail(connection, ncclInvalidUsage,
                                  "a message of %zu bytes does not fit its receive of %u bytes", size, target.size);
    }
    target.notice.chunks = chunks & 0x1f;
    size_t stride = size / chunks / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
    for (size_t i = 0; i < chunks; i++)
        write_chunk(connection, request, &target, mhandle, data, i * stride,
                    i + 1 < chunks ? stride : size - i * stride);
    *handle = connection->failure ? NULL : request;
    return connection->failure;
}

static ncclResult_t post_control(struct ib_connection *connection, struct ibv_qp *pair, struct ibv_send_wr work,
                                 const void *memory, size_t size) {
    struct ibv_sge place = {(uintptr_t)memory, (uint32_t)size, connection->mailbox_mr->lkey};
    struct ibv_send_wr *refused;
    work.wr_id += connection->inbox->first_id;
    work.sg_list = &place;
    work.num_sge = 1;
    int error = ibv_post_send(pair, &work, &refused);
    return error ? fail_to_post(connection, error) : ncclSuccess;
}

static bool can_advertise(const struct ib_connection *connection) {
    return connection->adverts_sent - connection->adverts_acknowledged < IB_ADVERTS_IN_FLIGHT;
}

ncclResult_t ib_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **mhandles, void **profiles,
                        void **handle) {
    struct ib_connection *connection = comm;
    ncclResult_t result = check_health(connection);
    *handle = NULL;
    if (count < 1 || count > IB_MAX_RECEIVES)
        return TUTTI_PLUGIN_FAIL(ncclInvalidArgument, "a receive takes 1 to %d buffers, not %d", IB_MAX_RECEIVES,
                                 count);
    for (int i = 0; i < count && !result; i++)
        result = check_buffer(mhandles[i], data[i], sizes[i]);
    if (!result && !can_advertise(connection)) {
        poll_completions(connection);
        result = check_health(connection);
    }
    struct ib_request *request = result || !can_advertise(connection) ? NULL : find_request(connection, 0, IB_ADVERTS);
    if (!request)
        return result;
    struct ib_advert *advert = &connection->mailbox->adverts[request - connection->requests];
    advert->request = (uint32_t)(request - connection->requests);
    advert->count = (uint32_t)count;
    for (int i = 0; i < count; i++) {
        advert->buffers[i].address = (uintptr_t)data[i];
        advert->buffers[i].key = sizes[i] ? ((struct ib_region *)mhandles[i])->mr->rkey : 0;
        advert->buffers[i].size = (uint32_t)sizes[i];
        advert->buffers[i].tag = tags[i];
    }
    size_t size = offsetof(struct ib_advert, buffers) + (size_t)count * sizeof *advert->buffers;
    bool is_signalled = (connection->adverts_sent + 1) % ADVERTS_PER_SIGNAL == 0;
    struct ibv_send_wr work = {.wr_id = is_signalled ? IB_ADVERTS_SENT : IB_UNSIGNALLED,
                               .opcode = IBV_WR_SEND,
                               .send_flags = (is_signalled ? IBV_SEND_SIGNALED : 0) |
                                             (size <= connection->max_inline ? IBV_SEND_INLINE : 0)};
    result = post_control(connection, connection->queue_pairs[0], work, advert, size);
    if (result)
        return result;
    connection->adverts_sent++;
    *request = (struct ib_request){.connection = connection, .awaited = count, .count = count};
    *handle = request;
    return ncclSuccess;
}

/* The data has arrived, and a flush has a queue pair of its own, so the other queue pairs' errors do not concern it. */
static bool can_flush(const struct ib_connection *connection) {
    return !connection->cannot_flush && !connection->has_lost_queue;
}

/* A completion reaches host memory by another way than data reaches a GPU. A read of that data cannot overtake it,
 * as long as the memory is registered without relaxed ordering. */
ncclResult_t ib_flush(void *comm, int count, void **data, int *sizes, void **mhandles, void **handle) {
    struct ib_connection *connection = comm;
    *handle = NULL;
    while (count && (sizes[count - 1] <= 0 || ((struct ib_region *)mhandles[count - 1])->type == NCCL_PTR_HOST))
        count--;
    if (!count || connection->settings.flush_disabled)
        return ncclSuccess;
    if (!can_flush(connection) || (!connection->flush_pair && ib_connection_add_flush_pair(connection)))
        return check_health(connection);
    struct ib_request *request = find_request(connection, IB_ADVERTS, IB_ADVERTS + IB_FLUSHES);
    if (!request)
        return TUTTI_PLUGIN_FAIL(ncclInvalidUsage, "more than %d flushes are in flight", IB_FLUSHES);
    struct ibv_send_wr work = {
        .wr_id = (uint64_t)(request - connection->requests),
        .opcode = IBV_WR_RDMA_READ,
        .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)data[count - 1], ((struct ib_region *)mhandles[count - 1])->mr->rkey}};
    ncclResult_t result = post_control(connection, connection->flush_pair, work, &connection->mailbox->flushed, 1);
    if (!result) {
        *request = (struct ib_request){.connection = connection, .awaited = 1};
        *handle = request;
    }
    return result;
}

ncclResult_t ib_test(void *handle, int *done, int *sizes) {
    struct ib_request *request = handle;
    struct ib_connection *connection = request->connection;
    if (request->awaited)
        poll_completions(connection);
    *done = !request->awaited;
    if (!*done)
        return is_flush(connection, request - connection->requests) && can_flush(connection) ? ncclSuccess
                                                                                             : check_health(connection);
    if (sizes)
        memcpy(sizes, request->sizes, (size_t)request->count * sizeof *sizes);
    request->connection = NULL;
    return ncclSuccess;
}
