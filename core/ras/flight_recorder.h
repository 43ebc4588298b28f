/* The flight recorder reads the ranks' call logs (backend/call_log.h). It dumps them as JSON, and looks calls up in
 * them to explain a mismatch, which is a call that differs between two ranks. A mismatch fails the communicator. */
#ifndef TUTTI_RAS_FLIGHT_RECORDER_H
#define TUTTI_RAS_FLIGHT_RECORDER_H

#include "core/comm/comm.h"

/* It serves this rank's call log to other ranks. */
extern const struct tutti_service tutti_flight_recorder_service;

/* Fetches all ranks' call logs, as tuttiCommDump does. The caller keeps the communicator open. */
ncclResult_t tutti_flight_recorder_dump(ncclComm_t comm, char **json);

/* Compares a call that a peer says it has made with this rank's call of the same number, if the log has that. */
void tutti_mismatch_check(const struct tutti_oob *oob, const struct tutti_call_log_copy *call_log, int peer,
                          const struct tutti_entry *claim);
/* For data that came with another signature than was expected. It may wait a moment for the peer's account. */
void tutti_mismatch_report(struct tutti_peers *peers, int peer, const struct tutti_signature *own,
                           const struct tutti_signature *heard);

#endif
