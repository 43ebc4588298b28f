/* The flight recorder reads the ranks' call logs (backend/call_log.h). It dumps them as JSON, and looks calls up in
 * them to explain a mismatch, which is a call that differs between two ranks. A mismatch fails the communicator. */
#ifndef TUTTI_RAS_FLIGHT_RECORDER_H
#define TUTTI_RAS_FLIGHT_RECORDER_H

#include "core/comm/comm.h"

/* This service sends the rank's call log to any rank that asks. */
extern const struct tutti_service tutti_flight_recorder_service;

/* Fetches all ranks' call logs, as tuttiCommDump does. The caller keeps the communicator open. */
ncclResult_t tutti_flight_recorder_dump(ncclComm_t comm, char **json);

/* Compares a call that a peer has reported with this rank's call of the same number, if that is still in the log. */
void tutti_mismatch_check(const struct tutti_oob *oob, const struct tutti_call_log_copy *call_log, int peer,
                          const struct tutti_call_entry *peer_call);
/* Fails the communicator for data whose signature is not the expected one. It may wait a moment for the peer to name
 * the first calls that differ. */
void tutti_mismatch_report(struct tutti_peers *peers, int peer, const struct tutti_signature *own,
                           const struct tutti_signature *heard);

#endif
