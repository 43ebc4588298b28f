/* From an item of NCCL_NET_PLUGIN to a plugin's table of functions. */
#ifndef TUTTI_LINK_PLUGIN_FILE_H
#define TUTTI_LINK_PLUGIN_FILE_H

#include "core/base/log.h"

#include <stdbool.h>

struct tutti_plugin_file {
    const ncclNet_v12_t *plugin; /* null if it did not load */
    bool exists;
    char origin[PATH_MAX];
    char problem[TUTTI_MESSAGE_BYTES];
};

/* Tries the item as a file, then librccl-net-ITEM.so and libnccl-net-ITEM.so. STATIC_PLUGIN is the program's own. */
void tutti_plugin_file_load(const char *item, struct tutti_plugin_file *file);

#endif
