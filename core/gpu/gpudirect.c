#include "core/gpu/gpu.h"

#include "core/gpu/direct_support.h"

static enum tutti_pci_level read_limit(const char *text) {
    int level = tutti_find_name(tutti_pci_level_names, TUTTI_PCI_LEVEL_COUNT, text, strlen(text));
    if (level < 0 && *text >= '0' && *text <= '9' && !text[1])
        level = *text - '0';
    if (level < 0)
        tutti_warn_once("NCCL_NET_GDR_LEVEL=%s is not LOC, PIX, PXB, PHB, SYS or a digit, and is taken for PXB", text);
    return level < 0 ? TUTTI_PXB : level < TUTTI_SYS ? (enum tutti_pci_level)level : TUTTI_SYS;
}

/* Returns true if the network may be given GPU memory. If not, `why` has the reason, unless the user asked for that. */
static bool may_go_direct(const struct tutti_gpu *gpu, char why[TUTTI_MESSAGE_BYTES]) {
    const struct tutti_gpudirect *direct = &gpu->gpudirect;
    enum tutti_pci_level limit = read_limit(gpu->peers->settings->gdr_level);
    const char *no_dma_buf = tutti_gpu_dma_buf_obstacle(gpu->peers->settings), *network = gpu->peers->network->name;
    *why = '\0';
    if (limit == TUTTI_LOC)
        return false;
    if (!gpu->device.coherent_bus)
        tutti_append(why, TUTTI_MESSAGE_BYTES, "a %s does not see what other devices write without a flush by the host",
                     gpu->device.target);
    else if (!(direct->support & (NCCL_PTR_CUDA | NCCL_PTR_DMABUF)))
        tutti_append(why, TUTTI_MESSAGE_BYTES,
                     "the network %s takes no GPU memory here, by a peer-memory driver or as a dma-buf", network);
    else if (!(direct->support & NCCL_PTR_CUDA) && no_dma_buf)
        tutti_append(why, TUTTI_MESSAGE_BYTES, "the network %s takes GPU memory only as a dma-buf, and %s", network,
                     no_dma_buf);
    else if (direct->nearest.level > limit)
        tutti_append(why, TUTTI_MESSAGE_BYTES,
                     "the nearest network device is at level %s, and NCCL_NET_GDR_LEVEL allows %s",
                     tutti_pci_level_names[direct->nearest.level], tutti_pci_level_names[limit]);
    return !*why;
}

void tutti_gpudirect_choose(struct tutti_gpu *gpu) {
    const struct tutti_network *network = gpu->peers->network;
    struct tutti_gpudirect *direct = &gpu->gpudirect;
    char why[TUTTI_MESSAGE_BYTES];
    direct->nearest =
        tutti_nics_nearest("/sys", gpu->device.bus_id.text, gpu->device.index, network->nics, network->usable_count);
    direct->support = ~0;
    for (int i = 0; i < direct->nearest.count; i++)
        direct->support &= network->pointer_kinds[direct->nearest.nics[i]];
    for (int index = TUTTI_CONN_KINDS; index < TUTTI_CONNS_PER_PEER; index++) {
        gpu->peers->options[index].device =
            network->usable[direct->nearest.nics[(index - TUTTI_CONN_KINDS) % direct->nearest.count]];
        gpu->peers->options[index].unbuffered_above = TUTTI_GPU_SMALL_BYTES;
    }
    direct->has_dma_buf = (direct->support & NCCL_PTR_DMABUF) && !tutti_gpu_dma_buf_obstacle(gpu->peers->settings);
    direct->is_allowed = may_go_direct(gpu, why);
}

/* Sockets never take GPU memory, and have their own warning if they stand in for a network that might. */
void tutti_gpudirect_warn(const struct tutti_gpu *gpu) {
    char why[TUTTI_MESSAGE_BYTES];
    if (gpu->gpudirect.is_allowed)
        tutti_gpu_warn_about_kernel(&gpu->device);
    else if (!tutti_network_is_sockets(gpu->peers->network) && !may_go_direct(gpu, why) && *why)
        tutti_warn_once("GPU data is staged in host memory on its way to the network, since %s. NCCL_NET_GDR_LEVEL=LOC "
                        "accepts that",
                        why);
}
