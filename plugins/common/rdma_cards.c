#include "plugins/common/rdma_cards.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static bool has_driver(const char *class, const char *card, const char *driver) {
    char path[PATH_MAX], target[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s/device/driver", class, card);
    ssize_t length = readlink(path, target, sizeof target - 1);
    target[length < 0 ? 0 : length] = '\0';
    return strcmp(basename(target), driver) == 0;
}

/* A null driver stands for any. */
static bool has_card(const char *class, const char *driver) {
    bool found = false;
    DIR *folder = opendir(class);
    for (const struct dirent *entry; folder && !found && (entry = readdir(folder));)
        found = *entry->d_name != '.' && (!driver || has_driver(class, entry->d_name, driver));
    if (folder)
        closedir(folder);
    return found;
}

bool tutti_host_has_rdma_card(void) {
    return has_card("/sys/class/infiniband", NULL) || tutti_host_has_slingshot_card();
}

/* A card's name says nothing, since udev renames it. */
bool tutti_host_has_efa_card(void) {
    return has_card("/sys/class/infiniband", "efa");
}

bool tutti_host_has_slingshot_card(void) {
    return has_card("/sys/class/cxi", NULL);
}
