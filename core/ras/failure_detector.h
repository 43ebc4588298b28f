/* The failure detector floods the news of ranks that have died or aborted, and fails the waits that can never end.
 *
 * Such a rank may have completed its calls, so its departure alone is no failure: a death cannot be told from `_exit`.
 * A rank that waits for it directly fails when its connection stays empty. The detector serves the other ranks: those
 * that wait for a late rank in a collective that the departed rank never joined, and idle ones that poll for errors. */
#ifndef TUTTI_RAS_FAILURE_DETECTOR_H
#define TUTTI_RAS_FAILURE_DETECTOR_H

#include "core/comm/comm.h"

struct tutti_departure_report {
    int32_t rank;
    uint32_t how;             /* enum tutti_departure */
    uint32_t last_collective; /* the last that the rank can have completed */
};

struct tutti_failure_detector {
    struct tutti_departure_report bounds[2]; /* the lowest known last_collective, of an abort and of a death */
    uint64_t calls;                          /* the call log's length, when this rank was last seen at work */
    int64_t active_at;
    _Atomic uint64_t idle_mark; /* calls + 1, once the rank has been idle for a while since a death */
};

extern const struct tutti_service tutti_failure_detector_service;

/* Returns and reports the result for ncclCommGetAsyncError. Any thread may call it. */
ncclResult_t tutti_async_error(ncclComm_t comm);

#endif
