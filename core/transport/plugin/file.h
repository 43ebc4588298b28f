/* Loads the shared object that an item of NCCL_NET_PLUGIN names, and finds its newest ncclNetPlugin_vN table. */
#ifndef TUTTI_TRANSPORT_PLUGIN_FILE_H
#define TUTTI_TRANSPORT_PLUGIN_FILE_H

#include "core/transport/plugin/plugin.h"
#include "core/util/log.h"

struct tutti_plugin_file {
    struct tutti_plugin plugin; /* its table is null if it did not load */
    int newest_version;
    bool exists;
    char origin[PATH_MAX];
    char problem[TUTTI_MESSAGE_BYTES];
};

/* Tries the item as a file, then librccl-net-ITEM.so and libnccl-net-ITEM.so. STATIC_PLUGIN is the program's own. */
void tutti_plugin_file_load(const char *item, int newest_version, struct tutti_plugin_file *file);

#endif
