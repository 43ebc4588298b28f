/* The TCP network plugin. It runs no thread: bytes move when the caller posts or tests a request. */
#ifndef TUTTI_NET_SOCKET_H
#define TUTTI_NET_SOCKET_H

#include <poll.h>
#include <stdbool.h>
#include <tutti/net.h>

/* The core reaches the linked-in copy by this name. */
extern const ncclNet_v12_t tutti_net_socket;

/* A send's tag selects nothing. This one hints that the receive's buffer starts on a cache line. */
#define TUTTI_SOCKET_TAG_FOR_ALIGNED INT32_MIN

/* Gives the poll that shows when a request that has just been tested can go on. Returns false if none would. */
bool tutti_net_find_socket(void *request, struct pollfd *socket);

#endif
