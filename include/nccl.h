/* The name under which programs written for NCCL include the API. */
#ifndef TUTTI_NCCL_H
#define TUTTI_NCCL_H

#include "rccl/rccl.h"

#endif
