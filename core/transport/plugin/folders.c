#include "core/transport/plugin/folders.h"

#include "core/util/log.h"
#include "core/util/terms.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* The prefix comes as byte values, so that the build need not quote any character of the path. */
static const unsigned char prefix[] = {TUTTI_PREFIX_BYTES, 0};

enum origin { PROGRAM, LIBRARY, PREFIX };

static const struct {
    enum origin origin;
    const char *below;
} folders[] = {{PROGRAM, "/../lib/tutti"},
               {PROGRAM, "/lib/tutti"},
               {LIBRARY, "/tutti"},
               {LIBRARY, "/../../tutti"},
               {PREFIX, "/lib/tutti"}};

const char *tutti_prefix(void) {
    return (const char *)prefix;
}

static bool find_folder_of(const char *file, char path[PATH_MAX]) {
    if (!file || !realpath(file, path))
        return false;
    *strrchr(path, '/') = '\0';
    return true;
}

bool tutti_plugin_folder(int index, char path[PATH_MAX]) {
    if (index >= (int)TUTTI_LENGTH(folders))
        return false;
    enum origin origin = folders[index].origin;
    Dl_info holder;
    /* For the program itself the name is argv[0], which may mean anything. */
    bool in_library = origin == LIBRARY && dladdr(prefix, &holder) && strstr(holder.dli_fname, ".so");
    if (!find_folder_of(origin == PROGRAM ? "/proc/self/exe" : in_library ? holder.dli_fname : NULL, path)) {
        *path = '\0';
        tutti_append(path, PATH_MAX, "%s/lib/tutti", tutti_prefix());
        return true;
    }
    tutti_append(path, PATH_MAX, "%s", folders[index].below);
    return true;
}
