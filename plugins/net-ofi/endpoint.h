/* A reliable tagged endpoint, with a domain of its own. A communicator's connections on a device share one or two,
 * since an endpoint can cost many megabytes. Its lock guards it, those connections and their requests. Sharing no more
 * than that keeps communicators from waiting for each other's locks, and from ending each other's connections. */
#ifndef TUTTI_NET_OFI_ENDPOINT_H
#define TUTTI_NET_OFI_ENDPOINT_H

#include "plugins/net-ofi/device.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

struct ofi_name {
    uint16_t size;
    char bytes[100]; /* what a handle has room for */
};

struct ofi_request {
    struct fi_context2 context;        /* the provider's, and first, so that a completion leads back here */
    struct ofi_connection *connection; /* null if the request is for a farewell or a discard */
    enum { OFI_FREE, OFI_DEFERRED, OFI_POSTED, OFI_ENDED } state; /* only a flush is deferred */
    int error, provider_error;                                    /* a positive fi_errno value, or 0 */
    bool is_receive;
    size_t size;
    uint64_t number; /* among the connection's messages, from 1; 0 if it is for none of them */
    struct ofi_region *region;
    void *bounce, *data;   /* the plugin's buffer, if the provider has that in place of the caller's `data` */
    uint64_t address, key; /* of what a flush reads */
};

struct ofi_endpoint {
    const struct ofi_device *device;
    atomic_int references;
    pthread_mutex_t lock;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *completions;
    struct fid_ep *ep; /* null once it has been broken off */
    bool stuck;        /* the provider would not close it, and may still use its requests */
    void *regions;     /* a tsearch tree of those that have users */
    struct ofi_region *bound;
    struct ofi_name name;
    struct ofi_peer *peers;
    uint64_t last_id, last_key;
    size_t receives; /* that are posted */
    unsigned polls;  /* since the last that advanced closing */

    LIST_HEAD(, ofi_connection) owing; /* receivers that have a receipt to send */

    /* These are for closing.c. */
    LIST_HEAD(, ofi_connection) receivers; /* that are open */
    struct ofi_connection *lingering;
    struct ofi_farewell_receive *farewell_receive;
    struct ofi_discard *discards;

    struct ofi_endpoint *next_polled;
    atomic_bool polled; /* since the poller last looked */
};

ncclResult_t ofi_endpoint_open(const struct ofi_device *device, struct ofi_endpoint **opened);
void ofi_endpoint_release(struct ofi_endpoint *endpoint);
/* Opens and closes an endpoint, and logs nothing. Returns false if it does not open. */
bool ofi_endpoint_probe(const struct ofi_device *device);

/* The caller of the remaining functions holds the lock. */
void ofi_endpoint_poll(struct ofi_endpoint *endpoint);
/* These two post a request that has its size and region, and return libfabric's error. */
ssize_t ofi_endpoint_send(struct ofi_endpoint *endpoint, struct ofi_request *request, const void *data, fi_addr_t to,
                          uint64_t tag);
ssize_t ofi_endpoint_receive(struct ofi_endpoint *endpoint, struct ofi_request *request, void *data, uint64_t tag,
                             uint64_t ignored_bits);
/* A receive that has not begun then ends with FI_ECANCELED. */
void ofi_endpoint_cancel(const struct ofi_endpoint *endpoint, struct ofi_request *request);
ncclResult_t ofi_endpoint_resolve(struct ofi_endpoint *endpoint, const struct ofi_name *name, fi_addr_t *address);
/* Closes the endpoint, which ends all its connections. Nothing else cancels a send, or a receive that has begun. */
void ofi_endpoint_break_off(struct ofi_endpoint *endpoint);

/* Logs what failed, with the provider and the device. `error` is libfabric's, of either sign. */
ncclResult_t ofi_fail(const struct ofi_endpoint *endpoint, ncclResult_t result, const char *action, long error);

#endif
