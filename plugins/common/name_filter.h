/* Matches names against a filter of the form [^][=]item,item,... as in NCCL_SOCKET_IFNAME. `^` excludes the items, and
 * `=` makes them whole names instead of prefixes. */
#ifndef TUTTI_COMMON_NAME_FILTER_H
#define TUTTI_COMMON_NAME_FILTER_H

#include <stdbool.h>

bool tutti_name_filter_accepts(const char *filter, const char *name);

#endif
