/* Declares versions 6 to 11 of the plugin ABI, with NCCL's layouts. docs/plugins.md lists what each one changed. */
#ifndef TUTTI_COMMON_OLDER_ABIS_H
#define TUTTI_COMMON_OLDER_ABIS_H

#include <tutti/net.h>

enum { TUTTI_OLDEST_ABI = 6, TUTTI_NEWEST_ABI = 12 };
/* This is the largest message in the versions whose sizes are ints. */
#define TUTTI_INT_ABI_MAX_BYTES ((size_t)1 << 30)

typedef struct {
    int ndevs;
    int devs[4];
} ncclNetVDeviceProps_v9_t;

#define ABI_PROPERTIES_HEAD                                                                                            \
    char *name;                                                                                                        \
    char *pciPath;                                                                                                     \
    uint64_t guid;                                                                                                     \
    int ptrSupport;
#define ABI_PROPERTIES_LINK                                                                                            \
    int speed;                                                                                                         \
    int port;                                                                                                          \
    float latency;                                                                                                     \
    int maxComms;                                                                                                      \
    int maxRecvs;
#define ABI_PROPERTIES_DRIVER                                                                                          \
    ncclNetDeviceType netDeviceType;                                                                                   \
    int netDeviceVersion;
#define ABI_PROPERTIES_V9                                                                                              \
    ABI_PROPERTIES_HEAD int regIsGlobal;                                                                               \
    int forceFlush;                                                                                                    \
    ABI_PROPERTIES_LINK ABI_PROPERTIES_DRIVER ncclNetVDeviceProps_v9_t vProps;                                         \
    size_t maxP2pBytes;                                                                                                \
    size_t maxCollBytes;

/* clang-format off */
typedef struct { ABI_PROPERTIES_HEAD ABI_PROPERTIES_LINK } ncclNetProperties_v6_t;
typedef struct { ABI_PROPERTIES_HEAD ABI_PROPERTIES_LINK ABI_PROPERTIES_DRIVER } ncclNetProperties_v7_t;
typedef struct { ABI_PROPERTIES_HEAD int regIsGlobal; ABI_PROPERTIES_LINK ABI_PROPERTIES_DRIVER } ncclNetProperties_v8_t;
typedef struct { ABI_PROPERTIES_V9 } ncclNetProperties_v9_t; /* and 10 */
typedef struct { ABI_PROPERTIES_V9 int maxMultiRequestSize; } ncclNetProperties_v11_t;
/* clang-format on */

/* These copy, between the properties of any two versions, what came with version 6, 7, 8 and 9. */
#define TUTTI_COPY_PROPERTIES_V6(to, from)                                                                             \
    ((to).name = (from).name, (to).pciPath = (from).pciPath, (to).guid = (from).guid,                                  \
     (to).ptrSupport = (from).ptrSupport, (to).speed = (from).speed, (to).port = (from).port,                          \
     (to).latency = (from).latency, (to).maxComms = (from).maxComms, (to).maxRecvs = (from).maxRecvs)
#define TUTTI_COPY_PROPERTIES_V7(to, from)                                                                             \
    (TUTTI_COPY_PROPERTIES_V6(to, from), (to).netDeviceType = (from).netDeviceType,                                    \
     (to).netDeviceVersion = (from).netDeviceVersion)
#define TUTTI_COPY_PROPERTIES_V8(to, from) (TUTTI_COPY_PROPERTIES_V7(to, from), (to).regIsGlobal = (from).regIsGlobal)
#define TUTTI_COPY_PROPERTIES_V9(to, from)                                                                             \
    (TUTTI_COPY_PROPERTIES_V8(to, from), (to).forceFlush = (from).forceFlush, (to).maxP2pBytes = (from).maxP2pBytes,   \
     (to).maxCollBytes = (from).maxCollBytes)

/* The device handle and the config are the same in every version that has them. */
#define ABI_LISTEN ncclResult_t (*listen)(int dev, void *handle, void **listenComm);
#define ABI_CONNECT ncclResult_t (*connect)(int dev, void *handle, void **sendComm, ncclNetDeviceHandle_v12_t **device);
#define ABI_ACCEPT ncclResult_t (*accept)(void *listenComm, void **recvComm, ncclNetDeviceHandle_v12_t **device);
#define ABI_MEMORY(size_type)                                                                                          \
    ncclResult_t (*regMr)(void *comm, void *data, size_type size, int type, void **mhandle);                           \
    ncclResult_t (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset, int fd,                \
                                void **mhandle);                                                                       \
    ncclResult_t (*deregMr)(void *comm, void *mhandle);
#define ABI_TRANSFERS(size_type)                                                                                       \
    ncclResult_t (*isend)(void *sendComm, void *data, size_type size, int tag, void *mhandle, void **request);         \
    ncclResult_t (*irecv)(void *recvComm, int n, void **data, size_type sizes[], int *tags, void **mhandles,           \
                          void **request);
#define ABI_PROFILED_TRANSFERS                                                                                         \
    ncclResult_t (*isend)(void *sendComm, void *data, size_t size, int tag, void *mhandle, void *phandle,              \
                          void **request);                                                                             \
    ncclResult_t (*irecv)(void *recvComm, int n, void **data, size_t *sizes, int *tags, void **mhandles,               \
                          void **phandles, void **request);
#define ABI_ENDING                                                                                                     \
    ncclResult_t (*iflush)(void *recvComm, int n, void **data, int *sizes, void **mhandles, void **request);           \
    ncclResult_t (*test)(void *request, int *done, int *sizes);                                                        \
    ncclResult_t (*closeSend)(void *sendComm);                                                                         \
    ncclResult_t (*closeRecv)(void *recvComm);                                                                         \
    ncclResult_t (*closeListen)(void *listenComm);
#define ABI_DEVICE_HOOKS                                                                                               \
    ncclResult_t (*getDeviceMr)(void *comm, void *mhandle, void **dptr_mhandle);                                       \
    ncclResult_t (*irecvConsumed)(void *recvComm, int n, void *request);

typedef struct {
    const char *name;
    ncclResult_t (*init)(ncclDebugLogger_t logFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v6_t *props);
    ABI_LISTEN
    ncclResult_t (*connect)(int dev, void *handle, void **sendComm);
    ncclResult_t (*accept)(void *listenComm, void **recvComm);
    ABI_MEMORY(int)
    ABI_TRANSFERS(int)
    ABI_ENDING
} ncclNet_v6_t;

typedef struct {
    const char *name;
    ncclResult_t (*init)(ncclDebugLogger_t logFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v7_t *props);
    ABI_LISTEN
    ABI_CONNECT
    ABI_ACCEPT
    ABI_MEMORY(int)
    ABI_TRANSFERS(int)
    ABI_ENDING
    ABI_DEVICE_HOOKS
} ncclNet_v7_t;

typedef struct {
    const char *name;
    ncclResult_t (*init)(ncclDebugLogger_t logFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v8_t *props);
    ABI_LISTEN
    ABI_CONNECT
    ABI_ACCEPT
    ABI_MEMORY(size_t)
    ABI_TRANSFERS(int)
    ABI_ENDING
    ABI_DEVICE_HOOKS
} ncclNet_v8_t;

typedef struct {
    const char *name;
    ncclResult_t (*init)(ncclDebugLogger_t logFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v9_t *props);
    ABI_LISTEN
    ABI_CONNECT
    ABI_ACCEPT
    ABI_MEMORY(size_t)
    ABI_TRANSFERS(size_t)
    ABI_ENDING
    ABI_DEVICE_HOOKS
    ncclResult_t (*makeVDevice)(int *d, ncclNetVDeviceProps_v9_t *props);
} ncclNet_v9_t;

typedef struct {
    const char *name;
    ncclResult_t (*init)(ncclDebugLogger_t logFunction, ncclProfilerCallback_t profFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v9_t *props);
    ABI_LISTEN
    ncclResult_t (*connect)(int dev, ncclNetCommConfig_v12_t *config, void *handle, void **sendComm,
                            ncclNetDeviceHandle_v12_t **device);
    ABI_ACCEPT
    ABI_MEMORY(size_t)
    ABI_PROFILED_TRANSFERS
    ABI_ENDING
    ABI_DEVICE_HOOKS
    ncclResult_t (*makeVDevice)(int *d, ncclNetVDeviceProps_v9_t *props);
} ncclNet_v10_t;

typedef struct {
    const char *name;
    ncclResult_t (*init)(void **ctx, uint64_t commId, ncclNetCommConfig_v12_t *config, ncclDebugLogger_t logFunction,
                         ncclProfilerCallback_t profFunction);
    ncclResult_t (*devices)(int *ndev);
    ncclResult_t (*getProperties)(int dev, ncclNetProperties_v11_t *props);
    ncclResult_t (*listen)(void *ctx, int dev, void *handle, void **listenComm);
    ncclResult_t (*connect)(void *ctx, int dev, void *handle, void **sendComm, ncclNetDeviceHandle_v12_t **device);
    ABI_ACCEPT
    ABI_MEMORY(size_t)
    ABI_PROFILED_TRANSFERS
    ABI_ENDING
    ABI_DEVICE_HOOKS
    ncclResult_t (*makeVDevice)(int *d, ncclNetVDeviceProps_v9_t *props);
    ncclResult_t (*finalize)(void *ctx);
    ncclResult_t (*setNetAttr)(void *ctx, ncclNetAttr_v12_t *netAttr);
} ncclNet_v11_t;

#endif
