/* The rule of `tutti check-net` about GPU memory. Both sides use the first GPU. */
#include "tools/tutti/check_rules.h"
#include "tools/tutti/perf_gpu.h"

#include <unistd.h>

enum { BYTES = 2 * 1024 * 1024, OFFSET = 4096 + 16, SIZE = TUTTI_NET_PIECE_BYTES };

static struct perf_gpu gpu;

static void require_gpu(struct side *side, ncclResult_t result) {
    if (result)
        violation(side, "%s", tutti_last_error());
}

/* A plugin may offer GPU memory only if its init finds the runtime loaded. */
void open_gpu_for_plugin(struct side *side) {
    static const struct perf_options plain;
    if (open_gpu_runtime(side->settings->gpu))
        end_side(side, EXIT_NOT_APPLICABLE, "%s", tutti_last_error());
    require_gpu(side, open_gpu(&gpu, &plain, 0, BYTES));
}

/* The link's own memory holds the host's copy of the GPU's buffer. */
static void pass_through_gpu(struct link *link, void *mhandle, size_t number) {
    struct side *side = link->side;
    const struct tutti_plugin *plugin = &side->network.plugin;
    const struct piece piece = {OFFSET, SIZE, 0};
    struct link direct = *link;
    direct.memory = gpu.buffers[0];
    direct.mhandle = mhandle;
    fill_piece(link, piece, number);
    require_gpu(side, upload(&gpu, 0, link->memory, OFFSET + SIZE));
    complete(&direct, post(&direct, &piece, 1), NULL);
    void *flush = NULL;
    if (!side->sends && plugin->iflush)
        MUST(side, "iflush",
             plugin->iflush(link->connection, 1, &(void *){direct.memory + OFFSET}, &(int){SIZE}, &mhandle, &flush));
    if (flush)
        complete(&direct, flush, NULL);
    require_gpu(side, download(&gpu, 0, link->memory, OFFSET + SIZE));
    check_piece(link, piece, number);
    meet(side);
    MUST(side, "deregMr", plugin->deregMr(link->connection, mhandle));
}

/* Returns -1 unless the library would use a dma-buf, on both sides. */
static int export_dma_buf(struct side *side, uint64_t *offset) {
    const int setting = side->settings->dma_buf;
    int fd = -1;
    bool works = side->properties.ptrSupport & NCCL_PTR_DMABUF && side->network.plugin.regMrDmaBuf &&
                 (tutti_runtime.vendor->is_cuda ? setting != 0 : setting > 0) &&
                 tutti_runtime.vendor->export_dma_buf(gpu.buffers[0], BYTES, &fd, offset);
    bool other_works;
    tell(side, &works, sizeof works);
    hear(side, &other_works, sizeof other_works);
    return works && other_works ? fd : -1;
}

void check_gpu_memory(struct side *side) {
    const struct tutti_plugin *plugin = &side->network.plugin;
    const bool takes_pointers = side->properties.ptrSupport & NCCL_PTR_CUDA;
    uint64_t offset = 0;
    const int dma_buf = export_dma_buf(side, &offset);
    void *mhandle = NULL;
    if (!takes_pointers && dma_buf < 0)
        end_side(side, EXIT_NOT_APPLICABLE,
                 side->properties.ptrSupport & NCCL_PTR_DMABUF
                     ? "it takes GPU memory only as a dma-buf, which the runtime or NCCL_DMABUF_ENABLE does not allow"
                     : "it takes no GPU memory");
    struct link link = open_link(side, side->sends, OFFSET + SIZE);
    if (takes_pointers) {
        MUST(side, "regMr", plugin->regMr(plugin, link.connection, gpu.buffers[0], BYTES, NCCL_PTR_CUDA, &mhandle));
        pass_through_gpu(&link, mhandle, 0);
    }
    if (dma_buf >= 0) {
        MUST(side, "regMrDmaBuf",
             plugin->regMrDmaBuf(link.connection, gpu.buffers[0], BYTES, NCCL_PTR_CUDA, offset, dma_buf, &mhandle));
        pass_through_gpu(&link, mhandle, 1);
        close(dma_buf);
    }
    close_link(&link);
    tutti_append(side->record->remark, sizeof side->record->remark, "by %s%s%s", takes_pointers ? "regMr" : "",
                 takes_pointers && dma_buf >= 0 ? " and " : "", dma_buf >= 0 ? "regMrDmaBuf" : "");
}
