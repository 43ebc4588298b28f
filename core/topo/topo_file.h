/* Reads the PCI tree in an NCCL_TOPO_FILE, with which a cloud describes what its virtual machines hide. Only the
 * nesting of the <cpu> and <pci> elements counts. The caller owns what is read. */
#ifndef TUTTI_TOPO_TOPO_FILE_H
#define TUTTI_TOPO_TOPO_FILE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TUTTI_TOPO_FILE_MAX_DEPTH = 32 };

struct tutti_topo_element {
    int parent;       /* the index of an earlier element for a <pci>, and -1 for a <cpu> */
    long numa_node;   /* of a <cpu>; -1 if it gives none */
    uint64_t address; /* of a <pci>, as tutti_pci_address_parse gives it */
};

struct tutti_topo_file {
    struct tutti_topo_element *elements;
    size_t count, capacity;
};

/* On failure it warns once, and leaves the file empty. */
bool tutti_topo_file_read(const char *path, struct tutti_topo_file *file);
/* Leaves the file empty. */
void tutti_topo_file_free(struct tutti_topo_file *file);
/* Returns the index of the <pci> with that address, or else of the same device's function 0, or else -1. */
int tutti_topo_file_find(const struct tutti_topo_file *file, uint64_t address);

#endif
