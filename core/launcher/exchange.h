/* Launchers' own connections, over which rank 0 hands a value to the other ranks. All ranks make the same exchanges. */
#ifndef TUTTI_LAUNCHER_EXCHANGE_H
#define TUTTI_LAUNCHER_EXCHANGE_H

#include "core/bootstrap/unique_id.h"

struct tutti_exchange {
    int rank;
    int timeout; /* TUTTI_TIMEOUT */
    int64_t deadline;
    char key[32];
    char value[TUTTI_ID_TEXT_BYTES]; /* a word, which rank 0 gives and the others get */
};

/* These two launchers hold an exit without a farewell against the job, and take nothing after one. So a session lasts
 * until the process exits. */
ncclResult_t tutti_pmi_exchange(struct tutti_exchange *exchange);
ncclResult_t tutti_pmix_exchange(struct tutti_exchange *exchange);
/* Null, or why the PMIx library cannot be had. */
const char *tutti_pmix_load(void);

/* The store of torchrun's agent. It outlasts a restart of the ranks, so what they read may be an earlier rank 0's. */
ncclResult_t tutti_store_exchange(const struct tutti_address *store, struct tutti_exchange *exchange);

/* Moves all of the bytes through a socket. Returns an errno value, which is ETIME at the deadline. */
int tutti_exchange_bytes(int fd, void *bytes, size_t size, bool sends, int64_t deadline);
/* Reports such a value. */
ncclResult_t tutti_exchange_fail(const struct tutti_exchange *exchange, const char *medium, int error);

#endif
