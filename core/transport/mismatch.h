/* Finding and showing calls that differ between ranks. A difference fails the communicator. */
#ifndef TUTTI_TRANSPORT_MISMATCH_H
#define TUTTI_TRANSPORT_MISMATCH_H

#include "core/transport/peers.h"

/* Compares a call that a peer says it has made with this rank's of the same number, if the call log has that. */
void tutti_mismatch_check(const struct tutti_oob *oob, const struct tutti_call_log_copy *call_log, int peer,
                          const struct tutti_entry *claim);

/* For data that came with another signature than was expected. It may wait a moment for the peer's account. */
__attribute__((cold)) void tutti_mismatch_report(struct tutti_peers *peers, int peer, const struct tutti_signature *own,
                                                 const struct tutti_signature *heard);

#endif
