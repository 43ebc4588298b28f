#include "core/gpu/hazards.h"

#include <string.h>

void tutti_touch_extend(struct tutti_touch *touch, tutti_gpu_address start, size_t bytes, bool writes) {
    if (!bytes)
        return;
    touch->start = touch->end ? tutti_min(touch->start, start) : start;
    touch->end = tutti_max(touch->end, start + bytes);
    touch->writes |= writes;
}

/* A range overlaps another if it starts at or before the other's last byte, and ends after its first. */
static bool overlaps(const struct tutti_range_tree *tree, const struct tutti_touch *touch) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared */
    return touch->end && tutti_range_tree_find(tree, (void *)(touch->end - 1), touch->start + 2 - touch->end);
}

bool tutti_hazards_add(struct tutti_hazards *hazards, const struct tutti_touch touches[TUTTI_TOUCH_COUNT]) {
    const struct tutti_touch *touch, *end = touches + TUTTI_TOUCH_COUNT;
    bool found = false;
    for (touch = touches; touch < end; touch++)
        found |=
            overlaps(&hazards->touched[true], touch) || (touch->writes && overlaps(&hazards->touched[false], touch));
    if (found)
        memset(hazards->touched, 0, sizeof hazards->touched);
    for (touch = touches; touch < end; touch++)
        if (touch->end)
            tutti_range_tree_add(&hazards->touched[touch->writes], hazards->nodes++,
                                 (void *)touch->start, /* NOLINT(performance-no-int-to-ptr) */
                                 touch->end - touch->start);
    return found;
}
