/* Asks the GPU runtime that the process has loaded about GPU memory. The plugin never loads a runtime itself. */
#ifndef TUTTI_NET_OFI_GPU_H
#define TUTTI_NET_OFI_GPU_H

#include <rdma/fi_domain.h>

/* Returns FI_HMEM_SYSTEM if there is no runtime, and so no GPU memory to send. */
enum fi_hmem_iface ofi_gpu_kind(void);
/* Returns the runtime's index of the GPU that has the memory, or 0 if the runtime does not tell. */
int ofi_gpu_index(enum fi_hmem_iface kind, const void *memory);

#endif
