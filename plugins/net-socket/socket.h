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

/* ---- With these the core spares a message its copies, and most of the ABI's calls. ---- */

/* Sends a message that is `head_size` bytes at `data`, and then the body, on a comm that has no request. Returns null
 * if the send is complete, or else its request. That no longer needs the body, which has been copied behind the head if
 * it had to be. */
void *tutti_socket_send_parts(void *comm, char *data, size_t head_size, const void *body, size_t body_size);

enum tutti_socket_sight { TUTTI_SOCKET_SEES_NOTHING, TUTTI_SOCKET_SEES_IT, TUTTI_SOCKET_SEES_OTHER };

/* Looks for the message that the oldest receive would get, if it has `size` bytes. It then lies at *data, aligned to 8
 * bytes, until the comm is next used. After TUTTI_SOCKET_SEES_OTHER, only a test of that receive can go on. */
enum tutti_socket_sight tutti_socket_peek(void *comm, size_t size, const char **data);
/* Drops the message that has just been seen, and ends at `end`. The receive is left for the next. */
void tutti_socket_skip(void *comm, const char *end);

#endif
