/* The resources that a program makes for its calls: buffers, registrations and reduction operators. A communicator owns
 * its registrations and operators. The program owns the buffers. */
#ifndef TUTTI_COMM_RESOURCES_H
#define TUTTI_COMM_RESOURCES_H

#include "core/comm/comm.h"

/* Allocates GPU memory if `prefers_gpu` and there is a GPU, and otherwise host memory that peers can map. */
ncclResult_t tutti_buffer_allocate(size_t size, bool prefers_gpu, void **start);
ncclResult_t tutti_buffer_free(void *start);

ncclResult_t tutti_comm_register(ncclComm_t comm, void *start, size_t size, void **handle);
/* Returns false if the handle is not one of the communicator's. */
bool tutti_comm_deregister(ncclComm_t comm, void *handle);

/* An operator is a pre-multiplied sum. Its id is unique in the process, so its use on another communicator fails. */
struct tutti_operator {
    int id;
    ncclDataType_t type;
    const void *scalar_at; /* or null, and then the value is in `scalar` */
    uint64_t scalar;
};

/* Sets sum->id, and adds a copy of the operator to the communicator. */
ncclResult_t tutti_operator_add(ncclComm_t comm, struct tutti_operator *sum);
/* Returns null, and reports that in the name of `function`, if the communicator has no such operator. */
struct tutti_operator *tutti_operator_find(const char *function, ncclComm_t comm, int id);
void tutti_operator_remove(ncclComm_t comm, struct tutti_operator *sum);

#endif
