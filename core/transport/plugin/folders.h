/* Where installed plugins are looked for, after the dynamic linker's own search. */
#ifndef TUTTI_TRANSPORT_PLUGIN_FOLDERS_H
#define TUTTI_TRANSPORT_PLUGIN_FOLDERS_H

#include <limits.h>
#include <stdbool.h>

/* In order: relative to the program, relative to the shared object that holds the library, and the prefix that it
 * was built for. A folder may not exist, or come twice. False past the last. */
bool tutti_plugin_folder(int index, char path[PATH_MAX]);

/* Where this build was to be installed, which tells it from others. */
const char *tutti_prefix(void);

#endif
