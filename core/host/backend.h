/* The host back end, which runs operations on ordinary memory on the thread that drives the scheduler. */
#ifndef TUTTI_HOST_BACKEND_H
#define TUTTI_HOST_BACKEND_H

#include "core/backend/backend.h"
#include "kernels/cpu/reduce.h"

extern const struct tutti_backend_table tutti_host_backend;

/* Returns the reduce kernels that TUTTI_CPU_KERNELS asks for, or null if this CPU cannot run them. */
const struct tutti_cpu_kernels *tutti_choose_cpu_kernels(const struct tutti_settings *settings);

#endif
