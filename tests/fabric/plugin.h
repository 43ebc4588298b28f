/* What the parts of the model plugin share. plugin.c owns the ends, regions.c the registrations, and wire.c the
 * requests. */
#ifndef TUTTI_TESTS_FABRIC_PLUGIN_H
#define TUTTI_TESTS_FABRIC_PLUGIN_H

#include "tests/fabric/model.h"

/* The first init sets these for the life of the process. */
extern struct model {
    struct model_fabric *fabric;
    struct model_process *process;
    ncclDebugLogger_t logger;
    int host, device_count;
    bool is_rails_only;
    int64_t latency;                    /* nanoseconds */
    void *(*bus_address)(const void *); /* null unless the devices take GPU memory */
} model;

#define MODEL_FAIL(result, ...) (model.logger(NCCL_LOG_WARN, NCCL_NET, __FILE__, __LINE__, __VA_ARGS__), (result))

struct model_request {
    struct model_end *end; /* null while the request is free */
    uint64_t number;
    int64_t sent_at, done_at; /* of a send */
    const char *data;
    size_t size;
};

struct model_end {
    struct model_connection *connection;
    bool sends, has_failed;
    int unfinished;
    struct model_request requests[NCCL_NET_MAX_REQUESTS];
};

static inline void model_raise(_Atomic int64_t *most, int64_t value) {
    for (int64_t seen = *most; value > seen && !atomic_compare_exchange_weak(most, &seen, value);) {
    }
}

/* Whether either of the connection's devices was down at some time from `start` to `end`. */
bool model_is_cut(const struct model_connection *connection, int64_t start, int64_t end);
/* Gives the address at which a device finds the data. Fails unless `handle` has registered it with that end. */
ncclResult_t model_locate(const struct model_end *end, const void *handle, void *data, size_t size, void **address);

/* These have the ABI's signatures. */
ncclResult_t model_register(void *comm, void *data, size_t size, int type, void **handle);
ncclResult_t model_deregister(void *comm, void *handle);
ncclResult_t model_send(void *comm, void *data, size_t size, int tag, void *handle, void *profile, void **out);
ncclResult_t model_receive(void *comm, int count, void **data, size_t *sizes, int *tags, void **handles,
                           void **profiles, void **out);
ncclResult_t model_test(void *pending, int *done, int *size);

#endif
