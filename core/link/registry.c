#include "core/link/registry.h"

#include "core/link/network.h"

#include <stdlib.h>

struct tutti_pin {
    struct tutti_pin *next;
    void *connection, *mhandle;
    bool refused;
    bool in_use, orphaned; /* a pin whose registration goes while a transfer uses it is that transfer's to end */
};

struct tutti_registration {
    struct tutti_registration *next;
    char *start;
    size_t size;
    struct tutti_pin *pins;
};

void tutti_registry_init(struct tutti_registry *registry, const struct tutti_plugin *plugin) {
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

static void end_pin(const struct tutti_registry *registry, struct tutti_pin *pin) {
    if (!pin->refused)
        TUTTI_PLUGIN_MEMBER(registry->plugin, deregMr)(pin->connection, pin->mhandle);
    free(pin);
}

static void unpin(const struct tutti_registry *registry, struct tutti_pin **link) {
    struct tutti_pin *pin = *link;
    *link = pin->next;
    pin->orphaned = true;
    if (!pin->in_use)
        end_pin(registry, pin);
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

static struct tutti_pin **find_pin(struct tutti_registration *registration, const void *connection) {
    struct tutti_pin **link = &registration->pins;
    while (*link && (*link)->connection != connection)
        link = &(*link)->next;
    return link;
}

static bool holds(const struct tutti_registration *registration, const void *start, size_t size) {
    size_t offset = (uintptr_t)start - (uintptr_t)registration->start;
    return offset <= registration->size && size <= registration->size - offset;
}

static struct tutti_pin *ensure_pin(const struct tutti_registry *registry, struct tutti_registration *registration,
                                    void *connection) {
    struct tutti_pin **link = find_pin(registration, connection);
    if (*link)
        return *link;
    struct tutti_pin *pin = *link = calloc(1, sizeof *pin);
    if (pin) {
        pin->connection = connection;
        ncclResult_t result =
            tutti_plugin_register(registry->plugin, connection, registration->start, registration->size, &pin->mhandle);
        pin->refused = result != ncclSuccess;
        if (pin->refused)
            tutti_warn_once("a registered buffer of %zu bytes is copied after all: %s", registration->size,
                            tutti_network_take_complaint(result));
    }
    return pin;
}

struct tutti_pin *tutti_registry_pin(struct tutti_registry *registry, void *connection, const void *start, size_t size,
                                     void **mhandle) {
    pthread_mutex_lock(&registry->lock);
    struct tutti_registration *registration = registry->registrations;
    while (registration && !holds(registration, start, size))
        registration = registration->next;
    struct tutti_pin *pin = registration ? ensure_pin(registry, registration, connection) : NULL;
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

void tutti_registry_unpin_all(struct tutti_registry *registry, void *connection) {
    pthread_mutex_lock(&registry->lock);
    for (struct tutti_registration *entry = registry->registrations; entry; entry = entry->next) {
        struct tutti_pin **link = find_pin(entry, connection);
        if (*link)
            unpin(registry, link);
    }
    pthread_mutex_unlock(&registry->lock);
}
