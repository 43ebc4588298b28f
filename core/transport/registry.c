#include "core/transport/registry.h"

#include "core/transport/plugin/network.h"

#include <search.h>
#include <stdlib.h>
#include <sys/queue.h>

struct tutti_pin {
    struct tutti_registration *registration;
    struct tutti_pins *owner;
    LIST_ENTRY(tutti_pin) siblings; /* of the same registration */
    void *mhandle;
    bool refused;
    bool in_use, orphaned; /* a pin whose registration goes while a transfer uses it is that transfer's to end */
};

struct tutti_registration {
    struct tutti_range_node range; /* first, so that it leads to the whole */
    char *start;
    size_t size;
    LIST_HEAD(, tutti_pin) pins;
};

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static int compare_pins(const void *a, const void *b) {
    return compare_addresses(((const struct tutti_pin *)a)->registration, ((const struct tutti_pin *)b)->registration);
}

void tutti_registry_init(struct tutti_registry *registry, const struct tutti_plugin *plugin) {
    *registry = (struct tutti_registry){.plugin = plugin, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void tutti_registry_clear(struct tutti_registry *registry) {
    while (registry->ranges.root)
        tutti_registry_remove(registry, registry->ranges.root);
}

ncclResult_t tutti_registry_add(struct tutti_registry *registry, void *start, size_t size, void **handle) {
    struct tutti_registration *registration = malloc(sizeof *registration);
    if (!registration)
        return TUTTI_OUT_OF_MEMORY("a registration");
    *registration = (struct tutti_registration){.start = start, .size = size};
    pthread_mutex_lock(&registry->lock);
    bool listed = tsearch(registration, &registry->handles, compare_addresses);
    if (listed)
        tutti_range_tree_add(&registry->ranges, &registration->range, start, size);
    pthread_mutex_unlock(&registry->lock);
    if (!listed) {
        free(registration);
        return TUTTI_OUT_OF_MEMORY("the list of registrations");
    }
    *handle = registration;
    return ncclSuccess;
}

static void end_pin(const struct tutti_registry *registry, struct tutti_pin *pin) {
    if (!pin->refused)
        registry->plugin->deregMr(pin->owner->comm, pin->mhandle);
    free(pin);
}

static void unpin(const struct tutti_registry *registry, struct tutti_pin *pin) {
    LIST_REMOVE(pin, siblings);
    tdelete(pin, &pin->owner->by_registration, compare_pins);
    pin->orphaned = true;
    if (!pin->in_use)
        end_pin(registry, pin);
}

bool tutti_registry_remove(struct tutti_registry *registry, const void *handle) {
    pthread_mutex_lock(&registry->lock);
    struct tutti_registration *found = tdelete(handle, &registry->handles, compare_addresses) ? (void *)handle : NULL;
    if (found)
        tutti_range_tree_remove(&registry->ranges, &found->range);
    for (struct tutti_pin *pin = found ? LIST_FIRST(&found->pins) : NULL, *next; pin; pin = next) {
        next = LIST_NEXT(pin, siblings);
        unpin(registry, pin);
    }
    pthread_mutex_unlock(&registry->lock);
    bool known = found != NULL;
    free(found);
    return known;
}

bool tutti_registry_holds(struct tutti_registry *registry, const void *start, size_t size) {
    pthread_mutex_lock(&registry->lock);
    bool holds = tutti_range_tree_find(&registry->ranges, start, size);
    pthread_mutex_unlock(&registry->lock);
    return holds;
}

static struct tutti_pin *ensure_pin(const struct tutti_registry *registry, struct tutti_registration *registration,
                                    struct tutti_pins *pins) {
    const struct tutti_pin key = {.registration = registration, .owner = pins};
    struct tutti_pin **node = tfind(&key, &pins->by_registration, compare_pins);
    if (node)
        return *node;
    struct tutti_pin *pin = malloc(sizeof *pin);
    if (pin)
        *pin = key;
    if (!pin || !tsearch(pin, &pins->by_registration, compare_pins)) {
        free(pin);
        return NULL;
    }
    LIST_INSERT_HEAD(&registration->pins, pin, siblings);
    ncclResult_t result = registry->plugin->regMr(registry->plugin, pins->comm, registration->start, registration->size,
                                                  NCCL_PTR_HOST, &pin->mhandle);
    pin->refused = result != ncclSuccess;
    if (pin->refused)
        tutti_warn_once("a registered buffer of %zu bytes is copied after all: %s", registration->size,
                        tutti_network_take_complaint(result));
    return pin;
}

struct tutti_pin *tutti_registry_pin(struct tutti_registry *registry, struct tutti_pins *pins, const void *start,
                                     size_t size, void **mhandle) {
    pthread_mutex_lock(&registry->lock);
    struct tutti_range_node *range = tutti_range_tree_find(&registry->ranges, start, size);
    struct tutti_pin *pin = range ? ensure_pin(registry, (struct tutti_registration *)range, pins) : NULL;
    if (pin && pin->refused)
        pin = NULL;
    if (pin) {
        pin->in_use = true;
        *mhandle = pin->mhandle;
    }
    pthread_mutex_unlock(&registry->lock);
    return pin;
}

void tutti_registry_release(struct tutti_registry *registry, struct tutti_pin *pin) {
    pthread_mutex_lock(&registry->lock);
    pin->in_use = false;
    if (pin->orphaned)
        end_pin(registry, pin);
    pthread_mutex_unlock(&registry->lock);
}

void tutti_registry_unpin_all(struct tutti_registry *registry, struct tutti_pins *pins) {
    pthread_mutex_lock(&registry->lock);
    while (pins->by_registration) /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): tdelete gives the tree another root */
        unpin(registry, *(struct tutti_pin **)pins->by_registration);
    pthread_mutex_unlock(&registry->lock);
}
