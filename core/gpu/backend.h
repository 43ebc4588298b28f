/* The GPU back end, which runs operations as kernels on the program's streams. This is the only header of gpu/ that the
 * rest of the core includes. libtutti.a has the table in backend.c, and libtutti-host.a has the one in host_only.c. */
#ifndef TUTTI_GPU_BACKEND_H
#define TUTTI_GPU_BACKEND_H

#include "core/backend/backend.h"
#include "core/rma/device.h"

extern const struct tutti_backend_table tutti_gpu_backend;
extern const struct tutti_rma_device_table *const tutti_gpu_rma; /* null in libtutti-host.a */

#endif
