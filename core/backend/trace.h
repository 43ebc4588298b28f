/* Writes the timeline of calls that TUTTI_TRACE asks for, in Chrome's Trace Event format. Each communicator owns a
 * buffer of events. Any number of ranks may append to one file, which is valid JSON between their writes. */
#ifndef TUTTI_BACKEND_TRACE_H
#define TUTTI_BACKEND_TRACE_H

#include "core/backend/call_log.h"
#include "core/bootstrap/oob.h"

struct tutti_trace;

ncclResult_t tutti_trace_open(const char *pattern, const struct tutti_oob *oob, uint64_t comm_id,
                              struct tutti_trace **opened);
/* The thread that runs calls records one with this. The times are from tutti_real_time. */
void tutti_trace_add(struct tutti_trace *trace, struct tutti_call_entry call, int64_t start, int64_t end,
                     ncclResult_t result);
/* Any thread may flush. If the file stays locked, the events are kept if `can_retry`, and otherwise dropped. */
void tutti_trace_flush(struct tutti_trace *trace, bool can_retry);
void tutti_trace_close(struct tutti_trace *trace);

#endif
