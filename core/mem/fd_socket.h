/* Passes file descriptors of shared memory between the ranks of a host, over Unix sockets (SCM_RIGHTS). Each rank of a
 * communicator owns one listening socket, and the mappings that have arrived there until they are taken.
 *
 * The sender posts a descriptor and only then tells the receiver of it, so the receiver never waits for one. */
#ifndef TUTTI_MEM_FD_SOCKET_H
#define TUTTI_MEM_FD_SOCKET_H

#include "core/bootstrap/protocol.h"
#include "core/util/list.h"

#include <pthread.h>
#include <sys/types.h>

/* A descriptor with this conn_index is not mapped, but kept for tutti_fd_socket_take_fd. */
enum { TUTTI_FD_UNMAPPED = -1 };

struct tutti_fd_name {
    int32_t sender;
    int16_t conn_index, writable;
    uint64_t block; /* a buffer's id, or 0 for the connection's ring */
};

struct tutti_mapping {
    char *start; /* null for none */
    size_t size;
    pid_t owner;
};

struct tutti_fd_socket {
    int listener;
    struct tutti_secret secret;
    pthread_mutex_t lock;
    TAILQ_HEAD(, tutti_passed_fd) passed;
};

/* Listens, and puts the socket's name into the peer info. On failure the name is 0, and the rank does not use shm. */
void tutti_fd_socket_open(struct tutti_fd_socket *fd_socket, int rank, struct tutti_peer_info *info);
void tutti_fd_socket_close(struct tutti_fd_socket *fd_socket);

/* Sends a descriptor without waiting. Returns an errno value, which is EAGAIN if the caller should try again. */
int tutti_fd_socket_post(const struct tutti_peer_info *to, int to_rank, struct tutti_fd_name name, int fd);
/* Does the same, but retries for up to a second. */
int tutti_fd_socket_post_retrying(const struct tutti_peer_info *to, int to_rank, struct tutti_fd_name name, int fd);
/* Gives the caller the named mapping. Returns false if it did not come or could not be mapped. Any thread may call
 * it. */
bool tutti_fd_socket_take(struct tutti_fd_socket *fd_socket, struct tutti_fd_name name, struct tutti_mapping *mapping);
/* Returns the named descriptor, which the caller closes with tutti_fd_close; or -1. */
int tutti_fd_socket_take_fd(struct tutti_fd_socket *fd_socket, struct tutti_fd_name name);
void tutti_mapping_release(struct tutti_mapping *mapping);

#endif
