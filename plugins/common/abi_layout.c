/* Pins the layout of the plugin ABI to NCCL's. */
#include <tutti/net.h>

#define PIN(type, field, offset) _Static_assert(offsetof(type, field) == (offset), #type "." #field " has moved")

_Static_assert(sizeof(ncclNetProperties_v12_t) == 128, "the properties have changed size");
PIN(ncclNetProperties_v12_t, speed, 36);
PIN(ncclNetProperties_v12_t, maxRecvs, 52);
PIN(ncclNetProperties_v12_t, netDeviceType, 56);
PIN(ncclNetProperties_v12_t, vProps, 64);
PIN(ncclNetProperties_v12_t, maxP2pBytes, 104);
PIN(ncclNetProperties_v12_t, railId, 124);

_Static_assert(sizeof(ncclNet_v12_t) == 176, "the function table has changed size");
PIN(ncclNet_v12_t, regMr, 56);
PIN(ncclNet_v12_t, isend, 80);
PIN(ncclNet_v12_t, test, 104);
PIN(ncclNet_v12_t, finalize, 160);
