/* Detects a host name that resolves to loopback by accident. Debian and Ubuntu map a host's own name to 127.0.1.1, but
 * a job whose rendezvous is at that name may still span hosts. */
#ifndef TUTTI_COMMON_LOOPBACK_H
#define TUTTI_COMMON_LOOPBACK_H

#include "plugins/common/tcp.h"

#include <fnmatch.h>
#include <stddef.h>

/* Returns whether HOST:PORT has resolved to loopback, though HOST is neither such an address nor a name for one. */
static inline bool tutti_is_loopback_unasked(const char *place, const struct tutti_address *resolved) {
    static const char *const asks[] = {"127.*:*",       "*:*:*",           "localhost[.:]*", "localhost[46][.:]*",
                                       "*.localhost:*", "ip6-localhost:*", "ip6-loopback:*"};
    for (size_t i = 0; i < sizeof asks / sizeof *asks; i++)
        if (fnmatch(asks[i], place, FNM_CASEFOLD) == 0)
            return false;
    return tutti_address_is_loopback(resolved);
}

#endif
