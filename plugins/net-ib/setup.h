/* Makes a communicator's context, and sets up connections without blocking. The ends exchange what their queue pairs
 * need over TCP, and the sender then says that it is ready for adverts. Both then close the socket. These functions
 * have the ABI's signatures. */
#ifndef TUTTI_NET_IB_SETUP_H
#define TUTTI_NET_IB_SETUP_H

#include <tutti/net.h>

ncclResult_t ib_init(void **opaque, uint64_t comm_id, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t logger,
                     ncclProfilerCallback_t profiler);
ncclResult_t ib_finalize(void *opaque);
ncclResult_t ib_listen(void *opaque, int device, void *handle, void **opened);
ncclResult_t ib_connect(void *opaque, int device, void *handle, void **connection,
                        ncclNetDeviceHandle_v12_t **device_handle);
ncclResult_t ib_accept(void *opaque, void **connection, ncclNetDeviceHandle_v12_t **device_handle);
ncclResult_t ib_close_listener(void *opaque);

#endif
