#include "core/comm/kvs_client.h"

#include "core/util/backoff.h"

struct tutti_rpc tutti_kvs_client_for(ncclComm_t comm, const struct tutti_key *key, int first, int end) {
    return (struct tutti_rpc){.infos = comm->control.oob.peer_infos,
                              .info_count = comm->nranks,
                              .first = first,
                              .end = end,
                              .type = TUTTI_FETCH,
                              .question = key,
                              .size = sizeof *key,
                              .host_timeout = comm->control.oob.loop.host_timeout,
                              .patience = comm->settings.timeout * TUTTI_SECOND,
                              .cancelled = {&comm->ended}};
}

ncclResult_t tutti_kvs_client_fail(ncclComm_t comm, const char *function, int rank, enum tutti_reply reply) {
    struct tutti_rank_name name = tutti_oob_name(&comm->control.oob, rank);
    if (reply == TUTTI_SILENT)
        return TUTTI_FAIL(ncclTimeout, "%s: %s did not make the call within %d s (TUTTI_TIMEOUT)", function, name.text,
                          comm->settings.timeout);
    return TUTTI_FAIL(ncclRemoteError, "%s: %s %s", function, name.text,
                      reply == TUTTI_GONE          ? "has died, or no longer has the communicator"
                      : reply == TUTTI_UNREACHABLE ? "went silent for TUTTI_HOST_TIMEOUT"
                                                   : "could not do its part");
}

ncclResult_t tutti_kvs_client_probe(ncclComm_t comm, const bool *skipped, bool *unreachable) {
    struct tutti_key never_posted = {TUTTI_KEY_SETTLED, 0, 0};
    struct tutti_rpc rpc = tutti_kvs_client_for(comm, &never_posted, 0, comm->nranks);
    rpc.skipped = skipped;
    rpc.unreachable = unreachable;
    rpc.reaches_hosts = true;
    return tutti_rpc_run(&rpc);
}

ncclResult_t tutti_kvs_client_post(ncclComm_t comm, struct tutti_key key, const void *data, size_t size) {
    ncclResult_t result = tutti_kvs_post(&comm->control.kvs, key, data, size);
    tutti_doorbell_ring(comm->control.oob.loop.doorbell);
    return result;
}

struct fetching {
    char *notices;
    size_t size;
    int first, failed_rank;
    enum tutti_reply failure;
};

static void take_notice(void *context, int rank, enum tutti_reply reply, const char *payload, size_t size) {
    struct fetching *fetching = context;
    if (reply == TUTTI_ANSWERED && size == fetching->size) {
        memcpy(fetching->notices + (size_t)(rank - fetching->first) * size, payload, size);
    } else if (fetching->failed_rank == TUTTI_NO_RANK) {
        fetching->failed_rank = rank;
        fetching->failure = reply;
    }
}

ncclResult_t tutti_kvs_client_fetch(ncclComm_t comm, ncclComm_t child, const char *function, struct tutti_key key,
                                    int first, int end, void *notices, size_t size) {
    struct fetching fetching = {notices, size, first, TUTTI_NO_RANK, TUTTI_ANSWERED};
    struct tutti_rpc rpc = tutti_kvs_client_for(comm, &key, first, end);
    rpc.cancelled[1] = child ? &child->ended : NULL;
    rpc.take = take_notice;
    rpc.context = &fetching;
    ncclResult_t result = tutti_rpc_run(&rpc);
    return result || fetching.failed_rank == TUTTI_NO_RANK
               ? result
               : tutti_kvs_client_fail(comm, function, fetching.failed_rank, fetching.failure);
}

void tutti_kvs_client_await_readers(ncclComm_t comm, struct tutti_key key, int readers) {
    struct tutti_backoff backoff = {0};
    while (tutti_kvs_count_readers(&comm->control.kvs, key) < readers && !comm->ended &&
           !comm->control.lost[comm->rank] && tutti_backoff_wait(&backoff, true) < TUTTI_SECOND) {
    }
}
