#include "core/bootstrap/mesh.h"

#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct tutti_letter {
    struct tutti_letter *next;
    int rank;
    enum tutti_message type;
    size_t size;
    char payload[];
};

ncclResult_t tutti_mesh_open(struct tutti_mesh *mesh, const struct tutti_contact *contact, int rank, int nranks,
                             struct tutti_health *health, const struct tutti_hub_handler *handler, void *owner) {
    *mesh = (struct tutti_mesh){.health = health,
                                .rank = rank,
                                .nranks = nranks,
                                .outbox_lock = PTHREAD_MUTEX_INITIALIZER,
                                .outbox_end = &mesh->outbox};
    return tutti_hub_open(&mesh->hub, contact, rank, handler, owner);
}

static struct tutti_letter *take_letter(struct tutti_mesh *mesh) {
    pthread_mutex_lock(&mesh->outbox_lock);
    struct tutti_letter *letter = mesh->outbox;
    if (letter)
        mesh->outbox = letter->next;
    if (!mesh->outbox)
        mesh->outbox_end = &mesh->outbox;
    pthread_mutex_unlock(&mesh->outbox_lock);
    return letter;
}

void tutti_mesh_free(struct tutti_mesh *mesh) {
    while (mesh->outbox)
        free(take_letter(mesh));
    free(mesh->roster);
    mesh->roster = NULL;
}

void tutti_mesh_post(struct tutti_mesh *mesh, int rank, enum tutti_message type, const void *payload, size_t size) {
    struct tutti_letter *letter = malloc(sizeof *letter + size);
    if (!letter) {
        tutti_health_fail(mesh->health, ncclSystemError, "out of memory for a control message");
        return;
    }
    *letter = (struct tutti_letter){.rank = rank, .type = type, .size = size};
    if (size)
        memcpy(letter->payload, payload, size);
    pthread_mutex_lock(&mesh->outbox_lock);
    *mesh->outbox_end = letter;
    mesh->outbox_end = &letter->next;
    pthread_mutex_unlock(&mesh->outbox_lock);
    tutti_bell_ring(mesh->hub.bell);
}

void tutti_mesh_send_posted(struct tutti_mesh *mesh) {
    for (struct tutti_letter *letter; (letter = take_letter(mesh)); free(letter))
        tutti_mesh_send(mesh, letter->rank, letter->type, letter->payload, letter->size);
}

struct tutti_oob_connection *tutti_mesh_find(struct tutti_mesh *mesh, int rank) {
    struct tutti_oob_connection *found = NULL;
    for (struct tutti_oob_connection *connection = mesh->hub.connections; connection; connection = connection->next)
        if (connection->rank == rank && tutti_oob_connection_is_live(connection) && (!found || !found->greeted))
            found = connection;
    return found;
}

void tutti_mesh_send(struct tutti_mesh *mesh, int rank, enum tutti_message type, const void *payload, size_t size) {
    const struct tutti_contact *contact = &mesh->roster[rank].contact;
    struct tutti_oob_connection *connection = tutti_mesh_find(mesh, rank);
    if (!connection)
        connection = tutti_hub_connect(&mesh->hub, contact, rank);
    if (connection)
        tutti_hub_send(connection, type, payload, size);
    else
        tutti_mesh_fail_to_reach(mesh, rank, &contact->address, errno);
}

void tutti_mesh_fail_to_reach(struct tutti_mesh *mesh, int rank, const struct tutti_address *address, int error) {
    bool gone = error == ECONNREFUSED || error == ECONNRESET;
    struct tutti_address own = mesh->hub.contact.address;
    own.port = 0;
    tutti_health_fail(mesh->health, gone ? ncclRemoteError : ncclSystemError,
                      "cannot connect to %s at %s: %s. %s NCCL_SOCKET_IFNAME (using %s)",
                      tutti_mesh_name(mesh, rank).text, tutti_address_format(address).text, tutti_errno_text(error),
                      gone ? "If it is still running, check" : "Check", tutti_address_format(&own).text);
}

struct tutti_rank_name tutti_mesh_name(const struct tutti_mesh *mesh, int rank) {
    struct tutti_rank_name name = {""};
    tutti_append(name.text, sizeof name.text, "rank %d", rank);
    if (mesh->roster)
        tutti_append(name.text, sizeof name.text, " (%s)", mesh->roster[rank].host);
    return name;
}
