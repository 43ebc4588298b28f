/* What versions 1.18 to 1.20 of libfabric's API added. The plugin may be built with older headers than the library that
 * it runs with, which then reads and writes the newer members of a struct. */
#ifndef TUTTI_NET_OFI_NEWER_API_H
#define TUTTI_NET_OFI_NEWER_API_H

#include <rdma/fi_domain.h>

#define OFI_WITH_CUDA_OPTION FI_VERSION(1, 18)
#define OFI_WITH_DMA_BUF FI_VERSION(1, 20)

enum { OFI_OPT_CUDA_API_PERMITTED = 10 };
#define OFI_MR_DMABUF (1ULL << 40)

/* Under OFI_MR_DMABUF, fi_mr_attr's first member points to one of these. */
struct ofi_mr_dmabuf {
    int fd;
    uint64_t offset;
    size_t len;
    void *base_addr;
};

struct ofi_mr_attr {
    struct fi_mr_attr known;
    uint64_t newer[8];
};

struct ofi_cq_err_entry {
    struct fi_cq_err_entry known;
    uint64_t newer[4];
};

#endif
