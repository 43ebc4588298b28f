/* One thread that reads the asynchronous events of all devices, and logs them. A port that goes down fails no
 * connection here: a connection rides out a flap for as long as NCCL_IB_TIMEOUT lets it. */
#ifndef TUTTI_NET_IB_EVENTS_H
#define TUTTI_NET_IB_EVENTS_H

#include "plugins/net-ib/device.h"

/* The caller serialises these, and keeps the devices open from a successful start until the stop. */
ncclResult_t ib_events_start(struct ib_device *devices, int count);
void ib_events_stop(void);

#endif
