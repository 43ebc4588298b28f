/* The C functions that RCCL exports under other prefixes than nccl, and that only the drop-in has. rccl-tests finds the
 * queries with dlsym, and declares their types itself, so no installed header has them. */
#ifndef TUTTI_TOOLS_DROPIN_RCCL_ONLY_H
#define TUTTI_TOOLS_DROPIN_RCCL_ONLY_H

#include <rccl/rccl.h>

#pragma GCC visibility push(default)

/* These three give the algorithm, protocol and channels that a call would get. `coll` is one of NCCL's ncclFunc_t. Only
 * the second has buffers to show where the call runs. The others assume the GPU, if the communicator has one. */
ncclResult_t rcclGetAlgoInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t datatype, int collNetSupport,
                             int nvlsSupport, int numPipeOps, int *algo, int *protocol, int *maxChannels);
ncclResult_t rcclGetCollImplInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t datatype, ncclRedOp_t op,
                                 const void *sendbuff, void *recvbuff, int graphCapturing, int *algo, int *protocol,
                                 int *maxChannels);
ncclResult_t rcclSymKGetInfo(ncclComm_t comm, int coll, uint64_t count, ncclDataType_t datatype, ncclRedOp_t op,
                             int *algo, int *protocol, int *maxChannels);
ncclResult_t rcclGetAlgoName(int algo, const char **name);
ncclResult_t rcclGetProtocolName(int protocol, const char **name);

/* These only refuse. */
ncclResult_t mscclLoadAlgo(const char *path, int *handle, int rank);
ncclResult_t mscclRunAlgo(const void *sendBuff, const size_t sendCounts[], const size_t sDisPls[], void *recvBuff,
                          const size_t recvCounts[], const size_t rDisPls[], size_t count, ncclDataType_t dataType,
                          int root, int peer, ncclRedOp_t op, int handle, ncclComm_t comm, hipStream_t stream);
ncclResult_t mscclUnloadAlgo(int handle);

extern __typeof__(rcclGetAlgoInfo) prcclGetAlgoInfo;
extern __typeof__(rcclGetCollImplInfo) prcclGetCollImplInfo;
extern __typeof__(rcclSymKGetInfo) prcclSymKGetInfo;
extern __typeof__(rcclGetAlgoName) prcclGetAlgoName;
extern __typeof__(rcclGetProtocolName) prcclGetProtocolName;
extern __typeof__(mscclLoadAlgo) pmscclLoadAlgo;
extern __typeof__(mscclRunAlgo) pmscclRunAlgo;
extern __typeof__(mscclUnloadAlgo) pmscclUnloadAlgo;

#pragma GCC visibility pop

#endif
