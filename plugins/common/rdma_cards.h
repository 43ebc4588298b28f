/* What the kernel shows of the host's fast networks, whether or not a plugin can use them. */
#ifndef TUTTI_COMMON_RDMA_CARDS_H
#define TUTTI_COMMON_RDMA_CARDS_H

#include <stdbool.h>

/* InfiniBand, RoCE, EFA or Slingshot. */
bool tutti_host_has_rdma_card(void);

#endif
