#include "plugins/common/name_filter.h"

#include "plugins/common/nccl_number.h"

#include <string.h>

bool tutti_name_filter_accepts(const char *filter, const char *name) {
    static const char separators[] = "," TUTTI_PADDING;
    filter += strspn(filter, TUTTI_PADDING);
    bool exclude = *filter == '^';
    filter += exclude;
    bool exact = *filter == '=';
    filter += exact;
    for (filter += strspn(filter, separators); *filter; filter += strspn(filter, separators)) {
        size_t length = strcspn(filter, separators);
        if (strncmp(filter, name, length) == 0 && (!exact || !name[length]))
            return !exclude;
        filter += length;
    }
    return exclude;
}
