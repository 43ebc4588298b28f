/* The plugin for InfiniBand and RoCE, on libibverbs. Its only thread logs the cards' events. */
#include "plugins/net-ib/connection.h"
#include "plugins/net-ib/memory.h"
#include "plugins/net-ib/setup.h"
#include "plugins/net-ib/transfer.h"

static ncclResult_t count_devices(int *count) {
    *count = ib_device_count();
    return ncclSuccess;
}

static ncclResult_t get_properties(int index, ncclNetProperties_v12_t *properties) {
    struct ib_device *device = NULL;
    ncclResult_t result = ib_device_get(index, &device);
    if (!result)
        *properties = device->properties;
    return result;
}

const ncclNet_v12_t tutti_net_ib = {
    .name = "IB",
    .init = ib_init,
    .devices = count_devices,
    .getProperties = get_properties,
    .listen = ib_listen,
    .connect = ib_connect,
    .accept = ib_accept,
    .regMr = ib_register,
    .regMrDmaBuf = ib_register_dma_buf,
    .deregMr = ib_deregister,
    .isend = ib_send,
    .irecv = ib_receive,
    .iflush = ib_flush,
    .test = ib_test,
    .closeSend = ib_connection_close,
    .closeRecv = ib_connection_close,
    .closeListen = ib_close_listener,
    .finalize = ib_finalize,
};
