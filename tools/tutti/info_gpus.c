/* Lists AMD GPUs from the kernel driver's topology, which needs no ROCm. */
#include "tools/tutti/info.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NODES "/sys/class/kfd/kfd/topology/nodes"

/* A node's properties are lines of "NAME NUMBER". One that is missing or may not be read is 0. */
static unsigned long read_property(const char *node, const char *name) {
    char path[PATH_MAX], line[128];
    snprintf(path, sizeof path, "%s/properties", node);
    FILE *file = fopen(path, "re");
    if (!file)
        return 0;
    unsigned long value = 0;
    size_t length = strlen(name);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, name, length) == 0 && line[length] == ' ')
            value = strtoul(line + length, NULL, 10);
    fclose(file);
    return value;
}

static void print_gpu(int index, const char *node) {
    unsigned long target = read_property(node, "gfx_target_version"), location = read_property(node, "location_id");
    unsigned long simds_per_unit = read_property(node, "simd_per_cu");
    printf("  %d: gfx%lu%lx%lx", index, target / 10000, target / 100 % 100, target % 100);
    if (simds_per_unit)
        printf(", %lu compute units", read_property(node, "simd_count") / simds_per_unit);
    printf(", PCI %04lx:%02lx:%02lx.%lx\n", read_property(node, "domain"), location >> 8, location >> 3 & 31,
           location & 7);
}

void print_gpus(void) {
    puts("\nGPUs (this release runs on host buffers only)");
    if (access(NODES, R_OK) != 0) {
        printf("  none: cannot read " NODES ": %s%s\n", strerror(errno),
               errno == ENOENT ? ". The amdgpu driver is not loaded" : "");
        return;
    }
    int count = 0;
    for (int number = 0;; number++) {
        char node[sizeof NODES + 16];
        snprintf(node, sizeof node, NODES "/%d", number);
        if (access(node, F_OK) != 0)
            break;
        /* CPUs are nodes too. */
        if (read_property(node, "simd_count"))
            print_gpu(count++, node);
    }
    if (!count)
        puts("  none: " NODES " lists no GPU that this process may use");
}
