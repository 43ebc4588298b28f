/* What a program makes for its calls to use: buffers, registrations and reduction operators. */
#ifndef TUTTI_COMM_RESOURCES_H
#define TUTTI_COMM_RESOURCES_H

#include "core/comm/comm.h"

/* Gives GPU memory if `prefers_gpu` and there is a GPU, and otherwise host memory that peers can map. */
ncclResult_t tutti_buffer_allocate(size_t size, bool prefers_gpu, void **start);
ncclResult_t tutti_buffer_free(void *start);

ncclResult_t tutti_comm_register(ncclComm_t comm, void *start, size_t size, void **handle);
/* Returns false if the handle is not one of the communicator's. */
bool tutti_comm_deregister(ncclComm_t comm, void *handle);

/* A pre-multiplied sum. Its id is unique in the process, so one that strays to another communicator is caught. */
struct tutti_operator {
    int id;
    ncclDataType_t type;
    const void *scalar_at; /* or null, and then the value is in `scalar` */
    uint64_t scalar;
};

/* Keeps a copy, and sets sum->id. */
ncclResult_t tutti_operator_add(ncclComm_t comm, struct tutti_operator *sum);
/* Returns null, and reports that in the name of `function`, if the communicator has no such operator. */
struct tutti_operator *tutti_operator_find(const char *function, ncclComm_t comm, int id);
void tutti_operator_remove(ncclComm_t comm, struct tutti_operator *sum);

#endif
