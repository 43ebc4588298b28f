#include "core/gpu/graph_watch.h"

#include <stdlib.h>

struct tutti_graph_watch {
    atomic_int holders; /* the graph, and whoever watches */
};

_Atomic uint64_t tutti_ended_graph_watches;

void tutti_graph_watch_free(struct tutti_graph_watch *watch) {
    if (watch && !--watch->holders)
        free(watch);
}

/* The runtime calls this on any thread, perhaps after the communicator has ended. */
static void on_graph_ended(void *watch) {
    tutti_graph_watch_free(watch);
    tutti_ended_graph_watches++;
}

struct tutti_graph_watch *tutti_graph_watch_create(hipGraph_t graph) {
    struct tutti_graph_watch *watch = tutti_runtime.has_user_objects ? malloc(sizeof *watch) : NULL;
    hipUserObject_t object = NULL;
    if (!watch)
        return NULL;
    atomic_init(&watch->holders, 2);
    if (!TUTTI_GPU_TRY(create_user_object, &object, watch, on_graph_ended, 1, TUTTI_GPU_USER_OBJECT_NO_SYNC)) {
        free(watch);
        return NULL;
    }
    if (TUTTI_GPU_TRY(give_user_object, graph, object, 1, TUTTI_GPU_USER_OBJECT_MOVE))
        return watch;
    TUTTI_GPU_TRY(release_user_object, object, 1);
    tutti_graph_watch_free(watch);
    return NULL;
}

bool tutti_graph_has_ended(const struct tutti_graph_watch *watch) {
    return watch->holders == 1;
}
