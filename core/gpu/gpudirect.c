#include "core/gpu/gpudirect.h"

#include "core/gpu/direct_support.h"

#include <stdio.h>
#include <stdlib.h>

/* NCCL's levels: the same device, one switch, several switches, a host bridge, and anything. */
enum level { LOC, PIX, PXB, PHB, SYS, LEVEL_COUNT };
static const char *const level_names[] = {"LOC", "PIX", "PXB", "PHB", "SYS"};
enum { PARTS_TO_BRIDGE = 3, HOPS_THROUGH_SWITCH = 4 };

struct place {
    char path[PATH_MAX]; /* such as /sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0; empty if unknown */
    long numa_node;
};

static void locate(const char *path, struct place *place) {
    char name[PATH_MAX + 16], line[16];
    place->numa_node = -1;
    if (!path || !realpath(path, place->path)) {
        *place->path = '\0';
        return;
    }
    snprintf(name, sizeof name, "%s/numa_node", place->path);
    FILE *file = fopen(name, "re");
    if (file && fgets(line, sizeof line, file))
        place->numa_node = strtol(line, NULL, 10);
    if (file)
        fclose(file);
}

static int count_parts(const char *path) {
    int count = 0;
    for (; *path; path++)
        count += *path == '/';
    return count;
}

static int count_common_parts(const char *a, const char *b) {
    int count = 0;
    for (size_t length; *a && *b; a += length, b += length, count++) {
        length = 1 + strcspn(a + 1, "/");
        if (length != 1 + strcspn(b + 1, "/") || strncmp(a, b, length) != 0)
            break;
    }
    return count;
}

static enum level level_between(const struct place *a, const struct place *b) {
    int common = count_common_parts(a->path, b->path);
    if (common <= PARTS_TO_BRIDGE)
        return common == PARTS_TO_BRIDGE || (a->numa_node >= 0 && a->numa_node == b->numa_node) ? PHB : SYS;
    return count_parts(a->path) + count_parts(b->path) - 2 * common <= HOPS_THROUGH_SWITCH ? PIX : PXB;
}

static enum level read_limit(const char *text) {
    int level = tutti_find_name(level_names, LEVEL_COUNT, text, strlen(text));
    if (level < 0 && *text >= '0' && *text <= '9' && !text[1])
        level = *text - '0';
    if (level < 0)
        tutti_warn_once("NCCL_NET_GDR_LEVEL=%s is not LOC, PIX, PXB, PHB, SYS or a digit, and is taken for PXB", text);
    return level < 0 ? PXB : level < SYS ? (enum level)level : SYS;
}

/* The devices that are equally near, and what all of them take. */
struct nearest {
    int count, devices[TUTTI_MAX_NET_DEVICES];
    enum level level;
    int support;
};

static struct nearest find_nearest(const struct tutti_gpu *gpu) {
    const struct tutti_peers *peers = gpu->peers;
    struct nearest found = {.level = SYS};
    struct place own, other;
    char path[64];
    int best = -1;
    snprintf(path, sizeof path, "/sys/bus/pci/devices/%s", gpu->device.bus_id.text);
    locate(path, &own);
    for (int i = 0; i < peers->network->usable_count; i++) {
        /* GPUs that are equally near to several devices start at different ones. */
        int device = peers->network->usable[(i + gpu->device.index) % peers->network->usable_count];
        ncclNetProperties_v12_t properties;
        if (tutti_plugin_properties(&peers->network->plugin, device, &properties))
            continue;
        locate(properties.pciPath, &other);
        int nearness = 2 * count_common_parts(own.path, other.path) + (own.numa_node == other.numa_node);
        if (nearness > best) {
            best = nearness;
            found = (struct nearest){.level = level_between(&own, &other), .support = properties.ptrSupport};
        }
        if (nearness == best) {
            found.support &= properties.ptrSupport;
            found.devices[found.count++] = device;
        }
    }
    return found;
}

/* Whether the network may be given GPU memory. If not, `why` has the reason, or is empty if the user asked for that. */
static bool may_go_direct(const struct tutti_gpu *gpu, const struct nearest *nearest, char why[TUTTI_MESSAGE_BYTES]) {
    const struct tutti_settings *settings = gpu->peers->settings;
    enum level limit = read_limit(settings->gdr_level);
    const char *no_dma_buf = tutti_gpu_dma_buf_obstacle(settings);
    *why = '\0';
    if (limit == LOC)
        return false;
    if (!gpu->device.coherent_bus)
        tutti_append(why, TUTTI_MESSAGE_BYTES, "a %s does not see what other devices write without a flush by the host",
                     gpu->device.target);
    else if (!(nearest->support & (NCCL_PTR_CUDA | NCCL_PTR_DMABUF)))
        tutti_append(why, TUTTI_MESSAGE_BYTES,
                     "the network %s takes no GPU memory here, by a peer-memory driver or as a dma-buf",
                     gpu->peers->network->name);
    else if (!(nearest->support & NCCL_PTR_CUDA) && no_dma_buf)
        tutti_append(why, TUTTI_MESSAGE_BYTES, "the network %s takes GPU memory only as a dma-buf, and %s",
                     gpu->peers->network->name, no_dma_buf);
    else if (nearest->level > limit)
        tutti_append(why, TUTTI_MESSAGE_BYTES,
                     "the nearest network device is at level %s, and NCCL_NET_GDR_LEVEL allows %s",
                     level_names[nearest->level], level_names[limit]);
    return !*why;
}

void tutti_gpu_choose_network_devices(struct tutti_gpu *gpu) {
    struct nearest nearest = find_nearest(gpu);
    char why[TUTTI_MESSAGE_BYTES];
    gpu->peers->gpu_device_count = nearest.count;
    memcpy(gpu->peers->gpu_devices, nearest.devices, sizeof nearest.devices);
    gpu->has_dma_buf = (nearest.support & NCCL_PTR_DMABUF) && !tutti_gpu_dma_buf_obstacle(gpu->peers->settings);
    gpu->direct_network = may_go_direct(gpu, &nearest, why);
}

void tutti_gpu_warn_about_network(const struct tutti_gpu *gpu) {
    char why[TUTTI_MESSAGE_BYTES];
    if (gpu->direct_network) {
        tutti_gpu_warn_about_kernel(&gpu->device);
        return;
    }
    /* Sockets never take GPU memory, and have their own warning if they stand in for something that might. */
    if (tutti_network_is_sockets(gpu->peers->network))
        return;
    struct nearest nearest = find_nearest(gpu);
    if (!may_go_direct(gpu, &nearest, why) && *why)
        tutti_warn_once("GPU data is staged in host memory on its way to the network, since %s. NCCL_NET_GDR_LEVEL=LOC "
                        "accepts that",
                        why);
}
