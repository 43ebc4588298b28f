/* The list of rules, and those about connections. */
#include "tools/tutti/check_rules.h"

#include "core/util/system.h"

#include <dirent.h>
#include <malloc.h>
#include <signal.h>
#include <sys/socket.h>

enum { MEMORY = 1 << 20, IDLE_TRIES = 20 };
static const struct piece small = {0, 1000, 0}, large = {0, MEMORY, 0};

void pass_message(struct link *link) {
    fill_piece(link, small, 0);
    complete(link, post(link, &small, 1), NULL);
    check_piece(link, small, 0);
    meet(link->side);
}

static void check_properties(struct side *side) {
    for (int device = 0; device < side->network.device_count; device++) {
        ncclNetProperties_v12_t properties;
        MUST(side, "getProperties", tutti_plugin_properties(&side->network.plugin, device, &properties));
        if (!properties.name || properties.maxRecvs < 1 || properties.maxComms < 1 || properties.speed < 0)
            violation(side, "device %d has %s name, maxRecvs %d, maxComms %d and speed %d", device,
                      properties.name ? "a" : "no", properties.maxRecvs, properties.maxComms, properties.speed);
    }
    if (!side->sends)
        tutti_append(side->record->remark, sizeof side->record->remark, "%s, ABI %d, on device %d of %d, %s",
                     side->network.name, side->network.plugin.version, side->device, side->network.device_count,
                     side->properties.name);
}

void check_connecting(struct side *side) {
    struct link link = open_link(side, side->sends, MEMORY);
    pass_message(&link);
    close_link(&link);
}

/* Each end goes first in turn, while the other does nothing, so a call that waits for the peer hangs. */
static void check_setup_does_not_block(struct side *side) {
    for (int sender_goes_first = 0; sender_goes_first < 2; sender_goes_first++) {
        struct link link = begin_link(side, side->sends);
        for (int i = 0; i < IDLE_TRIES && side->sends == sender_goes_first; i++)
            try_link(&link);
        meet(side);
        finish_link(&link, MEMORY);
        pass_message(&link);
        close_link(&link);
    }
}

/* Posts a request that the other side does not answer, and tests it a few times. Null if it was not taken, or is done.
 */
static void *post_alone(struct link *link, const struct piece *piece, bool *done) {
    void *request = NULL;
    *done = false;
    for (int i = 0; i < IDLE_TRIES && !*done; i++) {
        if (request)
            require_success(link->side, "test", try_test(link, request, done, NULL));
        else
            require_success(link->side, link->sends ? "isend" : "irecv", try_post(link, piece, 1, &request));
    }
    if (*done && !link->sends)
        violation(link->side, "a receive completed though nothing was sent");
    return *done ? NULL : request;
}

static void check_transfers_do_not_block(struct side *side) {
    const struct piece huge = {0, (size_t)16 * MEMORY, 0};
    struct link link = open_link(side, side->sends, huge.size);
    for (int sender_goes_first = 0; sender_goes_first < 2; sender_goes_first++) {
        const struct piece *piece = sender_goes_first && side->properties.maxP2pBytes >= huge.size ? &huge : &small;
        bool done = false;
        void *request = side->sends == sender_goes_first ? post_alone(&link, piece, &done) : NULL;
        meet(side);
        if (!done)
            complete(&link, request ? request : post(&link, piece, 1), NULL);
        meet(side);
    }
    close_link(&link);
}

/* The library keeps receives posted until it closes a connection, and goes on using its other connections. */
static void close_with_receives_posted(struct side *side) {
    enum { POSTED = 8 };
    struct link lasting = open_link(side, side->sends, MEMORY), link = open_link(side, side->sends, MEMORY);
    pass_message(&link);
    for (size_t i = 0; i < POSTED && !side->sends; i++)
        post(&link, &(struct piece){i * small.size, small.size, 0}, 1);
    meet(side);
    abandon_link(&link);
    meet(side);
    pass_message(&lasting);
    close_link(&lasting);
}

static void check_closing(struct side *side) {
    struct link link = begin_link(side, side->sends);
    close_listener(&link);
    link = open_link(side, side->sends, MEMORY);
    close_listener(&link);
    pass_message(&link);
    close_link(&link);
    for (int sender_has_request = 0; sender_has_request < 2; sender_has_request++) {
        bool done;
        link = open_link(side, side->sends, MEMORY);
        pass_message(&link);
        if (side->sends == sender_has_request)
            post_alone(&link, &large, &done);
        meet(side);
        abandon_link(&link);
        meet(side);
    }
    close_with_receives_posted(side);
    check_connecting(side);
}

static long count_entries(const char *path) {
    long count = 0;
    DIR *folder = opendir(path);
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

/* A plugin may keep what it made for its first connections, and a pool may grow once. A leak grows in every phase. */
static void check_leaks(struct side *side) {
    enum { WARM_UP = 5, PHASES = 3, CYCLES = 20, KINDS = 3, BYTES_PER_CYCLE = 2048 };
    static const char *const kinds[KINDS] = {"descriptors", "threads", "bytes of heap"};
    static const long allowed[KINDS] = {CYCLES / 4, CYCLES / 4, (long)CYCLES * BYTES_PER_CYCLE};
    long held[PHASES][KINDS];
    for (int phase = 0; phase < PHASES; phase++) {
        for (int i = 0; i < (phase ? CYCLES : WARM_UP); i++)
            check_connecting(side);
        struct mallinfo2 heap = mallinfo2();
        held[phase][0] = count_entries("/proc/self/fd");
        held[phase][1] = count_entries("/proc/self/task");
        held[phase][2] = (long)(heap.uordblks + heap.hblkhd);
    }
    for (int kind = 0; kind < KINDS; kind++)
        if (held[1][kind] - held[0][kind] > allowed[kind] && held[2][kind] - held[1][kind] > allowed[kind])
            violation(side, "%d connections left %ld %s behind", CYCLES, held[2][kind] - held[1][kind], kinds[kind]);
}

/* The ABI does not ask that the loss be noticed, since the library above has other ways to learn of it. */
static void survive(struct side *side, bool sender_dies) {
    struct link link = open_link(side, side->sends, MEMORY);
    pass_message(&link);
    if (side->sends == sender_dies) {
        side->record->means_to_die = true;
        raise(SIGKILL);
    }
    while (recv(side->partner, &(char){0}, 1, 0) > 0)
        continue;
    void *request = NULL;
    ncclResult_t result = ncclSuccess;
    for (int64_t end = tutti_now() + TUTTI_SECOND / 2; !result && tutti_now() < end; tutti_sleep(TUTTI_MILLISECOND)) {
        bool done = false;
        result = request ? try_test(&link, request, &done, NULL) : try_post(&link, &small, 1, &request);
        if (done && !side->sends)
            violation(side, "a receive completed though its sender had died");
        request = done ? NULL : request;
    }
    abandon_link(&link);
    tutti_append(side->record->remark, sizeof side->record->remark, result ? "noticed" : "not noticed within 0.5 s");
}

static void check_sender_loss(struct side *side) {
    survive(side, true);
}

static void check_receiver_loss(struct side *side) {
    survive(side, false);
}

const struct rule rules[] = {
    {"starts", "init succeeds, and each device has a name and sensible limits", .run = check_properties},
    {"connects", "listen keeps to its handle, and the connection carries a message", .run = check_connecting},
    {"setup-does-not-block", "connect and accept return while the peer does nothing",
     .run = check_setup_does_not_block},
    {"transfers-do-not-block", "isend, irecv and test return while the peer does nothing",
     .run = check_transfers_do_not_block},
    {"sizes", "messages from 0 bytes up arrive whole, and nothing beside them is written", .run = check_sizes},
    {"larger-receive", "a receive may be larger than its message, and test gives the message's size",
     .run = check_larger_receive},
    {"smaller-receive", "a message larger than its receive is an error, and does not overrun it",
     .run = check_smaller_receive},
    {"order", "messages meet receives first in, first out", .run = check_order},
    {"grouped-receives", "tags choose among the buffers of the oldest receive", .run = check_grouped_receives},
    {"requests-in-flight", "a connection takes as many requests as its ABI promises", .run = check_requests_in_flight},
    {"window", "eight messages of 1 MiB move at once, though only the oldest is tested", .run = check_window},
    {"independence", "a connection that waits for its peer holds up no other", .run = check_independence},
    {"registration", "ranges may overlap, serve several connections, and come and go at any time",
     .run = check_registration},
    {"threads", "one thread connects and registers while another transfers, and then takes over", .run = check_threads},
    {"gpu-memory", "GPU memory is sent and received, and is complete after iflush", .run = check_gpu_memory,
     .prepare = open_gpu_for_plugin},
    {"devices", "every device carries messages while the others have connections", .run = check_devices},
    {"abandoned-setup", "a connect or an accept may be given up, and later ones work", .run = check_abandoned_setup},
    {"completed-sends", "a send that has completed arrives, though its sender then closes",
     .run = check_completed_sends},
    {"closed-buffers", "under tuttiNetCloseEndsRequests, a closed connection touches no buffer",
     .run = check_closed_buffers},
    {"closing", "listeners and connections close at any time, with requests pending too", .run = check_closing},
    {"leaks", "closed connections leave no descriptors, threads or memory", .run = check_leaks},
    {"sender-loss", "a receiver outlives its sender, makes up no message, and can close", .run = check_sender_loss},
    {"receiver-loss", "a sender outlives its receiver, and can close", .run = check_receiver_loss},
    {"speed", "a stream and a ping-pong run, and are timed", .run = measure_speed},
    {0},
};
