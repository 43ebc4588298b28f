/* Pins the layout of the plugin ABI to NCCL's. */
#include "plugins/common/older_abis.h"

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

#define PIN_VERSION(table, table_size, properties, properties_size, speed_at)                                          \
    _Static_assert(sizeof(table) == (table_size) && sizeof(properties) == (properties_size),                           \
                   #table " has changed size");                                                                        \
    PIN(table, test, 104);                                                                                             \
    PIN(properties, speed, speed_at)

PIN_VERSION(ncclNet_v6_t, 136, ncclNetProperties_v6_t, 48, 28);
PIN_VERSION(ncclNet_v7_t, 152, ncclNetProperties_v7_t, 56, 28);
PIN_VERSION(ncclNet_v8_t, 152, ncclNetProperties_v8_t, 64, 32);
PIN_VERSION(ncclNet_v9_t, 160, ncclNetProperties_v9_t, 104, 36);
PIN_VERSION(ncclNet_v10_t, 160, ncclNetProperties_v9_t, 104, 36);
PIN_VERSION(ncclNet_v11_t, 176, ncclNetProperties_v11_t, 112, 36);
PIN(ncclNetProperties_v9_t, maxP2pBytes, 88);
PIN(ncclNetProperties_v11_t, maxMultiRequestSize, 104);
