/* Sets up TCP connections for a plugin's listen, connect and accept, without blocking. A handle holds the listener's
 * address and a random ticket. The sender must send the ticket first; any other connection is dropped.
 *
 * `protocol` names what will be spoken, and its version, in up to 7 characters. */
#ifndef TUTTI_COMMON_HANDSHAKE_H
#define TUTTI_COMMON_HANDSHAKE_H

#include "plugins/common/interfaces.h"

/* Only this many bytes of a handle are used. They tell it from any other handle. */
enum { TUTTI_HANDSHAKE_HANDLE_BYTES = 44 };

struct tutti_line {
    int fd; /* -1 until the connection is made, and then the caller's */
    struct tutti_address peer;
};

/* A dialer owns the connections that a communicator has begun to make. The ABI cannot cancel them, so finalize does. An
 * unreachable peer is retried for a while. Call tutti_dialer_create from init only. */
struct tutti_dialer *tutti_dialer_create(const char *protocol);
void tutti_dialer_destroy(struct tutti_dialer *dialer);
ncclResult_t tutti_dialer_connect(struct tutti_dialer *dialer, const struct tutti_interface *from, const void *opaque,
                                  struct tutti_line *line);

/* Gives the listener's address in a handle. Returns false unless the handle's protocol starts with `protocol`. */
bool tutti_handle_address(const void *opaque, const char *protocol, struct tutti_address *address);

struct tutti_listener;
ncclResult_t tutti_listener_open(const char *protocol, const struct tutti_interface *on, void *opaque,
                                 struct tutti_listener **opened);
ncclResult_t tutti_listener_accept(struct tutti_listener *listener, struct tutti_line *line);
void tutti_listener_close(struct tutti_listener *listener);

/* Lists the interfaces that NCCL_SOCKET_IFNAME, NCCL_SOCKET_FAMILY and NCCL_COMM_ID select. Call it from init only. */
ncclResult_t tutti_plugin_interfaces(struct tutti_interfaces *interfaces);

#endif
