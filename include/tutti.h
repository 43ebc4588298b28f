/* What Tutti offers beyond RCCL's API. */
#ifndef TUTTI_H
#define TUTTI_H

#include "rccl/rccl.h"

#define TUTTI_VERSION "0.1.0"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* Joins the job that the environment describes, as `tutti run` sets it. A process that no launcher started is a job
 * of one rank. ncclCommUserRank and ncclCommCount then give the rank and the size. */
ncclResult_t tuttiCommInitFromEnv(ncclComm_t *comm);

/* Page-aligned host memory that ranks on the same host read in place. Free it with ncclMemFree. */
ncclResult_t tuttiMemAllocHost(void **ptr, size_t size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
