/* Lists of numbers for `tutti status`, and their text. Like all of its allocations, they end the command if memory runs
 * out. */
#ifndef TUTTI_COMMAND_STATUS_LIST_H
#define TUTTI_COMMAND_STATUS_LIST_H

#include "plugins/common/array.h"

/* Returns zeros, for the caller to free. */
void *allocate(size_t count, size_t size);
_Noreturn void exit_out_of_memory(void);

/* Evaluates to a new last item of the array `name`, whose owner also has `name`_count and `name`_capacity. */
#define APPEND(name)                                                                                                   \
    (*(TUTTI_RESERVE(name, name##_capacity, name##_count + 1) ? (void)0 : exit_out_of_memory(),                        \
       &(name)[name##_count++]))

/* A list starts as zeros. Free its items. */
struct list {
    int *items;
    size_t items_count, items_capacity;
};

#define FOR_EACH_ITEM(item, list)                                                                                      \
    for (size_t item##_at = 0, item;                                                                                   \
         item##_at < (list)->items_count && ((item) = (size_t)(list)->items[item##_at], 1); item##_at++)

void list_append(struct list *list, size_t item);
void list_extend(struct list *list, const struct list *more);
/* Sorts the list, and drops repeats. */
void list_sort(struct list *list);
/* The list must be sorted. */
bool list_has(const struct list *list, size_t item);

/* Gives "rank 3", "ranks 0-2, 5" or "ranks 1, 9, ..., 249" for a sorted list. A long text ends in "and 80 more". */
struct ranges {
    char text[96];
};
struct ranges fold_into_ranges(const struct list *numbers);

#endif
