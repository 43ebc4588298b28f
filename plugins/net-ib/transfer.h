/* Moves messages over an IB connection. These functions have the ABI's signatures. */
#ifndef TUTTI_NET_IB_TRANSFER_H
#define TUTTI_NET_IB_TRANSFER_H

#include <tutti/net.h>

ncclResult_t ib_send(void *comm, void *data, size_t size, int tag, void *mhandle, void *profile, void **handle);
ncclResult_t ib_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **mhandles, void **profiles,
                        void **handle);
ncclResult_t ib_flush(void *comm, int count, void **data, int *sizes, void **mhandles, void **handle);
ncclResult_t ib_test(void *handle, int *done, int *sizes);

#endif
