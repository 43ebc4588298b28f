/* A stream carries messages in order, in one direction of a TCP socket. It is the ABI's sendComm and recvComm. */
#ifndef TUTTI_NET_SOCKET_STREAM_H
#define TUTTI_NET_SOCKET_STREAM_H

#include "plugins/common/handshake.h"
#include "plugins/net-socket/pairing.h"

#include <tutti/net.h>

/* test reports sizes as int. */
#define TUTTI_STREAM_MAX_MESSAGE ((size_t)INT_MAX)

/* This holds TUTTI_SOCKET_RENO_US, and is set before any stream is opened. */
extern int tutti_socket_stream_reno_within_us;
/* So is this, which makes a send complete only once the peer's kernel has acknowledged it. A caller that has several
 * devices resends only unfinished sends when one fails, so a finished send must not depend on the link any more. */
extern bool tutti_socket_stream_confirms_sends;

/* Takes over the TCP socket, and closes it on failure. */
ncclResult_t tutti_socket_stream_open(const struct tutti_line *line, struct tutti_directory *directory,
                                      struct tutti_parties parties, bool sending, void **stream);

/* These have the ABI's signatures. */
ncclResult_t tutti_socket_stream_send(void *comm, void *data, size_t size, int tag, void *memory, void *profile,
                                      void **request);
ncclResult_t tutti_socket_stream_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **memory,
                                         void **profile, void **request);
ncclResult_t tutti_socket_stream_test(void *handle, int *done, int *size);
ncclResult_t tutti_socket_stream_close(void *comm);

#endif
