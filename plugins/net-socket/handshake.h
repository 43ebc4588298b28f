/* Setting up TCP connections without waiting. A handle holds the listener's address and a random ticket, which the
 * sender must show first; any other connection is dropped. */
#ifndef TUTTI_NET_SOCKET_HANDSHAKE_H
#define TUTTI_NET_SOCKET_HANDSHAKE_H

#include "plugins/common/interfaces.h"

/* The connections that a communicator has begun to make. The ABI cannot cancel them, so finalize does. */
struct tutti_dialer;

struct tutti_dialer *tutti_dialer_create(void);
void tutti_dialer_destroy(struct tutti_dialer *dialer);
/* *stream stays null until the connection is made. */
ncclResult_t tutti_dialer_connect(struct tutti_dialer *dialer, const struct tutti_interface *from, void *opaque,
                                  void **stream);

ncclResult_t tutti_listener_open(const struct tutti_interface *on, void *opaque, void **opened);
/* These have the ABI's signatures. */
ncclResult_t tutti_listener_accept(void *opaque, void **stream, ncclNetDeviceHandle_v12_t **device_handle);
ncclResult_t tutti_listener_close(void *opaque);

#endif
