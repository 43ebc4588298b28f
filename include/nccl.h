/* Programs written for NCCL include the API under this name. */
#ifndef TUTTI_NCCL_H
#define TUTTI_NCCL_H

#include "rccl/rccl.h"

#endif
