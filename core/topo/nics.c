#include "core/topo/nics.h"

#include "core/util/system.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const tutti_pci_level_names[] = {"LOC", "PIX", "PXB", "PHB", "SYS"};

enum { PARTS_TO_BRIDGE = 2, HOPS_THROUGH_SWITCH = 4 };

struct place {
    char resolved[PATH_MAX];
    const char *path; /* its end, such as /devices/pci0000:00/0000:00:01.0/0000:01:00.0; empty if it is not known */
    long numa_node;
};

static void locate(const char *path, struct place *place) {
    char line[16];
    const char *found = path && realpath(path, place->resolved) ? strstr(place->resolved, "/devices/") : NULL;
    place->path = found ? found : "";
    place->numa_node =
        found && tutti_read_line(line, sizeof line, "%s/numa_node", place->resolved) ? strtol(line, NULL, 10) : -1;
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

static enum tutti_pci_level level_between(const struct place *a, const struct place *b) {
    int common = count_common_parts(a->path, b->path);
    if (common <= PARTS_TO_BRIDGE)
        return common == PARTS_TO_BRIDGE || (a->numa_node >= 0 && a->numa_node == b->numa_node) ? TUTTI_PHB : TUTTI_SYS;
    int hops = count_common_parts(a->path, a->path) + count_common_parts(b->path, b->path) - 2 * common;
    return hops <= HOPS_THROUGH_SWITCH ? TUTTI_PIX : TUTTI_PXB;
}

struct tutti_nic_affinity tutti_nics_nearest(const char *sysfs, const char *bus_id, int gpu_index,
                                             const struct tutti_nic *nics, int count) {
    struct tutti_nic_affinity found = {.level = TUTTI_SYS, .rail = -1};
    struct place gpu, nic;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/bus/pci/devices/%s", sysfs, bus_id);
    locate(path, &gpu);
    int nearest[TUTTI_MAX_NET_DEVICES];
    for (int place = 0, best = -1; place < count; place++) {
        locate(nics[place].pci_path, &nic);
        int score = 2 * count_common_parts(gpu.path, nic.path) + (gpu.numa_node == nic.numa_node);
        if (score > best) {
            best = score;
            found = (struct tutti_nic_affinity){.level = level_between(&gpu, &nic)};
        }
        if (score == best)
            nearest[found.count++] = place;
    }
    for (int i = 0; i < found.count; i++)
        found.nics[i] = nearest[(i + gpu_index) % found.count];
    if (found.count)
        found.rail = nics[*found.nics].rail < 0 ? *found.nics : nics[*found.nics].rail;
    return found;
}
