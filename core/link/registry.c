#include "core/link/registry.h"

#include "core/base/log.h"

#include <stdlib.h>

struct pin {
    struct pin *next;
    void *connection, *mhandle;
    bool refused;
};

struct tutti_registration {
    struct tutti_registration *next;
    char *start;
    size_t size;
    struct pin *pins;
};

void tutti_registry_init(struct tutti_registry *registry, const ncclNet_v12_t *plugin) {
    *registry = (struct tutti_registry){.plugin = plugin, .lock = PTHREAD_MUTEX_INITIALIZER};
}

void tutti_registry_clear(struct tutti_registry *registry) {
    while (registry->registrations)
        tutti_registry_remove(registry, registry->registrations);
}

ncclResult_t tutti_registry_add(struct tutti_registry *registry, void *start, size_t size, void **handle) {
    struct tutti_registration *registration = malloc(sizeof *registration);
    if (!registration)
        return TUTTI_OUT_OF_MEMORY("a registration");
    pthread_mutex_lock(&registry->lock);
    *registration = (struct tutti_registration){registry->registrations, start, size, NULL};
    registry->registrations = registration;
    pthread_mutex_unlock(&registry->lock);
    *handle = registration;
    return ncclSuccess;
}

static void unpin(const struct tutti_registry *registry, struct pin **link) {
    struct pin *pin = *link;
    *link = pin->next;
    if (!pin->refused)
        registry->plugin->deregMr(pin->connection, pin->mhandle);
    free(pin);
}

bool tutti_registry_remove(struct tutti_registry *registry, const void *handle) {
    pthread_mutex_lock(&registry->lock);
    struct tutti_registration **link = &registry->registrations;
    while (*link && *link != handle)
        link = &(*link)->next;
    struct tutti_registration *found = *link;
    if (found)
        *link = found->next;
    while (found && found->pins)
        unpin(registry, &found->pins);
    pthread_mutex_unlock(&registry->lock);
    bool known = found != NULL;
    free(found);
    return known;
}

static struct pin **find_pin(struct tutti_registration *registration, const void *connection) {
    struct pin **link = &registration->pins;
    while (*link && (*link)->connection != connection)
        link = &(*link)->next;
    return link;
}

static bool holds(const struct tutti_registration *registration, const void *start, size_t size) {
    size_t offset = (uintptr_t)start - (uintptr_t)registration->start;
    return offset <= registration->size && size <= registration->size - offset;
}

static const struct pin *ensure_pin(const struct tutti_registry *registry, struct tutti_registration *registration,
                                    void *connection) {
    struct pin **link = find_pin(registration, connection);
    if (*link)
        return *link;
    struct pin *pin = *link = calloc(1, sizeof *pin);
    if (pin) {
        pin->connection = connection;
        pin->refused = registry->plugin->regMr(connection, registration->start, registration->size, NCCL_PTR_HOST,
                                               &pin->mhandle) != ncclSuccess;
    }
    return pin;
}

bool tutti_registry_pin(struct tutti_registry *registry, void *connection, const void *start, size_t size,
                        void **mhandle) {
    pthread_mutex_lock(&registry->lock);
    struct tutti_registration *registration = registry->registrations;
    while (registration && !holds(registration, start, size))
        registration = registration->next;
    const struct pin *pin = registration ? ensure_pin(registry, registration, connection) : NULL;
    bool pinned = pin && !pin->refused;
    if (pinned)
        *mhandle = pin->mhandle;
    pthread_mutex_unlock(&registry->lock);
    return pinned;
}

void tutti_registry_unpin_all(struct tutti_registry *registry, void *connection) {
    pthread_mutex_lock(&registry->lock);
    for (struct tutti_registration *entry = registry->registrations; entry; entry = entry->next) {
        struct pin **link = find_pin(entry, connection);
        if (*link)
            unpin(registry, link);
    }
    pthread_mutex_unlock(&registry->lock);
}
