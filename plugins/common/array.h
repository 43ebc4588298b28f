/* The one growable array: a pointer to the items, and a size_t that holds their capacity. Both start as zero. */
#ifndef TUTTI_COMMON_ARRAY_H
#define TUTTI_COMMON_ARRAY_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* Makes room for `count` items, and zeroes the new ones. Returns false, and changes nothing, if memory ran out. */
#define TUTTI_RESERVE(items, capacity, count)                                                                          \
    ((size_t)(count) <= (capacity) ||                                                                                  \
     tutti_array_grow(&(items), &(capacity), (size_t)(count), sizeof(__typeof__(*(items)))))

static inline bool tutti_array_grow(void *place_of_items, size_t *capacity, size_t count, size_t item_size) {
    size_t doubled = 2 * *capacity + 4, wanted = count > doubled ? count : doubled, bytes;
    char *items;
    memcpy(&items, place_of_items, sizeof items);
    if (__builtin_mul_overflow(wanted, item_size, &bytes) || !(items = realloc(items, bytes)))
        return false;
    memset(items + *capacity * item_size, 0, bytes - *capacity * item_size);
    memcpy(place_of_items, &items, sizeof items);
    *capacity = wanted;
    return true;
}

#endif
