/* Clients for the launchers' key-value stores (PMI, PMIx and torchrun's TCPStore), through which rank 0 passes a value
 * to the other ranks. All ranks must make the same exchanges in the same order. */
#ifndef TUTTI_LAUNCHER_EXCHANGE_H
#define TUTTI_LAUNCHER_EXCHANGE_H

#include "core/bootstrap/unique_id.h"

struct tutti_exchange {
    int rank;
    int timeout; /* TUTTI_TIMEOUT */
    int64_t deadline;
    char key[32];
    char value[TUTTI_ID_TEXT_BYTES]; /* text with no blanks, which rank 0 puts and the others get */
};

/* PMI and PMIx fail the job if a process exits without finalizing, and accept no request after it has finalized. So a
 * session lasts until the process exits. */
ncclResult_t tutti_pmi_exchange(struct tutti_exchange *exchange);
ncclResult_t tutti_pmix_exchange(struct tutti_exchange *exchange);
/* Loads the PMIx library. Returns null, or the reason why it cannot be loaded. */
const char *tutti_pmix_load(void);

/* The store of torchrun's agent outlives a restart of the ranks, so a rank may read an earlier rank 0's value. */
ncclResult_t tutti_store_exchange(const struct tutti_address *store, struct tutti_exchange *exchange);

/* Sends or receives all of the bytes on a socket. Returns 0 or an errno value, which is ETIME at the deadline. */
int tutti_exchange_bytes(int fd, void *bytes, size_t size, bool sends, int64_t deadline);
/* Reports an errno value from an exchange, and returns the matching result. */
ncclResult_t tutti_exchange_fail(const struct tutti_exchange *exchange, const char *medium, int error);

#endif
