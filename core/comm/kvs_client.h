/* What the calls that work on a failed communicator have in common. The caller holds it (tutti_comm_keep_open). */
#ifndef TUTTI_COMM_KVS_CLIENT_H
#define TUTTI_COMM_KVS_CLIENT_H

#include "core/bootstrap/rpc.h"
#include "core/comm/comm.h"

/* A RPC for a notice, which waits for TUTTI_TIMEOUT. The caller adds `take` and its context. */
struct tutti_rpc tutti_kvs_client_for(ncclComm_t comm, const struct tutti_key *key, int first, int end);
/* Reports a reply that is no answer, or is malformed. */
ncclResult_t tutti_kvs_client_fail(ncclComm_t comm, const char *function, int rank, enum tutti_reply reply);

/* Marks the ranks whose hosts do not answer, apart from those that are skipped. */
ncclResult_t tutti_kvs_client_probe(ncclComm_t comm, const bool *skipped, bool *unreachable);

ncclResult_t tutti_kvs_client_post(ncclComm_t comm, struct tutti_key key, const void *data, size_t size);
/* The notices of the ranks from `first`, each of `size` bytes, one after the other. Aborting `child`, which may be
 * null, ends the wait. */
ncclResult_t tutti_kvs_client_fetch(ncclComm_t comm, ncclComm_t child, const char *function, struct tutti_key key,
                                    int first, int end, void *notices, size_t size);
/* Gives readers a moment to come, in case the program is about to destroy the communicator. */
void tutti_kvs_client_await_readers(ncclComm_t comm, struct tutti_key key, int readers);

#endif
