#include "plugins/net-ib/hca_filter.h"

#include "plugins/common/nccl_number.h"

#include <stdlib.h>
#include <string.h>

#define SEPARATORS "," TUTTI_PADDING
enum { PORT, RAIL, PLANE, NUMBER_COUNT };

struct item {
    const char *name;
    size_t length;
    long numbers[NUMBER_COUNT];
    bool is_valid;
};

static const char *skip_marks(const char *filter) {
    filter += strspn(filter, TUTTI_PADDING);
    filter += *filter == '^';
    filter += *filter == '=';
    return filter + strspn(filter, SEPARATORS);
}

/* Returns where the next item starts. A number that is empty or malformed is -1. */
static const char *read_item(const char *text, struct item *item) {
    *item = (struct item){text, strcspn(text, SEPARATORS ":"), {-1, -1, -1}, *text != ':'};
    text += item->length;
    for (int i = 0; *text == ':'; i++) {
        char *end;
        const char *start = text + 1;
        long number = strtol(start, &end, 10);
        text = start + strcspn(start, SEPARATORS ":");
        bool is_usable = i < NUMBER_COUNT && end > start && end <= text && number >= -1 && number <= INT16_MAX;
        if (is_usable)
            item->numbers[i] = number;
        item->is_valid &= text == start || (is_usable && end == text);
    }
    return text + strspn(text, SEPARATORS);
}

bool ib_hca_filter_is_valid(const char *filter) {
    struct item item = {.is_valid = true};
    for (const char *text = filter ? skip_marks(filter) : ""; *text && item.is_valid;)
        text = read_item(text, &item);
    return item.is_valid;
}

bool ib_hca_filter_is_empty(const char *filter) {
    struct item item = {0};
    for (const char *text = filter ? skip_marks(filter) : ""; *text && !item.length;)
        text = read_item(text, &item);
    return !item.length;
}

bool ib_hca_filter_accepts(const char *filter, const char *name, int port, struct ib_placement *placement) {
    *placement = (struct ib_placement){-1, -1};
    if (!filter)
        return true;
    filter += strspn(filter, TUTTI_PADDING);
    bool exclude = *filter == '^', exact = filter[exclude] == '=';
    for (const char *text = skip_marks(filter); *text;) {
        struct item item;
        text = read_item(text, &item);
        if (!item.length || strncmp(item.name, name, item.length) != 0 || (exact && name[item.length]) ||
            (item.numbers[PORT] >= 0 && item.numbers[PORT] != port))
            continue;
        *placement = (struct ib_placement){(int16_t)item.numbers[RAIL], (int16_t)item.numbers[PLANE]};
        return !exclude;
    }
    return exclude;
}
