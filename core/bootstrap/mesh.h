/* A rank's control connections, addressed by rank. One thread, the watcher, serves them; any thread may post. */
#ifndef TUTTI_BOOTSTRAP_MESH_H
#define TUTTI_BOOTSTRAP_MESH_H

#include "core/bootstrap/hub.h"
#include "core/util/health.h"
#include "core/util/system.h"

/* When something breaks because a peer failed, the reason is given this long to come over the mesh. */
#define TUTTI_WAIT_FOR_CAUSE (200 * TUTTI_MILLISECOND)

struct tutti_mesh {
    struct tutti_hub hub;
    struct tutti_health *health;
    int rank, nranks;
    struct tutti_card *roster; /* null until it arrives, then fixed */
    pthread_mutex_t outbox_lock;
    struct tutti_letter *outbox, **outbox_end;
};

ncclResult_t tutti_mesh_open(struct tutti_mesh *mesh, const struct tutti_contact *contact, int rank, int nranks,
                             struct tutti_health *health, const struct tutti_hub_handler *handler, void *owner);
/* Call it once nothing can post any more, after tutti_hub_close. */
void tutti_mesh_free(struct tutti_mesh *mesh);

/* For any thread, once there is a roster. Failures go to the mesh's health. */
void tutti_mesh_post(struct tutti_mesh *mesh, int rank, enum tutti_message type, const void *payload, size_t size);

/* The rest is for the watcher. */
void tutti_mesh_send_posted(struct tutti_mesh *mesh);
/* Connects first if need be. */
void tutti_mesh_send(struct tutti_mesh *mesh, int rank, enum tutti_message type, const void *payload, size_t size);
/* A live connection with the rank, or null. One that has been greeted is preferred. */
struct tutti_oob_connection *tutti_mesh_find(struct tutti_mesh *mesh, int rank);
void tutti_mesh_fail_to_reach(struct tutti_mesh *mesh, int rank, const struct tutti_address *address, int error);

/* "rank 5 (node7)", or just "rank 5" before the roster. */
struct tutti_rank_name {
    char text[64];
};
struct tutti_rank_name tutti_mesh_name(const struct tutti_mesh *mesh, int rank);

#endif
