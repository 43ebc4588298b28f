/* The rules of `tutti check-net` about what a pipelined call does: it keeps several connections busy at once, in memory
 * that it registers on the way, while another thread makes further connections. */
#include "core/util/system.h"
#include "tools/tutti/check_rules.h"

enum { DEPTH = 8, SMALL = 4096 };

/* A flow is messages of one size, driven as the library drives a stream: it posts ahead, and tests only the oldest. */
struct flow {
    struct link link;
    size_t size, count, posted, completed;
    void *requests[DEPTH];
};

static struct flow open_flow(struct side *side, size_t size, size_t count) {
    return (struct flow){open_link(side, side->sends, DEPTH * size), size, .count = count};
}

static struct piece place_message(const struct flow *flow, size_t number) {
    return (struct piece){number % DEPTH * flow->size, flow->size, 0};
}

/* The first messages are filled beforehand, so that a side that waits can post them all at once. */
static void fill_window(struct flow *flow) {
    for (size_t number = 0; number < DEPTH; number++)
        fill_piece(&flow->link, place_message(flow, number), number);
}

/* Never waits. Returns true once all messages have completed. */
static bool drive(struct flow *flow) {
    struct link *link = &flow->link;
    bool done = false;
    for (; flow->posted < tutti_min(flow->count, flow->completed + DEPTH); flow->posted++) {
        const struct piece piece = place_message(flow, flow->posted);
        void **request = &flow->requests[flow->posted % DEPTH];
        require_success(link->side, link->sends ? "isend" : "irecv", try_post(link, &piece, 1, request));
        if (!*request)
            break;
    }
    if (flow->completed < flow->posted)
        require_success(link->side, "test", try_test(link, flow->requests[flow->completed % DEPTH], &done, NULL));
    if (done) {
        check_piece(link, place_message(flow, flow->completed), flow->completed);
        if (flow->completed + DEPTH < flow->count)
            fill_piece(link, place_message(flow, flow->completed), flow->completed + DEPTH);
        flow->completed++;
    }
    return flow->completed == flow->count;
}

/* Drives `other` too, if it is not null, but does not wait for it. */
static void finish_flow(struct flow *flow, struct flow *other, const char *circumstance) {
    for (int64_t since = 0; !drive(flow);) {
        if (other)
            drive(other);
        if (!keep_waiting(flow->link.side, &since))
            violation(flow->link.side, "message %zu, of %zu bytes, never completed%s", flow->completed, flow->size,
                      circumstance);
    }
}

void check_window(struct side *side) {
    struct flow flow = open_flow(side, TUTTI_NET_LONG_PIECE_BYTES, DEPTH + 1);
    fill_window(&flow);
    if (!side->sends)
        drive(&flow);
    meet(side);
    finish_flow(&flow, NULL, "");
    meet(side);
    close_link(&flow.link);
}

/* Each side posts on one of the first two connections, where the other side does not answer until the third is done. */
void check_independence(struct side *side) {
    struct flow flows[3], *stalled = &flows[side->sends], *ignored = &flows[!side->sends];
    for (size_t i = 0; i < TUTTI_LENGTH(flows); i++) {
        flows[i] = open_flow(side, i == 1 ? TUTTI_NET_PIECE_BYTES : SMALL, DEPTH);
        fill_window(&flows[i]);
    }
    drive(stalled);
    meet(side);
    finish_flow(&flows[2], stalled, " while another connection waited for its peer");
    meet(side);
    finish_flow(ignored, stalled, "");
    finish_flow(stalled, NULL, "");
    meet(side);
    for (size_t i = 0; i < TUTTI_LENGTH(flows); i++)
        close_link(&flows[i].link);
}

/* Returns the link as it would be with this memory. */
static struct link register_range(struct link link, unsigned char *start, size_t size) {
    const struct tutti_plugin *plugin = &link.side->network.plugin;
    link.memory = start;
    MUST(link.side, "regMr", plugin->regMr(plugin, link.connection, start, size, NCCL_PTR_HOST, &link.mhandle));
    return link;
}

static void deregister_range(const struct link *link) {
    MUST(link->side, "deregMr", link->side->network.plugin.deregMr(link->connection, link->mhandle));
}

/* The ranges overlap each other and the first connection's own memory, and do not start at pages. */
void check_registration(struct side *side) {
    enum { RANGES = 8, STRIDE = SMALL / 2 + 8 };
    const struct piece own = {0, SMALL, 0};
    struct link first = open_link(side, side->sends, (size_t)(RANGES + 2) * SMALL);
    struct link second = open_link(side, side->sends, SMALL), ranges[2][RANGES];
    fill_piece(&first, own, 0);
    void *request = post(&first, &own, 1);
    for (size_t i = 0; i < RANGES; i++) {
        ranges[0][i] = register_range(first, first.memory + SMALL + i * STRIDE, SMALL);
        ranges[1][i] = register_range(second, ranges[0][i].memory, SMALL);
    }
    complete(&first, request, NULL);
    check_piece(&first, own, 0);
    for (size_t i = 0; i < TUTTI_LENGTH(ranges) * RANGES; i++) {
        pass_message(&ranges[i % 2][i / 2]);
        deregister_range(&ranges[i % 2][i / 2]);
    }
    pass_message(&first);
    close_link(&second);
    close_link(&first);
}

enum { MADE_BESIDE = 4 };

struct connecting {
    struct link busy, made[MADE_BESIDE];
};

static void *make_connections(void *argument) {
    struct connecting *work = argument;
    for (struct link *link = work->made; link < work->made + MADE_BESIDE; link++) {
        *link = open_link(work->busy.side, work->busy.sends, SMALL);
        const struct link shared = register_range(work->busy, link->memory, link->size);
        deregister_range(&shared);
    }
    return NULL;
}

void check_threads(struct side *side) {
    enum { MESSAGES = 64 };
    struct flow flow = open_flow(side, SMALL, MESSAGES);
    struct connecting work = {.busy = flow.link};
    pthread_t thread;
    fill_window(&flow);
    if (tutti_thread_start(&thread, "connect", make_connections, &work))
        violation(side, "%s", tutti_last_error());
    finish_flow(&flow, NULL, " while another thread made connections");
    pthread_join(thread, NULL);
    for (struct link *link = work.made; link < work.made + MADE_BESIDE; link++) {
        pass_message(link);
        close_link(link);
    }
    close_link(&flow.link);
}
