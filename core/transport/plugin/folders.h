/* Lists the folders that are searched for installed plugins, after the dynamic linker's own search. */
#ifndef TUTTI_TRANSPORT_PLUGIN_FOLDERS_H
#define TUTTI_TRANSPORT_PLUGIN_FOLDERS_H

#include <limits.h>
#include <stdbool.h>

/* Gives folder number `index`, or returns false past the last. Folders relative to the program come first, then those
 * relative to the library's shared object, then the build's prefix. A folder may not exist, or may come twice. */
bool tutti_plugin_folder(int index, char path[PATH_MAX]);

/* Returns the prefix that this build was to be installed in, which tells it from other builds. */
const char *tutti_prefix(void);

#endif
