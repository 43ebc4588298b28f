/* The names of the files in the drop-in's folder, and of the libraries that it stands in for. */
#ifndef TUTTI_DROPIN_NAMES_H
#define TUTTI_DROPIN_NAMES_H

#include <fnmatch.h>
#include <stdbool.h>
#include <string.h>

#define DROP_IN_SONAME "librccl.so.1"
/* A link to the drop-in, under a name that no other folder has. */
#define DROP_IN_OWN_NAME "libtutti-rccl.so"
#define REDIRECT_NAME "libtutti-redirect.so"

#define FOUR_HEX_DIGITS "[0-9a-f][0-9a-f][0-9a-f][0-9a-f]"

/* Matches libnccl.so.2 and librccl.so, also with the hash that auditwheel adds, but no plugin such as libnccl-net.so.
 */
static inline bool names_rccl_or_nccl(const char *path) {
    const char *pattern = "lib[nr]ccl*(-" FOUR_HEX_DIGITS FOUR_HEX_DIGITS ").so*(.+([0-9]))";
    return fnmatch(pattern, basename(path), FNM_EXTMATCH) == 0;
}

#endif
