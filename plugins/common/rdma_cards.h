/* Asks the kernel whether the host has RDMA NICs, whether or not a plugin can use them. */
#ifndef TUTTI_COMMON_RDMA_CARDS_H
#define TUTTI_COMMON_RDMA_CARDS_H

#include <stdbool.h>

/* Returns true for InfiniBand, RoCE, EFA or Slingshot. */
bool tutti_host_has_rdma_card(void);
bool tutti_host_has_efa_card(void);
bool tutti_host_has_slingshot_card(void);

#endif
