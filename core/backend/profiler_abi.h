/* The part of NCCL's profiler ABI that Tutti uses, in the layout of version 7. Each version only added members at the
 * ends of the one before it, so an older plugin reads the same bytes. profiler.c adapts what differs in version 4. */
#ifndef TUTTI_BACKEND_PROFILER_ABI_H
#define TUTTI_BACKEND_PROFILER_ABI_H

#include <stdbool.h>
#include <tutti/net.h>

enum { TUTTI_OLDEST_PROFILER = 4, TUTTI_NEWEST_PROFILER = 7 };

/* Each type of event is a bit of the mask in which a plugin says what it wants. */
enum tutti_event_type {
    TUTTI_EVENT_GROUP = 1 << 0,
    TUTTI_EVENT_COLL = 1 << 1,
    TUTTI_EVENT_P2P = 1 << 2,
    TUTTI_EVENT_KERNEL_CH = 1 << 6,
    TUTTI_EVENT_GROUP_API = 1 << 8, /* this and the rest came with version 5 */
    TUTTI_EVENT_COLL_API = 1 << 9,
    TUTTI_EVENT_P2P_API = 1 << 10,
    TUTTI_EVENT_KERNEL_LAUNCH = 1 << 11,
    /* These are ProxyOp, ProxyStep and NetPlugin. Tutti has none, but a plugin that wants them gets their ancestors. */
    TUTTI_EVENTS_OF_NETWORK = 1 << 3 | 1 << 4 | 1 << 7,
};

enum tutti_event_state { TUTTI_KERNEL_CH_STOP = 22, TUTTI_GROUP_START_API_STOP, TUTTI_GROUP_END_API_START };

struct tutti_event {
    union {
        uint64_t type;
        uint8_t type_v4;
    };
    void *parent;
    int rank;
    union {
        struct {
            bool is_captured;
            int depth;
        } group_api;
        struct {
            const char *function;
            size_t count;
            const char *datatype;
            int root;
            void *stream;
            bool is_captured;
            uint64_t tag;
        } coll_api;
        struct {
            const char *function;
            size_t count;
            const char *datatype;
            void *stream;
            bool is_captured;
            uint64_t tag;
        } p2p_api;
        struct {
            void *stream;
        } kernel_launch;
        struct {
            uint64_t sequence;
            const char *function;
            const void *input;
            void *output;
            size_t count;
            int root;
            const char *datatype;
            uint8_t channels, warps;
            const char *algorithm, *protocol;
            void *group;
            const char *kernel_variant;
            bool is_symmetric;
            uint64_t tag;
        } coll;
        struct {
            const char *function;
            const void *buffer;
            const char *datatype;
            size_t count;
            int peer;
            uint8_t channels;
            void *group;
            uint64_t tag;
        } p2p;
        struct {
            uint8_t channel;
            uint64_t clock;
        } kernel_ch;
    };
};

/* This is as large as RCCL's, which is the largest. */
union tutti_event_state_arguments {
    uint64_t clock;
    uint64_t room[3];
};

/* A plugin exports this as ncclProfiler_vN. */
struct tutti_profiler_table {
    const char *name;
    union {
        ncclResult_t (*init)(void **context, uint64_t comm_id, int *mask, const char *comm_name, int hosts, int nranks,
                             int rank, ncclDebugLogger_t logger);
        ncclResult_t (*init_v4)(void **context, int *mask, const char *comm_name, uint64_t comm_id, int hosts,
                                int nranks, int rank, ncclDebugLogger_t logger);
    };
    ncclResult_t (*start_event)(void *context, void **handle, struct tutti_event *event);
    ncclResult_t (*stop_event)(void *handle);
    ncclResult_t (*record_state)(void *handle, enum tutti_event_state state, union tutti_event_state_arguments *given);
    ncclResult_t (*finalize)(void *context);
};

#endif
