/* The rules of `tutti check-net` about what a failover does: it gives up connections at any stage, makes others on
 * other devices, and repeats only the sends that had not completed. */
#include "core/util/system.h"
#include "tools/tutti/check_rules.h"

#include <poll.h>
#include <string.h>

enum { BYTES = 64 * 1024, TRIES = 20, PAUSE_MS = 20 };
static const struct piece message = {0, BYTES, 0};

void check_devices(struct side *side) {
    const int count = side->network.usable_count;
    struct link links[TUTTI_MAX_NET_DEVICES];
    if (count < 2)
        end_side(side, EXIT_NOT_APPLICABLE, "it has one device");
    for (int i = 0; i < count; i++) {
        side->device = side->network.usable[i];
        links[i] = open_link(side, side->sends, BYTES);
    }
    for (int i = 0; i < count; i++)
        pass_message(&links[i]);
    for (int i = 0; i < count; i++)
        close_link(&links[i]);
}

/* Errors are allowed, since the peer does not play its part. */
static void try_and_give_up(struct link *link) {
    const struct tutti_plugin *plugin = &link->side->network.plugin;
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < TRIES && !result && !link->connection; i++)
        result = link->sends ? CALL(link->side, "connect",
                                    plugin->connect(plugin, link->side->device, link->handle, &link->connection))
                             : CALL(link->side, "accept", plugin->accept(plugin, link->listener, &link->connection));
    if (!result && link->connection)
        CALL(link->side, link->sends ? "closeSend" : "closeRecv",
             tutti_plugin_close(plugin, link->connection, link->sends));
    memset(link->handle, 0, sizeof link->handle);
}

/* The sender goes first and is never accepted. Then the receiver goes first, and the sender finds its listener closed.
 */
void check_abandoned_setup(struct side *side) {
    for (int sender_goes_first = 1; sender_goes_first >= 0; sender_goes_first--) {
        struct link link = begin_link(side, side->sends);
        if (side->sends == sender_goes_first)
            try_and_give_up(&link);
        meet(side);
        close_listener(&link);
        meet(side);
        if (side->sends && !sender_goes_first)
            try_and_give_up(&link);
    }
    check_connecting(side);
}

/* The receiver lets the sender finish first, unless the send cannot complete without its help. */
void check_completed_sends(struct side *side) {
    struct link link = open_link(side, side->sends, BYTES);
    pass_message(&link);
    fill_piece(&link, message, 1);
    void *request = post(&link, &message, 1);
    if (!side->sends)
        poll(&(struct pollfd){.fd = side->partner, .events = POLLIN}, 1, PAUSE_MS);
    complete(&link, request, NULL);
    check_piece(&link, message, 1);
    if (side->sends) {
        memset(link.memory, 0, BYTES);
        close_link(&link);
    }
    meet(side);
    if (!side->sends)
        close_link(&link);
}

/* Tests a request whose peer has closed, or posts it first if it is null. Returns true if it completes. */
static bool linger(struct link *link, void *request) {
    bool done = false;
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < TRIES && !result && !done; i++) {
        result = request ? try_test(link, request, &done, NULL) : try_post(link, &message, 1, &request);
        tutti_sleep(PAUSE_MS * TUTTI_MILLISECOND / TRIES);
    }
    return done;
}

/* One end closes with its request pending, and clears the buffer. A new connection then gives a plugin the calls in
 * which it might go on with that request. */
static void close_under_request(struct side *side, bool sender_closes) {
    const bool closes = side->sends == sender_closes;
    struct link link = open_link(side, side->sends, BYTES);
    pass_message(&link);
    fill_piece(&link, message, 1);
    void *request = side->sends ? NULL : post(&link, &message, 1);
    meet(side);
    if (side->sends && closes)
        post(&link, &message, 1);
    if (closes) {
        abandon_link(&link);
        memset(link.memory, 0, BYTES);
    }
    meet(side);
    if (side->sends && !closes)
        linger(&link, NULL);
    meet(side);
    if (!closes && side->sends)
        abandon_link(&link);
    check_connecting(side);
    if (side->sends)
        return;
    if (closes && (link.memory[0] || memcmp(link.memory, link.memory + 1, BYTES - 1) != 0))
        violation(side, "a receive wrote to its buffer after closeRecv");
    if (!closes && linger(&link, request) && memchr(link.memory, 0, BYTES))
        violation(side, "a send read its buffer after closeSend");
    if (!closes)
        abandon_link(&link);
}

void check_closed_buffers(struct side *side) {
    if (!side->network.plugin.close_ends_requests)
        end_side(side, EXIT_NOT_APPLICABLE, "it does not export tuttiNetCloseEndsRequests");
    close_under_request(side, false);
    close_under_request(side, true);
    meet(side);
}
