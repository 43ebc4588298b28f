#include "core/bootstrap/rpc.h"

#include "core/bootstrap/event_loop.h"
#include "core/util/health.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum { ASKED_AT_ONCE = 64, MOST_RETRIES = 3 };
#define CHECK_INTERVAL (20 * TUTTI_MILLISECOND)
#define WAIT_FOR_ROOT (250 * TUTTI_MILLISECOND)

struct progress {
    const struct tutti_rpc *rpc;
    int waiting; /* including the ranks that are put off */
    int own_error;
    struct put_off {
        int rank, retries;
        int64_t first_asked, due;
    } put_off[ASKED_AT_ONCE];
    int put_off_count;
};

static bool share_a_host(const struct tutti_rpc *rpc, int one, int other) {
    const struct tutti_address *a = &rpc->infos[one].contact.address, *b = &rpc->infos[other].contact.address;
    return memcmp(a->ip, b->ip, sizeof a->ip) == 0;
}

static void report_reply(const struct tutti_rpc *rpc, int rank, enum tutti_reply reply, const void *payload,
                         size_t size) {
    if (reply == TUTTI_UNREACHABLE && rpc->unreachable && !rpc->unreachable[rank])
        for (int other = 0; other < rpc->info_count; other++)
            rpc->unreachable[other] |= share_a_host(rpc, rank, other);
    if (rpc->take)
        rpc->take(rpc->context, rank, reply, payload, size);
}

static void conclude(struct progress *progress, struct tutti_oob_connection *connection, enum tutti_reply reply,
                     const void *payload, size_t size) {
    progress->waiting--;
    report_reply(progress->rpc, connection->rank, reply, payload, size);
    tutti_loop_cut(connection);
}

static void put_off(struct progress *progress, struct tutti_oob_connection *connection) {
    int64_t now = tutti_now(),
            pause = (int64_t)tutti_min((size_t)(now - connection->first_asked) / 4, TUTTI_SECOND / 4);
    progress->put_off[progress->put_off_count++] =
        (struct put_off){connection->rank, connection->greeted ? 0 : connection->retries + 1, connection->first_asked,
                         now + CHECK_INTERVAL + pause};
    tutti_loop_cut(connection);
}

static void on_message(void *owner, struct tutti_oob_connection *from, uint32_t type, const void *payload,
                       size_t size) {
    if (type == TUTTI_ANSWER)
        conclude(owner, from, TUTTI_ANSWERED, payload, size);
    else if (type == TUTTI_NOT_YET)
        put_off(owner, from);
}

static bool means_gone(int error) {
    return error == ECONNREFUSED || error == ECONNRESET || error == EPIPE || error == EPROTO;
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct progress *progress = owner;
    /* An overloaded listener drops connections before it has read their greeting. */
    if (!connection->greeted && (error == ECONNRESET || error == EPIPE) && connection->retries < MOST_RETRIES)
        put_off(progress, connection);
    else if (means_gone(error) || tutti_error_is_silence(error))
        conclude(progress, connection, means_gone(error) ? TUTTI_GONE : TUTTI_UNREACHABLE, NULL, 0);
    else
        progress->own_error = error;
}

static void ask(struct progress *progress, struct tutti_event_loop *loop, struct put_off target) {
    int rank = target.rank;
    const struct tutti_rpc *rpc = progress->rpc;
    if (rpc->unreachable && rpc->unreachable[rank]) {
        report_reply(rpc, rank, TUTTI_UNREACHABLE, NULL, 0);
        return;
    }
    struct tutti_oob_connection *connection = tutti_loop_connect(loop, &rpc->infos[rank].contact, rank);
    progress->waiting += connection != NULL;
    if (connection) {
        connection->first_asked = target.first_asked;
        connection->retries = target.retries;
        tutti_loop_send(connection, rpc->type, rpc->question, rpc->size);
    } else if (means_gone(errno)) {
        report_reply(rpc, rank, TUTTI_GONE, NULL, 0);
    } else {
        progress->own_error = errno;
    }
}

static void ask_again(struct progress *progress, struct tutti_event_loop *loop) {
    for (int i = progress->put_off_count - 1; i >= 0; i--) {
        struct put_off entry = progress->put_off[i];
        if (tutti_now() < entry.due)
            continue;
        progress->put_off[i] = progress->put_off[--progress->put_off_count];
        progress->waiting--;
        ask(progress, loop, entry);
    }
}

static bool is_skipped(const struct tutti_rpc *rpc, int rank) {
    return rpc->asked && !rpc->asked[rank];
}

static bool is_asked(const struct tutti_rpc *rpc, int rank) {
    bool is_covered =
        rpc->reaches_hosts && rank > rpc->first && !is_skipped(rpc, rank - 1) && share_a_host(rpc, rank, rank - 1);
    return !is_skipped(rpc, rank) && !is_covered;
}

static void end_waits(struct progress *progress, const struct tutti_event_loop *loop) {
    const struct tutti_rpc *rpc = progress->rpc;
    TUTTI_FOR_EACH (connection, &loop->connections, node) {
        if (connection->dropped)
            continue;
        if (rpc->reaches_hosts && connection->is_connected)
            conclude(progress, connection, TUTTI_ANSWERED, NULL, 0);
        else if (rpc->patience && tutti_now() - connection->first_asked > rpc->patience)
            conclude(progress, connection, rpc->reaches_hosts ? TUTTI_UNREACHABLE : TUTTI_SILENT, NULL, 0);
    }
}

ncclResult_t tutti_rpc_run(const struct tutti_rpc *rpc) {
    static const struct tutti_loop_handler handler = {on_message, on_closed};
    struct progress progress = {.rpc = rpc};
    struct tutti_event_loop loop;
    ncclResult_t result = tutti_loop_open(&loop, NULL, TUTTI_RPC_CLIENT, &handler, &progress);
    if (result)
        return result;
    loop.host_timeout = rpc->host_timeout;
    loop.has_joined = true;
    for (int next = rpc->first; !result && (next < rpc->end || progress.waiting);) {
        for (; next < rpc->end && progress.waiting < ASKED_AT_ONCE && !progress.own_error; next++)
            if (is_asked(rpc, next))
                ask(&progress, &loop, (struct put_off){.rank = next, .first_asked = tutti_now()});
        if (progress.waiting)
            result = tutti_loop_poll(&loop, tutti_now() + CHECK_INTERVAL);
        ask_again(&progress, &loop);
        end_waits(&progress, &loop);
        if (!result && progress.own_error)
            result =
                TUTTI_FAIL(ncclSystemError, "cannot ask the other ranks: %s", tutti_errno_text(progress.own_error));
        for (size_t i = 0; i < TUTTI_LENGTH(rpc->cancelled); i++)
            if (!result && rpc->cancelled[i] && *rpc->cancelled[i])
                result = TUTTI_FAIL(ncclRemoteError, "another thread ended the communicator");
    }
    tutti_loop_close(&loop);
    return result;
}

/* A root hangs up once it has spread the failure. */
void tutti_rpc_tell_root(const struct tutti_contact *root, int rank, ncclResult_t result, const char *reason) {
    struct tutti_failure failure = {.result = result};
    char host[TUTTI_HOST_BYTES], cause[TUTTI_MESSAGE_BYTES];
    tutti_host_name(host, sizeof host);
    snprintf(cause, sizeof cause, "%s", reason);
    tutti_append(failure.message, sizeof failure.message, "%s failed in init: %s",
                 tutti_name_rank(rank, host, getpid()).text, cause);
    if (tutti_rpc_run(&(struct tutti_rpc){.infos = &(struct tutti_peer_info){.contact = *root},
                                          .end = 1,
                                          .type = TUTTI_FAILURE,
                                          .question = &failure,
                                          .size = sizeof failure,
                                          .patience = WAIT_FOR_ROOT}))
        tutti_set_last_error(cause);
}
