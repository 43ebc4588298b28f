#include "core/comm/asking.h"

#include "core/util/backoff.h"

struct tutti_survey tutti_asking_for(ncclComm_t comm, const struct tutti_topic *topic, int first, int end) {
    return (struct tutti_survey){.cards = comm->watcher.mesh.roster,
                                 .card_count = comm->nranks,
                                 .first = first,
                                 .end = end,
                                 .type = TUTTI_FETCH,
                                 .question = topic,
                                 .size = sizeof *topic,
                                 .host_timeout = comm->watcher.mesh.hub.host_timeout,
                                 .patience = comm->settings.timeout * TUTTI_SECOND,
                                 .cancelled = {&comm->ended}};
}

ncclResult_t tutti_asking_fail(ncclComm_t comm, const char *function, int rank, enum tutti_reply reply) {
    struct tutti_rank_name name = tutti_mesh_name(&comm->watcher.mesh, rank);
    if (reply == TUTTI_SILENT)
        return TUTTI_FAIL(ncclTimeout, "%s: %s did not make the call within %d s (TUTTI_TIMEOUT)", function, name.text,
                          comm->settings.timeout);
    return TUTTI_FAIL(ncclRemoteError, "%s: %s %s", function, name.text,
                      reply == TUTTI_GONE          ? "has died, or no longer has the communicator"
                      : reply == TUTTI_UNREACHABLE ? "went silent for TUTTI_HOST_TIMEOUT"
                                                   : "could not do its part");
}

ncclResult_t tutti_asking_probe(ncclComm_t comm, const bool *skipped, bool *unreachable) {
    struct tutti_topic never_posted = {TUTTI_NOTICE_SETTLED, 0, 0};
    struct tutti_survey survey = tutti_asking_for(comm, &never_posted, 0, comm->nranks);
    survey.skipped = skipped;
    survey.unreachable = unreachable;
    survey.reaches_hosts = true;
    return tutti_survey_run(&survey);
}

ncclResult_t tutti_asking_post(ncclComm_t comm, struct tutti_topic topic, const void *data, size_t size) {
    ncclResult_t result = tutti_bulletin_post(&comm->watcher.bulletin, topic, data, size);
    tutti_bell_ring(comm->watcher.mesh.hub.bell);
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

ncclResult_t tutti_asking_fetch(ncclComm_t comm, ncclComm_t child, const char *function, struct tutti_topic topic,
                                int first, int end, void *notices, size_t size) {
    struct fetching fetching = {notices, size, first, TUTTI_NO_RANK, TUTTI_ANSWERED};
    struct tutti_survey survey = tutti_asking_for(comm, &topic, first, end);
    survey.cancelled[1] = child ? &child->ended : NULL;
    survey.take = take_notice;
    survey.context = &fetching;
    ncclResult_t result = tutti_survey_run(&survey);
    return result || fetching.failed_rank == TUTTI_NO_RANK
               ? result
               : tutti_asking_fail(comm, function, fetching.failed_rank, fetching.failure);
}

void tutti_asking_await_readers(ncclComm_t comm, struct tutti_topic topic, int readers) {
    struct tutti_backoff backoff = {0};
    while (tutti_bulletin_count_readers(&comm->watcher.bulletin, topic) < readers && !comm->ended &&
           !comm->watcher.lost[comm->rank] && tutti_backoff_wait(&backoff, true) < TUTTI_SECOND) {
    }
}
