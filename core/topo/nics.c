#include "core/topo/nics.h"

#include "core/topo/topo_file.h"
#include "core/util/log.h"
#include "core/util/system.h"
#include "plugins/common/pci_address.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const tutti_pci_level_names[] = {"LOC", "PIX", "PXB", "PHB", "SYS"};

enum { PARTS_TO_BRIDGE = 2, HOPS_THROUGH_SWITCH = 4 };

struct place {
    char path[PATH_MAX]; /* such as /devices/pci0000:00/0000:00:01.0/0000:01:00.0; empty if it is not known */
    long numa_node;
};

static void locate_in_sysfs(const char *path, struct place *place) {
    char line[16], resolved[PATH_MAX];
    const char *found = path && realpath(path, resolved) ? strstr(resolved, "/devices/") : NULL;
    snprintf(place->path, sizeof place->path, "%s", found ? found : "");
    place->numa_node =
        found && tutti_read_line(line, sizeof line, "%s/numa_node", resolved) ? strtol(line, NULL, 10) : -1;
}

/* Spells an element's nesting as a path like sysfs's, in which a switch takes two parts: a port in, and a port out. */
static void append_nesting(const struct tutti_topo_file *file, int index, struct place *place) {
    for (int written = -1; written != index;) {
        int next = index;
        while (file->elements[next].parent != written)
            next = file->elements[next].parent;
        if (written < 0) {
            *place = (struct place){.numa_node = file->elements[next].numa_node};
            tutti_append(place->path, sizeof place->path, "/devices/cpu%d", next);
        } else {
            tutti_append(place->path, sizeof place->path, "/port%d/%d", next, next);
        }
        written = next;
    }
}

/* `path` ends in a device, which the file may list itself, or by a bridge above it. Returns false if it does neither.
 */
static bool locate_in_file(const struct tutti_topo_file *file, const char *path, struct place *place) {
    const char *below = NULL;
    int nearest = -1;
    for (const char *part = path; file->elements && *part;) {
        uint64_t address;
        size_t length = strcspn(part, "/");
        int index = tutti_pci_address_parse(part, length, &address) ? tutti_topo_file_find(file, address) : -1;
        if (index >= 0) {
            nearest = index;
            below = part + length;
        }
        part += length + (part[length] == '/');
    }
    if (below) {
        append_nesting(file, nearest, place);
        tutti_append(place->path, sizeof place->path, "%s", below);
    }
    return below != NULL;
}

static void locate_nic(const struct tutti_topo_file *file, const struct tutti_nic *nic, struct place *place) {
    struct place in_sysfs;
    locate_in_sysfs(nic->pci_path, &in_sysfs);
    if (!locate_in_file(file, in_sysfs.path, place))
        *place = in_sysfs;
}

/* Leaves the file empty unless it has the GPU. The caller frees the file. */
static void locate_gpu(const char *sysfs, const char *topo_file, const char *bus_id, struct tutti_topo_file *file,
                       struct place *place) {
    char path[PATH_MAX];
    struct place in_sysfs;
    snprintf(path, sizeof path, "%s/bus/pci/devices/%s", sysfs, bus_id);
    locate_in_sysfs(path, &in_sysfs);
    *place = in_sysfs;
    *file = (struct tutti_topo_file){0};
    if (!topo_file || !tutti_topo_file_read(topo_file, file) || locate_in_file(file, bus_id, place) ||
        locate_in_file(file, in_sysfs.path, place))
        return;
    tutti_warn_once("NCCL_TOPO_FILE=%s does not list the GPU %s, so its PCI distances come from sysfs", topo_file,
                    bus_id);
    tutti_topo_file_free(file);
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

struct tutti_nic_affinity tutti_nics_nearest(const char *sysfs, const char *topo_file, const char *bus_id,
                                             int gpu_index, const struct tutti_nic *nics, int count) {
    struct tutti_nic_affinity found = {.level = TUTTI_SYS, .rail = -1};
    struct place gpu, nic;
    struct tutti_topo_file file;
    locate_gpu(sysfs, topo_file, bus_id, &file, &gpu);
    int nearest[TUTTI_MAX_NET_DEVICES];
    for (int place = 0, best = -1; place < count; place++) {
        locate_nic(&file, &nics[place], &nic);
        enum tutti_pci_level level = level_between(&gpu, &nic);
        /* The deepest common bridge decides, then the level, and then the NUMA node. */
        int score = 2 * (TUTTI_PCI_LEVEL_COUNT * count_common_parts(gpu.path, nic.path) + TUTTI_SYS - (int)level) +
                    (gpu.numa_node == nic.numa_node);
        if (score > best) {
            best = score;
            found = (struct tutti_nic_affinity){.level = level};
        }
        if (score == best)
            nearest[found.count++] = place;
    }
    tutti_topo_file_free(&file);
    for (int i = 0; i < found.count; i++)
        found.nics[i] = nearest[(i + gpu_index) % found.count];
    if (found.count)
        found.rail = nics[*found.nics].rail < 0 ? *found.nics : nics[*found.nics].rail;
    return found;
}

enum tutti_pci_level tutti_nic_level(const char *sysfs, const char *topo_file, const char *bus_id,
                                     const struct tutti_nic *nic) {
    return tutti_nics_nearest(sysfs, topo_file, bus_id, 0, nic, 1).level;
}
