/* The control protocol, as a control thread or a root reads it from a peer that has the secret; and the socket plugin's
 * stream. The first byte picks the reader. */
#include "core/bootstrap/peer_info.h"
#include "core/ras/ras.h"
#include "plugins/common/descriptor.h"
#include "plugins/net-socket/stream.h"
#include "tests/fuzz/fuzz.h"

#include <netinet/in.h>
#include <unistd.h>

enum { RANKS = 3, RAW = 15 };

static struct tutti_contact loopback(void) {
    return (struct tutti_contact){.address = {.family = AF_INET, .ip = {127, 0, 0, 1}}};
}

static int call_own_listener(const struct tutti_contact *contact, int32_t rank) {
    struct {
        char magic[8];
        uint32_t version;
        int32_t rank;
        char secret_and_host[64];
    } greeting = {"TuttiCtl", TUTTI_WIRE_VERSION, rank, ""};
    struct sockaddr_in address = {AF_INET, htons(contact->address.port), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd;
    /* The fuzzer's alarm interrupts calls, and closed connections hold their ports for a while. */
    while ((fd = socket(AF_INET, SOCK_STREAM, 0)) >= 0 &&
           __real_connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        require(errno == EINTR || errno == EADDRNOTAVAIL);
        close(fd);
    }
    require(fd >= 0);
    tutti_tcp_reset_on_close(fd);
    send(fd, &greeting, sizeof greeting, MSG_NOSIGNAL);
    return fd;
}

/* The size that the handler of a type wants, if the control thread has such a handler. */
static uint32_t fitting_size(const struct tutti_control *control, uint32_t type) {
    for (int i = 0; control && i < control->service_count; i++)
        for (const struct tutti_handler *at = control->services[i].table->handlers; at && at->handle; at++)
            if (at->type == type && at->size != TUTTI_ANY_SIZE)
                return (uint32_t)at->size;
    return 0;
}

/* A message is a byte for its type, one for its size, one for how much of it is given, and that. The rest is zeros. */
static void send_messages(const struct tutti_control *control, int fd, const uint8_t *data, size_t size) {
    static const uint32_t sizes[] = {0,
                                     4,
                                     sizeof(struct tutti_place),
                                     sizeof(struct tutti_failure),
                                     sizeof(struct tutti_call_entry),
                                     sizeof(struct tutti_check_in) + sizeof(struct tutti_peer_info),
                                     RANKS * sizeof(struct tutti_peer_info),
                                     3 * sizeof(struct tutti_call_entry)};
    for (const uint8_t *end = data + size; end - data >= 3;) {
        size_t given = tutti_min(data[2], (size_t)(end - data) - 3), kind = data[1] % 16;
        uint32_t type = data[0] % (TUTTI_MESSAGE_TYPES + 1);
        uint32_t message[1024] = {type, kind < TUTTI_LENGTH(sizes) ? sizes[kind] : fitting_size(control, type)};
        require(message[1] <= sizeof message - 16);
        memcpy(message + 2, data + 3, given);
        if (kind == RAW)
            send(fd, data + 3, given, MSG_NOSIGNAL | MSG_DONTWAIT);
        else
            send(fd, message, 8 + (message[1] + 7) / 8 * 8, MSG_NOSIGNAL | MSG_DONTWAIT);
        data += 3 + given;
    }
    shutdown(fd, SHUT_WR);
}

static void feed_root(const uint8_t *data, size_t size) {
    struct tutti_contact contact = loopback();
    struct tutti_root *root;
    char answer[4096];
    require(!tutti_root_start(&contact, true, &root));
    int fd = call_own_listener(&contact, 0);
    send_messages(NULL, fd, data, size);
    while (recv(fd, answer, sizeof answer, 0) > 0) {
    }
    close(fd);
    tutti_root_stop(root);
}

static void give_peer_infos(ncclComm_t comm, const struct tutti_peer_info *info) {
    struct tutti_control *control = &comm->control;
    control->oob.peer_infos = malloc(RANKS * sizeof *info);
    require(control->oob.peer_infos != NULL);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        control->oob.peer_infos[rank] = *info;
        tutti_call_log_add(&comm->context.call_log, (struct tutti_call_entry){.signature.sequence = 2 * rank + 1});
    }
    for (int i = 0; i < control->service_count; i++)
        if (control->services[i].table->on_peer_infos)
            control->services[i].table->on_peer_infos(control->services[i].owner);
    control->has_peer_infos = true;
}

/* The control thread's turns are taken on this thread, so that an input always does the same. */
static void feed_control(int mode, const uint8_t *data, size_t size) {
    const struct tutti_options options = tutti_default_options(&tutti_ras);
    struct tutti_rendezvous rendezvous = {.root = loopback()};
    struct tutti_peer_info info;
    ncclComm_t comm;
    require(!tutti_comm_create(&options, 0, -1, &comm));
    struct tutti_control *control = &comm->control;
    comm->nranks = RANKS;
    tutti_peer_info_fill(&info, &comm->settings, comm->network.name);
    require(!tutti_control_open(control, &rendezvous.root, 0, RANKS, &comm->health));
    require(!tutti_peers_open(&comm->peers, (const struct tutti_topology *[]){&comm->topology, NULL}, &info));
    tutti_join_begin(&control->join, &control->oob, &info,
                     &(struct tutti_join_args){.nranks = RANKS, .rendezvous_list = &rendezvous, .rendezvous_count = 1},
                     0);
    if (mode & 1)
        give_peer_infos(comm, &info);
    int fd = call_own_listener(&control->oob.loop.contact, mode / 2 % 8 - 3);
    send_messages(control, fd, data, size);
    for (int turn = 0; turn < 2; turn++) {
        tutti_loop_poll(&control->oob.loop, tutti_now() - TUTTI_SECOND);
        tutti_kvs_service.advance(comm);
    }
    close(fd);

    tutti_comm_abort(comm);
}

static void feed_stream(const uint8_t *data, size_t size) {
    static bool has_logger;
    struct tutti_directory directory = {.lock = PTHREAD_MUTEX_INITIALIZER};
    struct tutti_contact peer = loopback();
    int ends[2];
    void *stream, *guest;
    if (!has_logger)
        feed_control(0, data, 0);
    has_logger = true;
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    struct tutti_line line = {ends[0], peer.address}, way_back = {dup(ends[0]), peer.address};
    require(!tutti_socket_stream_open(&line, &directory, (struct tutti_parties){.own = 1}, false, &stream) &&
            !tutti_socket_stream_open(&way_back, &directory, (struct tutti_parties){1, 2}, true, &guest));
    send(ends[1], data, size, MSG_NOSIGNAL);
    close(ends[1]);
    for (size_t room = 1, failed = 0; !failed; room = room * 7 % 100) {
        void *buffer = malloc(room), *request = NULL;
        int done = 0, got = 0;
        failed = tutti_socket_stream_receive(stream, 1, &buffer, &(size_t){room}, &(int){0}, &(void *){NULL},
                                             &(void *){NULL}, &request);
        while (!failed && !done)
            failed = tutti_socket_stream_test(request, &done, &got);
        require(failed || (size_t)got <= room);
        free(buffer);
    }
    tutti_socket_stream_close(stream);
    tutti_socket_stream_close(guest);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size && *data % 4 == 0)
        feed_root(data + 1, size - 1);
    else if (size && *data % 4 == 1)
        feed_stream(data + 1, size - 1);
    else if (size)
        feed_control(*data / 4, data + 1, size - 1);
    return 0;
}
