#include "core/bootstrap/event_loop.h"

#include "core/bootstrap/outage.h"
#include "core/util/system.h"
#include "plugins/common/array.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <string.h>

enum { MAX_STRANGERS = 64, ACCEPTS_PER_POLL = 32, READ_BYTES = 2048 };
enum { LISTENER_SLOT, DOORBELL_SLOT, FIXED_SLOTS };
#define FLUSH_TIME (200 * TUTTI_MILLISECOND)
#define LAST_ACK_CHECK_INTERVAL (5 * TUTTI_MILLISECOND)

static const char greeting_magic[8] = "TuttiCtl";

struct greeting {
    char magic[sizeof greeting_magic];
    uint32_t version;
    int32_t rank;
    struct tutti_secret secret;
    char host[TUTTI_HOST_BYTES];
    uint32_t has_joined;
};

/* Payloads are padded to a multiple of 8 bytes, so that each is aligned where it is received. */
struct message_header {
    uint32_t type, size;
};

static size_t padding(size_t size) {
    return -size % 8;
}

static bool reserve(struct tutti_bytes *bytes, size_t more) {
    if (bytes->start) {
        memmove(bytes->data, bytes->data + bytes->start, bytes->end - bytes->start);
        bytes->end -= bytes->start;
        bytes->start = 0;
    }
    return TUTTI_RESERVE(bytes->data, bytes->capacity, bytes->end + more);
}

/* The message with all peer infos is large and comes only once, so an empty buffer is freed. */
static void release_if_empty(struct tutti_bytes *bytes) {
    if (bytes->start == bytes->end) {
        free(bytes->data);
        *bytes = (struct tutti_bytes){0};
    }
}

/* What the peer said before it went may still be unread, so only reading ends a connection. */
static void stop_writing(struct tutti_oob_connection *connection, int error) {
    connection->write_error = error;
    connection->out.start = connection->out.end;
    shutdown(connection->fd, SHUT_RDWR);
}

static void flush(struct tutti_oob_connection *connection) {
    struct tutti_bytes *out = &connection->out;
    if (out->start < out->end && connection->fd >= 0) {
        ssize_t sent = send(connection->fd, out->data + out->start, out->end - out->start, MSG_NOSIGNAL);
        connection->is_connected |= sent >= 0;
        if (sent >= 0)
            out->start += (size_t)sent;
        else if (!connection->is_connected && tutti_error_is_silence(errno))
            tutti_outage_redial_later(connection, errno);
        else if (!tutti_should_retry(errno))
            stop_writing(connection, errno);
    }
    release_if_empty(out);
}

static void queue(struct tutti_oob_connection *connection, const void *data, size_t size) {
    if (connection->write_error || !size)
        return;
    if (!reserve(&connection->out, size)) {
        stop_writing(connection, ENOMEM);
        return;
    }
    memcpy(connection->out.data + connection->out.end, data, size);
    connection->out.end += size;
}

static void greet(const struct tutti_event_loop *loop, struct tutti_oob_connection *connection) {
    struct greeting greeting = {.version = TUTTI_WIRE_VERSION,
                                .rank = loop->rank,
                                .secret = connection->contact.secret,
                                .has_joined = loop->has_joined};
    memcpy(greeting.magic, greeting_magic, sizeof greeting_magic);
    tutti_host_name(greeting.host, sizeof greeting.host);
    queue(connection, &greeting, sizeof greeting);
}

void tutti_loop_send_parts(struct tutti_oob_connection *to, uint32_t type, const void *head, size_t head_size,
                           const void *body, size_t body_size) {
    struct message_header header = {type, (uint32_t)(head_size + body_size)};
    queue(to, &header, sizeof header);
    queue(to, head, head_size);
    queue(to, body, body_size);
    queue(to, &(uint64_t){0}, padding(header.size));
    flush(to);
}

void tutti_loop_send(struct tutti_oob_connection *to, uint32_t type, const void *payload, size_t size) {
    tutti_loop_send_parts(to, type, payload, size, NULL, 0);
}

void tutti_loop_spread_failure(struct tutti_event_loop *loop, ncclResult_t result, const char *message) {
    struct tutti_failure failure = {.result = result};
    snprintf(failure.message, sizeof failure.message, "%s", message);
    TUTTI_FOR_EACH (connection, &loop->connections, node) {
        if (!tutti_oob_connection_is_live(connection) || connection->knows_failure)
            continue;
        connection->knows_failure = true;
        tutti_loop_send(connection, TUTTI_FAILURE, &failure, sizeof failure);
    }
}

struct tutti_failure tutti_loop_read_failure(struct tutti_oob_connection *from, const void *payload, size_t size) {
    struct tutti_failure failure = {.message = "a peer failed, and its report is malformed"};
    from->knows_failure = true;
    if (size == sizeof failure)
        memcpy(&failure, payload, size);
    failure.message[sizeof failure.message - 1] = '\0';
    /* These two are everybody's failure. Any other is, from here, a peer's. */
    if (failure.result != ncclInvalidUsage && failure.result != ncclTimeout)
        failure.result = ncclRemoteError;
    return failure;
}

void tutti_loop_drop(struct tutti_oob_connection *connection) {
    connection->dropped = true;
}

void tutti_loop_cut(struct tutti_oob_connection *connection) {
    connection->dropped = true;
    connection->ending = TUTTI_CLOSES_AT_ONCE;
    connection->out.start = connection->out.end;
    tutti_tcp_reset_on_close(connection->fd);
}

static struct tutti_oob_connection *add_connection(struct tutti_event_loop *loop, int fd,
                                                   const struct tutti_contact *contact, int rank) {
    struct tutti_oob_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        tutti_fd_close(fd);
        errno = ENOMEM;
        return NULL;
    }
    *connection = (struct tutti_oob_connection){.rank = rank, .contact = *contact, .heard_at = tutti_now()};
    tutti_outage_watch(loop, connection, fd);
    TAILQ_INSERT_HEAD(&loop->connections, connection, node);
    return connection;
}

struct tutti_oob_connection *tutti_loop_connect(struct tutti_event_loop *loop, const struct tutti_contact *contact,
                                                int rank) {
    int fd = tutti_tcp_connect(&contact->address), error = errno;
    if (fd < 0 && !(loop->has_joined && tutti_error_is_silence(error)))
        return NULL;
    struct tutti_oob_connection *connection = add_connection(loop, fd, contact, rank);
    if (!connection)
        return NULL;
    connection->outgoing = true;
    greet(loop, connection);
    if (fd < 0)
        tutti_outage_redial_later(connection, error);
    return connection;
}

static void end_connection(struct tutti_event_loop *loop, struct tutti_oob_connection *connection, int error) {
    bool known = tutti_oob_connection_is_live(connection);
    if (!error)
        return;
    error = connection->write_error ? connection->write_error : error;
    loop->out_of_memory |= error == ENOMEM;
    tutti_loop_cut(connection);
    if (known)
        loop->handler->closed(loop->owner, connection, error);
}

static bool take_greeting(struct tutti_event_loop *loop, struct tutti_oob_connection *connection) {
    struct greeting greeting;
    memcpy(&greeting, connection->in.data + connection->in.start, sizeof greeting);
    connection->in.start += sizeof greeting;
    struct tutti_secret *secret = &connection->contact.secret, half = {{secret->words[0], 0}};
    if (!connection->outgoing && greeting.rank == TUTTI_RPC_CLIENT && tutti_secrets_match(&greeting.secret, &half)) {
        connection->is_observer = true;
        *secret = half; /* for the greeting in return */
    }
    if (memcmp(greeting.magic, greeting_magic, sizeof greeting_magic) != 0 ||
        !tutti_secrets_match(&greeting.secret, secret))
        return false;
    if (greeting.version != TUTTI_WIRE_VERSION) {
        tutti_warn_once("dropped a peer with wire version %u, not %d: run one version of Tutti on all ranks",
                        greeting.version, TUTTI_WIRE_VERSION);
        return false;
    }
    connection->greeted = connection->is_connected = true;
    connection->has_joined = greeting.has_joined;
    memcpy(connection->host, greeting.host, sizeof greeting.host - 1);
    if (!connection->outgoing) {
        connection->rank = greeting.rank;
        greet(loop, connection);
        flush(connection);
    }
    return true;
}

/* Returns false if the peer broke the protocol. */
static bool deliver(struct tutti_event_loop *loop, struct tutti_oob_connection *connection) {
    struct tutti_bytes *in = &connection->in;
    if (!connection->greeted && in->end - in->start >= sizeof(struct greeting) && !take_greeting(loop, connection))
        return false;
    struct message_header header;
    while (connection->greeted && !connection->dropped && in->end - in->start >= sizeof header) {
        memcpy(&header, in->data + in->start, sizeof header);
        if (header.size > TUTTI_MAX_MESSAGE_BYTES ||
            (connection->is_observer && header.type != TUTTI_SHOW_STATUS && header.type != TUTTI_SHOW_CARDS))
            return false;
        if (in->end - in->start < sizeof header + header.size + padding(header.size))
            break;
        const void *payload = in->data + in->start + sizeof header;
        in->start += sizeof header + header.size + padding(header.size);
        loop->handler->message(loop->owner, connection, header.type, payload, header.size);
    }
    return true;
}

static void receive(struct tutti_event_loop *loop, struct tutti_oob_connection *connection) {
    struct tutti_bytes *in = &connection->in;
    while (!connection->dropped && (connection->is_connected || !connection->outgoing || connection->write_error)) {
        if (!reserve(in, READ_BYTES)) {
            end_connection(loop, connection, ENOMEM);
            break;
        }
        ssize_t got = recv(connection->fd, in->data + in->end, in->capacity - in->end, 0);
        if (got < 0 && tutti_should_retry(errno) && !connection->write_error)
            break;
        if (got <= 0) {
            int error = got ? errno : ECONNRESET;
            connection->ended_after_silence = connection->greeted && tutti_outage_came_before_end(loop, connection);
            end_connection(loop, connection, error);
            break;
        }
        in->end += (size_t)got;
        if (!deliver(loop, connection))
            end_connection(loop, connection, EPROTO);
    }
    release_if_empty(in);
}

/* Shutting down the write side makes the peer acknowledge at once. A socket that is closed before that is reset by
 * whatever the peer sends next, and then no longer retransmits a lost packet. */
static bool still_lingers(struct tutti_oob_connection *connection) {
    if (connection->ending == TUTTI_LINGERS) {
        shutdown(connection->fd, SHUT_WR);
        connection->ending = TUTTI_AWAITS_LAST_ACK;
    }
    return connection->ending == TUTTI_AWAITS_LAST_ACK && tutti_tcp_is_delivering(connection->fd);
}

/* Frees dropped connections that have nothing left to send. If too many incoming connections have not greeted yet, it
 * drops the oldest of them. */
static void sweep(struct tutti_event_loop *loop) {
    int strangers = 0;
    TUTTI_FOR_EACH_SAFE (connection, &loop->connections, node) {
        if (!connection->outgoing && !connection->greeted && ++strangers > MAX_STRANGERS)
            connection->dropped = true;
        if (!connection->dropped || connection->out.start < connection->out.end || still_lingers(connection))
            continue;
        TAILQ_REMOVE(&loop->connections, connection, node);
        loop->out_of_memory |= connection->write_error == ENOMEM;
        tutti_fd_close(connection->fd);
        free(connection->in.data);
        free(connection->out.data);
        free(connection);
    }
}

/* The caller may be an observer, which must not fail a job that is at its limit. Returns false if nothing can go. */
static bool free_a_descriptor(struct tutti_event_loop *loop) {
    if (loop->spare >= 0) {
        tutti_fd_close(loop->spare);
        loop->spare = -1;
        return true;
    }
    TUTTI_FOR_EACH (connection, &loop->connections, node) {
        if (connection->is_observer) {
            tutti_loop_cut(connection);
            return true;
        }
    }
    return false;
}

static bool has_caller(const struct tutti_event_loop *loop) {
    return poll(&(struct pollfd){.fd = loop->listener, .events = POLLIN}, 1, 0) > 0;
}

static ncclResult_t accept_some(struct tutti_event_loop *loop) {
    for (int i = 0; i < ACCEPTS_PER_POLL && loop->listener >= 0; i++) {
        int fd = tutti_tcp_accept(loop->listener);
        const int error = fd < 0 ? errno : 0;
        /* The kernel reports the lack of a descriptor before it looks for a connection. */
        if (error == EAGAIN || ((error == EMFILE || error == ENFILE) && (!has_caller(loop) || free_a_descriptor(loop))))
            break;
        struct tutti_oob_connection *connection =
            fd < 0 ? NULL : add_connection(loop, fd, &loop->contact, TUTTI_NO_RANK);
        if (!connection)
            return TUTTI_FAIL(ncclSystemError, "cannot accept a connection at %s: %s",
                              tutti_address_format(&loop->contact.address).text,
                              tutti_errno_text(error ? error : ENOMEM));
        receive(loop, connection);
    }
    return ncclSuccess;
}

/* Returns how many entries there are, or 0 if memory ran out. */
static size_t list_polled(struct tutti_event_loop *loop) {
    size_t count = FIXED_SLOTS;
    TUTTI_FOR_EACH (connection, &loop->connections, node)
        count++;
    if (!TUTTI_RESERVE(loop->polled, loop->polled_capacity, count))
        return 0;
    loop->polled[LISTENER_SLOT] = (struct pollfd){.fd = loop->listener, .events = POLLIN};
    loop->polled[DOORBELL_SLOT] = (struct pollfd){.fd = loop->doorbell, .events = POLLIN};
    struct pollfd *entry = loop->polled + FIXED_SLOTS;
    TUTTI_FOR_EACH (connection, &loop->connections, node) {
        int events = (connection->dropped ? 0 : POLLIN) | (connection->out.start < connection->out.end ? POLLOUT : 0);
        *entry++ = (struct pollfd){.fd = connection->fd, .events = (short)events};
    }
    return count;
}

static int milliseconds_until(int64_t deadline) {
    if (deadline == TUTTI_NEVER)
        return -1;
    int64_t left = deadline - tutti_now();
    return left < 0 ? 0 : (int)(tutti_min((size_t)left, TUTTI_LONGEST_SLEEP) / TUTTI_MILLISECOND) + 1;
}

static void end_silent_connections(struct tutti_event_loop *loop) {
    if (tutti_now() < loop->next_silence_check)
        return;
    TUTTI_FOR_EACH (connection, &loop->connections, node)
        if (!connection->dropped)
            end_connection(loop, connection, tutti_outage_check(loop, connection));
    loop->next_silence_check = tutti_now() + tutti_outage_check_interval(loop);
}

ncclResult_t tutti_loop_poll(struct tutti_event_loop *loop, int64_t deadline) {
    if (loop->host_timeout && loop->next_silence_check < deadline)
        deadline = loop->next_silence_check;
    TUTTI_FOR_EACH (connection, &loop->connections, node)
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that TAILQ_REMOVE updates the head */
        if (connection->fd < 0 && connection->redial_at < deadline)
            deadline = connection->redial_at;
    sweep(loop);
    if (loop->out_of_memory)
        deadline = 0;
    size_t count = list_polled(loop);
    int ready = count ? poll(loop->polled, count, milliseconds_until(deadline)) : -1;
    if (ready < 0 && (!count || errno != EINTR)) {
        int error = count ? errno : ENOMEM;
        tutti_loop_stop_listening(loop);
        tutti_sleep(10 * TUTTI_MILLISECOND); /* the owner polls again */
        return TUTTI_FAIL(ncclSystemError, "cannot wait for control messages: %s", tutti_errno_text(error));
    }
    if (loop->polled[DOORBELL_SLOT].revents)
        tutti_doorbell_clear(loop->doorbell);
    /* Handlers add connections at the head only, so the rest of the list still lines up with what was polled. */
    const struct pollfd *entry = loop->polled + FIXED_SLOTS;
    TUTTI_FOR_EACH (connection, &loop->connections, node) {
        if (connection->fd < 0)
            end_connection(loop, connection, tutti_outage_redial(loop, connection));
        if (entry++->revents) {
            flush(connection);
            receive(loop, connection);
        }
    }
    if (loop->host_timeout)
        end_silent_connections(loop);
    ncclResult_t result = loop->polled[LISTENER_SLOT].revents ? accept_some(loop) : ncclSuccess;
    if (!result && loop->out_of_memory)
        result = TUTTI_OUT_OF_MEMORY("a control message");
    loop->out_of_memory = false;
    if (result)
        tutti_loop_stop_listening(loop);
    return result;
}

ncclResult_t tutti_loop_open(struct tutti_event_loop *loop, const struct tutti_contact *contact, int rank,
                             const struct tutti_loop_handler *handler, void *owner) {
    *loop = (struct tutti_event_loop){.handler = handler, .owner = owner, .rank = rank, .listener = -1, .spare = -1};
    TAILQ_INIT(&loop->connections);
    if (contact)
        loop->contact = *contact;
    if (contact && (loop->listener = tutti_tcp_listen(&loop->contact.address)) < 0)
        return TUTTI_FAIL(ncclSystemError, "cannot listen on %s: %s", tutti_address_format(&contact->address).text,
                          tutti_errno_text(errno));
    ncclResult_t result = tutti_doorbell_open(&loop->doorbell);
    if (result)
        tutti_loop_stop_listening(loop);
    return result;
}

void tutti_loop_stop_listening(struct tutti_event_loop *loop) {
    tutti_fd_close(loop->listener);
    loop->listener = -1;
}

void tutti_loop_hang_up(struct tutti_event_loop *loop, int64_t patience) {
    int64_t deadline = tutti_now() + patience;
    tutti_loop_stop_listening(loop);
    TUTTI_FOR_EACH (connection, &loop->connections, node)
        tutti_loop_drop(connection);
    for (sweep(loop); !TAILQ_EMPTY(&loop->connections) && tutti_now() < deadline; sweep(loop))
        tutti_loop_poll(loop, tutti_now() + LAST_ACK_CHECK_INTERVAL);
    TUTTI_FOR_EACH (connection, &loop->connections, node) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that TAILQ_REMOVE updates the head */
        connection->out.start = connection->out.end;
        connection->ending = TUTTI_CLOSES_AT_ONCE;
    }
    sweep(loop);
}

void tutti_loop_close(struct tutti_event_loop *loop) {
    tutti_loop_hang_up(loop, FLUSH_TIME);
    tutti_fd_close(loop->doorbell);
    free(loop->polled);
}
