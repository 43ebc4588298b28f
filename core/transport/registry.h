/* The buffers that a program has registered. Each is registered with a connection when that first carries it. Any
 * thread may call these. */
#ifndef TUTTI_TRANSPORT_REGISTRY_H
#define TUTTI_TRANSPORT_REGISTRY_H

#include "core/transport/plugin/plugin.h"
#include "core/util/range_tree.h"

#include <pthread.h>

struct tutti_registry {
    const struct tutti_plugin *plugin;
    pthread_mutex_t lock;
    struct tutti_range_tree ranges;
    void *handles; /* a tsearch tree of the same registrations, by which a program's handle is checked */
};

/* What is registered with one connection. Start from zeros, and set the first. */
struct tutti_pins {
    void *comm;
    void *by_registration; /* a tsearch tree, under the registry's lock */
};

void tutti_registry_init(struct tutti_registry *registry, const struct tutti_plugin *plugin);
void tutti_registry_clear(struct tutti_registry *registry);

ncclResult_t tutti_registry_add(struct tutti_registry *registry, void *start, size_t size, void **handle);
/* False if the handle is not one of this registry's. */
bool tutti_registry_remove(struct tutti_registry *registry, const void *handle);
bool tutti_registry_holds(struct tutti_registry *registry, const void *start, size_t size);

/* Gives the plugin's handle for a range, which is good until the pin is released. Null if no registration holds the
 * range, or the plugin will not take it. */
struct tutti_pin *tutti_registry_pin(struct tutti_registry *registry, struct tutti_pins *pins, const void *start,
                                     size_t size, void **mhandle);
void tutti_registry_release(struct tutti_registry *registry, struct tutti_pin *pin);
/* Call it before the connection closes. */
void tutti_registry_unpin_all(struct tutti_registry *registry, struct tutti_pins *pins);

#endif
