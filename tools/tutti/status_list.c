#include "tools/tutti/status_list.h"

#include "tools/tutti/output.h"

enum { RANGES_WIDTH = 48, SHORTEST_STRIDED_RUN = 5 };

void exit_out_of_memory(void) {
    complain("out of memory");
    exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size) {
    void *block = calloc(count ? count : 1, size);
    if (!block)
        exit_out_of_memory();
    return block;
}

void list_append(struct list *list, size_t item) {
    APPEND(list->items) = (int)item;
}

void list_extend(struct list *list, const struct list *more) {
    FOR_EACH_ITEM (item, more)
        list_append(list, item);
}

static int compare(const void *a, const void *b) {
    return *(const int *)a - *(const int *)b;
}

void list_sort(struct list *list) {
    size_t kept = 0;
    if (list->items_count)
        qsort(list->items, list->items_count, sizeof *list->items, compare);
    for (size_t i = 0; i < list->items_count; i++)
        if (!kept || list->items[i] != list->items[kept - 1])
            list->items[kept++] = list->items[i];
    list->items_count = kept;
}

bool list_has(const struct list *list, size_t item) {
    return list->items_count &&
           bsearch(&(int){(int)item}, list->items, list->items_count, sizeof *list->items, compare);
}

struct ranges fold_into_ranges(const struct list *numbers) {
    struct ranges out = {""};
    const int *at = numbers->items;
    size_t left = numbers->items_count;
    tutti_append(out.text, sizeof out.text, left == 1 ? "rank " : "ranks ");
    for (const char *comma = ""; left && strlen(out.text) < RANGES_WIDTH; comma = ", ") {
        const int stride = left > 1 ? at[1] - at[0] : 0;
        size_t run = 1;
        while (run < left && at[run] - at[run - 1] == stride)
            run++;
        if (stride != 1 && run < SHORTEST_STRIDED_RUN)
            run = 1;
        tutti_append(out.text, sizeof out.text, "%s%d", comma, *at);
        if (run > 1 && stride > 1)
            tutti_append(out.text, sizeof out.text, ", %d, ..., %d", at[1], at[run - 1]);
        else if (run > 1)
            tutti_append(out.text, sizeof out.text, "-%d", at[run - 1]);
        at += run;
        left -= run;
    }
    if (left)
        tutti_append(out.text, sizeof out.text, " and %zu more", left);
    return out;
}
