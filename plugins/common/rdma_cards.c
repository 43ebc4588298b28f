#include "plugins/common/rdma_cards.h"

#include <dirent.h>
#include <stddef.h>

static bool has_entry(const char *path) {
    bool found = false;
    DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && !found && (entry = readdir(folder));)
        found = *entry->d_name != '.';
    if (folder)
        closedir(folder);
    return found;
}

bool tutti_host_has_rdma_card(void) {
    return has_entry("/sys/class/infiniband") || has_entry("/sys/class/cxi");
}
