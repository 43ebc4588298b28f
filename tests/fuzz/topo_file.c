/* An NCCL_TOPO_FILE, and the distances that follow from it. */
#include "core/topo/topo_file.h"
#include "core/topo/nics.h"
#include "core/util/log.h"
#include "tests/fuzz/fuzz.h"

#include <sys/mman.h>
#include <unistd.h>

/* An odd first byte puts the input among elements that are sound, which chance would take long to spell. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct tutti_topo_file file;
    char path[32];
    int fd = memfd_create("topology", 0);
    bool is_framed = size && *data % 2;
    dprintf(fd, "%s", is_framed ? "<system><cpu numaid='0'><pci busid='ffff:ff:01.0'><pci busid='0001:00:00.0' " : "");
    require(!size || write(fd, data + 1, size - 1) >= 0);
    dprintf(fd, "%s", is_framed ? "/></pci></cpu></system>" : "");
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    tutti_log_configure(NCCL_LOG_NONE, NULL);
    require(tutti_topo_file_read(path, &file) == (file.count > 0));
    for (size_t i = 0; i < file.count; i++)
        require(file.elements[i].parent < (int)i &&
                (file.elements[i].parent < 0 || tutti_topo_file_find(&file, file.elements[i].address) >= 0));
    tutti_topo_file_free(&file);
    require(tutti_nic_level("/nonexistent", path, "0001:00:00.0", &(struct tutti_nic){NULL, -1}) == TUTTI_SYS);
    close(fd);
    return 0;
}
