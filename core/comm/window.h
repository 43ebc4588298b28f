/* Registers a window with all ranks, and deregisters it. A window's buffer is also an ordinary registered buffer. */
#ifndef TUTTI_COMM_WINDOW_H
#define TUTTI_COMM_WINDOW_H

#include "core/comm/group.h"
#include "core/rma/window.h"

/* Takes the communicator's next two sequence numbers for the exchanges, and returns the first. */
uint32_t tutti_window_number(ncclComm_t comm);
/* Adds the registration to a group, whose end sets *handle. `gpu_address` is 0 for ordinary host memory. */
ncclResult_t tutti_window_register(struct tutti_group *group, ncclComm_t comm, uint32_t number, void *start,
                                   size_t size, uint64_t gpu_address, ncclWindow_t *handle);
/* The caller keeps the communicator open. */
void tutti_window_deregister(ncclComm_t comm, struct tutti_window *window);

#endif
