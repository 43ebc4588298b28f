/* Times a rank's launches for its profiler. A kernel of one thread runs before each launch and another after it, and
 * each writes a stamp with the GPU's clock. A capture takes those kernels in, so replays are seen too. The profiler
 * thread reads the stamps, and tells the plugin. */
#ifndef TUTTI_GPU_STAMPS_H
#define TUTTI_GPU_STAMPS_H

#include "core/backend/profile.h"
#include "core/gpu/resources.h"
#include "core/gpu/submission.h"

struct tutti_stamps {
    const struct tutti_gpu_memory *ring, *count; /* both last through a suspension */
    pthread_t thread;

    /* These belong to the thread that launches. */
    uint32_t last_label;
    bool is_stamping, has_captures;
    void *launch_handle;

    uint64_t read, lost; /* these belong to the profiler thread, as does a launch once it has been added */

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t changed;
    void *launches; /* a tsearch tree, by label. A captured launch stays to the end, as its program does. */
    bool stopping;
};

/* These two are entries of the back end's table. */
void tutti_gpu_start_profiler(struct tutti_backend *backend, const struct tutti_profiled_comm *comm);
bool tutti_gpu_is_capturing(const struct tutti_backend *backend, hipStream_t stream);

/* Sets gpu->stamps if the communicator has a profiler. */
ncclResult_t tutti_stamps_start(struct tutti_gpu *gpu);
/* Tells the plugin of the stamps that have been written, and ends the runs that have not ended. */
void tutti_stamps_stop(struct tutti_gpu *gpu);

/* The thread that launches calls these around the launch of the rank's submitted operations. Each returns false if no
 * stamp is wanted, and otherwise gives the arguments of one. */
bool tutti_stamps_before_launch(struct tutti_gpu *gpu, hipStream_t stream, bool is_captured,
                                struct tutti_gpu_stamping *arguments);
bool tutti_stamps_after_launch(struct tutti_gpu *gpu, struct tutti_gpu_stamping *arguments);

#endif
