/* The buffers that a program has registered. Each is registered with a connection when that first carries it. Any
 * thread may call these. */
#ifndef TUTTI_LINK_REGISTRY_H
#define TUTTI_LINK_REGISTRY_H

#include <pthread.h>
#include <stdbool.h>
#include <tutti/net.h>

struct tutti_registry {
    const ncclNet_v12_t *plugin;
    pthread_mutex_t lock;
    struct tutti_registration *registrations;
};

void tutti_registry_init(struct tutti_registry *registry, const ncclNet_v12_t *plugin);
void tutti_registry_clear(struct tutti_registry *registry);

ncclResult_t tutti_registry_add(struct tutti_registry *registry, void *start, size_t size, void **handle);
/* False if the handle is not one of this registry's. */
bool tutti_registry_remove(struct tutti_registry *registry, const void *handle);

/* Gives the plugin's handle for a range. False if no registration holds it, or the plugin will not take it. */
bool tutti_registry_pin(struct tutti_registry *registry, void *connection, const void *start, size_t size,
                        void **mhandle);
/* Call it before the connection closes. */
void tutti_registry_unpin_all(struct tutti_registry *registry, void *connection);

#endif
