/* The TCP network plugin. It runs no thread: bytes move when the caller posts or tests a request. */
#ifndef TUTTI_NET_SOCKET_H
#define TUTTI_NET_SOCKET_H

#include <tutti/net.h>

/* The core reaches the linked-in copy by this name. */
extern const ncclNet_v12_t tutti_net_socket;

#endif
