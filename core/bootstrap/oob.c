#include "core/bootstrap/oob.h"

#include "core/bootstrap/names.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <string.h>

struct tutti_posted_message {
    TAILQ_ENTRY(tutti_posted_message) node;
    int rank;
    uint32_t type;
    size_t size;
    char payload[];
};

ncclResult_t tutti_oob_open(struct tutti_oob *oob, const struct tutti_contact *contact, int rank, int nranks,
                            struct tutti_health *health, const struct tutti_loop_handler *handler, void *owner) {
    *oob = (struct tutti_oob){.health = health,
                              .rank = rank,
                              .nranks = nranks,
                              .outbox_lock = PTHREAD_MUTEX_INITIALIZER,
                              .outbox = TAILQ_HEAD_INITIALIZER(oob->outbox)};
    return tutti_loop_open(&oob->loop, contact, rank, handler, owner);
}

static struct tutti_posted_message *take_posted(struct tutti_oob *oob) {
    pthread_mutex_lock(&oob->outbox_lock);
    struct tutti_posted_message *message = TUTTI_POP(&oob->outbox, node);
    pthread_mutex_unlock(&oob->outbox_lock);
    return message;
}

void tutti_oob_close(struct tutti_oob *oob) {
    tutti_loop_close(&oob->loop);
    TUTTI_FREE_ALL(&oob->outbox, node);
    free(oob->peer_infos);
    oob->peer_infos = NULL;
}

void tutti_oob_post(struct tutti_oob *oob, int rank, uint32_t type, const void *payload, size_t size) {
    struct tutti_posted_message *message = malloc(sizeof *message + size);
    if (!message) {
        tutti_health_fail(oob->health, ncclSystemError, "out of memory for a control message");
        return;
    }
    *message = (struct tutti_posted_message){.rank = rank, .type = type, .size = size};
    if (size)
        memcpy(message->payload, payload, size);
    pthread_mutex_lock(&oob->outbox_lock);
    TAILQ_INSERT_TAIL(&oob->outbox, message, node);
    pthread_mutex_unlock(&oob->outbox_lock);
    tutti_doorbell_ring(oob->loop.doorbell);
}

void tutti_oob_send_posted(struct tutti_oob *oob) {
    for (struct tutti_posted_message *message; (message = take_posted(oob)); free(message))
        tutti_oob_send(oob, message->rank, message->type, message->payload, message->size);
}

struct tutti_oob_connection *tutti_oob_find(struct tutti_oob *oob, int rank) {
    struct tutti_oob_connection *found = NULL;
    TUTTI_FOR_EACH (connection, &oob->loop.connections, node)
        if (connection->rank == rank && tutti_oob_connection_is_live(connection) && (!found || !found->greeted))
            found = connection;
    return found;
}

void tutti_oob_send(struct tutti_oob *oob, int rank, uint32_t type, const void *payload, size_t size) {
    const struct tutti_contact *contact = &oob->peer_infos[rank].contact;
    struct tutti_oob_connection *connection = tutti_oob_find(oob, rank);
    if (!connection)
        connection = tutti_loop_connect(&oob->loop, contact, rank);
    if (connection)
        tutti_loop_send(connection, type, payload, size);
    else
        tutti_oob_fail_to_reach(oob, rank, &contact->address, errno);
}

void tutti_oob_fail_to_reach(struct tutti_oob *oob, int rank, const struct tutti_address *address, int error) {
    bool gone = error == ECONNREFUSED || error == ECONNRESET;
    struct tutti_address own = oob->loop.contact.address;
    own.port = 0;
    tutti_health_fail(oob->health, gone ? ncclRemoteError : ncclSystemError,
                      "cannot connect to %s at %s: %s. %s NCCL_SOCKET_IFNAME (using %s)",
                      tutti_oob_name(oob, rank).text, tutti_address_format(address).text, tutti_errno_text(error),
                      gone ? "If it is still running, check" : "Check", tutti_address_format(&own).text);
}

struct tutti_rank_name tutti_oob_name(const struct tutti_oob *oob, int rank) {
    struct tutti_rank_name name = {""};
    if (oob->peer_infos)
        return tutti_peer_name(&oob->peer_infos[rank], rank);
    tutti_append(name.text, sizeof name.text, "the new communicator's rank %d", rank);
    return name;
}
