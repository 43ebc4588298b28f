/* RAS is NCCL's name for reliability, availability and serviceability: finding out that a job has gone wrong and why,
 * and going on afterwards. This header has the control messages and the RAS state, which the communicator owns. Each
 * part is a service of the control thread, and has its own member of that state. */
#ifndef TUTTI_RAS_RAS_H
#define TUTTI_RAS_RAS_H

#include "core/ras/failure_detector.h"
#include "core/ras/flight_recorder.h"
#include "core/ras/kvs.h"
#include "core/ras/link_check.h"
#include "core/ras/recovery.h"
#include "core/ras/status.h"
#include "core/ras/watchdog.h"

struct tutti_ras {
    struct tutti_failure_detector detector;
    struct tutti_link_check link_check;
    struct tutti_watchdog watchdog;
    struct tutti_kvs kvs;
    struct tutti_recovery recovery;
    struct tutti_status status;
};

enum {
    TUTTI_RECENT_CALLS = 3 * TUTTI_MESSAGES_PER_LAYER, /* struct tutti_call_entry, any number */
    TUTTI_BLOCKERS,                                    /* the reply: struct tutti_blockers */
    TUTTI_DEPARTURE,                                   /* struct tutti_departure_report */
    TUTTI_SHOW_SENDS,                                  /* empty */
    TUTTI_SENDS,                                       /* the reply: struct tutti_sends */
    TUTTI_WENT_ON,       /* empty: the sender has recovered from the communicator's failure without the receiver */
    TUTTI_KVS_GET,       /* an RPC: struct tutti_key */
    TUTTI_KVS_PUT,       /* an RPC: struct tutti_kvs_put */
    TUTTI_SHOW_CALL_LOG, /* an empty RPC, whose reply is a struct tutti_call_log_copy */
};

extern const struct tutti_ras_table tutti_ras;

/* Returns true if no rank can finish the call before all have begun it. */
static inline bool tutti_needs_all_ranks(const struct tutti_signature *call) {
    return call->count && !tutti_has_root((enum tutti_collective)call->collective) &&
           call->collective <= TUTTI_ALL_TO_ALL;
}

static inline struct tutti_ras *tutti_ras_of(ncclComm_t comm) {
    return comm->ras;
}

#endif
