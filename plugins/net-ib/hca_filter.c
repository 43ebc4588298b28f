#include "plugins/net-ib/hca_filter.h"

#include <stdlib.h>
#include <string.h>

static const char separators[] = ", \t";
enum { PORT, RAIL, PLANE, NUMBER_COUNT };

struct item {
    const char *name;
    size_t length;
    long numbers[NUMBER_COUNT];
};

static const char *skip_marks(const char *filter) {
    filter += *filter == '^';
    filter += *filter == '=';
    return filter + strspn(filter, separators);
}

/* Returns where the next item starts, or null if this one is malformed. A number may be left empty. */
static const char *read_item(const char *text, struct item *item) {
    *item = (struct item){text, strcspn(text, ", \t:"), {-1, -1, -1}};
    text += item->length;
    for (int i = 0; i < NUMBER_COUNT && *text == ':'; i++) {
        char *end;
        long number = strtol(++text, &end, 10);
        if (number < -1 || number > INT16_MAX)
            return NULL;
        item->numbers[i] = end == text ? -1 : number;
        text = end;
    }
    return item->length && (!*text || strchr(separators, *text)) ? text + strspn(text, separators) : NULL;
}

bool ib_hca_filter_is_valid(const char *filter) {
    const char *text = filter ? skip_marks(filter) : "";
    for (struct item item; text && *text;)
        text = read_item(text, &item);
    return text != NULL;
}

bool ib_hca_filter_accepts(const char *filter, const char *name, int port, struct ib_placement *placement) {
    *placement = (struct ib_placement){-1, -1};
    if (!filter)
        return true;
    bool exclude = *filter == '^', exact = filter[exclude] == '=';
    struct item item;
    for (const char *text = skip_marks(filter); *text && (text = read_item(text, &item));) {
        if (strncmp(item.name, name, item.length) != 0 || (exact && name[item.length]) ||
            (item.numbers[PORT] >= 0 && item.numbers[PORT] != port))
            continue;
        *placement = (struct ib_placement){(int16_t)item.numbers[RAIL], (int16_t)item.numbers[PLANE]};
        return !exclude;
    }
    return exclude;
}
