/* Parses NCCL_IB_HCA, whose form is [^][=]NAME[:PORT[:RAIL[:PLANE]]],... `^` excludes the items, and `=` makes the
 * names whole instead of prefixes. A null filter accepts all devices. As in NCCL, a filter that is not valid still
 * works, without the parts that are malformed. */
#ifndef TUTTI_NET_IB_HCA_FILTER_H
#define TUTTI_NET_IB_HCA_FILTER_H

#include <stdbool.h>
#include <stdint.h>

/* A member is -1 if the filter does not give it. */
struct ib_placement {
    int16_t rail, plane;
};

bool ib_hca_filter_is_valid(const char *filter);
/* Returns true if the filter names no card. */
bool ib_hca_filter_is_empty(const char *filter);
bool ib_hca_filter_accepts(const char *filter, const char *name, int port, struct ib_placement *placement);

#endif
