#include "core/bootstrap/survey.h"

#include "core/bootstrap/hub.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum { ASKED_AT_ONCE = 64, MOST_SNUBS = 3 };
#define CHECK_INTERVAL (20 * TUTTI_MILLISECOND)
#define WAIT_FOR_ROOT (250 * TUTTI_MILLISECOND)

struct progress {
    const struct tutti_survey *survey;
    int waiting; /* with those put off */
    int own_error;
    struct put_off {
        int rank, snubs;
        int64_t first_asked, due;
    } put_off[ASKED_AT_ONCE];
    int put_off_count;
};

static bool share_a_host(const struct tutti_survey *survey, int one, int other) {
    const struct tutti_address *a = &survey->cards[one].contact.address, *b = &survey->cards[other].contact.address;
    return memcmp(a->ip, b->ip, sizeof a->ip) == 0;
}

static void give(const struct tutti_survey *survey, int rank, enum tutti_reply reply, const char *payload,
                 size_t size) {
    if (reply == TUTTI_UNREACHABLE && survey->unreachable && !survey->unreachable[rank])
        for (int other = 0; other < survey->card_count; other++)
            survey->unreachable[other] |= share_a_host(survey, rank, other);
    if (survey->take)
        survey->take(survey->context, rank, reply, payload, size);
}

static void conclude(struct progress *progress, struct tutti_oob_connection *connection, enum tutti_reply reply,
                     const char *payload, size_t size) {
    progress->waiting--;
    give(progress->survey, connection->rank, reply, payload, size);
    tutti_hub_cut(connection);
}

static void put_off(struct progress *progress, struct tutti_oob_connection *connection) {
    int64_t now = tutti_now(),
            pause = (int64_t)tutti_min((size_t)(now - connection->first_asked) / 4, TUTTI_SECOND / 4);
    progress->put_off[progress->put_off_count++] =
        (struct put_off){connection->rank, connection->greeted ? 0 : connection->snubs + 1, connection->first_asked,
                         now + CHECK_INTERVAL + pause};
    tutti_hub_cut(connection);
}

static void on_message(void *owner, struct tutti_oob_connection *from, enum tutti_message type, const char *payload,
                       size_t size) {
    if (type == TUTTI_ANSWER)
        conclude(owner, from, TUTTI_ANSWERED, payload, size);
    else if (type == TUTTI_NOT_YET)
        put_off(owner, from);
}

static bool means_gone(int error) {
    return error == ECONNREFUSED || error == ECONNRESET || error == EPIPE || error == EPROTO;
}

static void on_closed(void *owner, struct tutti_oob_connection *connection, int error) {
    struct progress *progress = owner;
    /* A listener that is swamped drops callers before it has read their greeting. */
    if (!connection->greeted && (error == ECONNRESET || error == EPIPE) && connection->snubs < MOST_SNUBS)
        put_off(progress, connection);
    else if (means_gone(error) || tutti_error_is_silence(error))
        conclude(progress, connection, means_gone(error) ? TUTTI_GONE : TUTTI_UNREACHABLE, NULL, 0);
    else
        progress->own_error = error;
}

static void ask(struct progress *progress, struct tutti_hub *hub, struct put_off whom) {
    int rank = whom.rank;
    const struct tutti_survey *survey = progress->survey;
    if (survey->unreachable && survey->unreachable[rank]) {
        give(survey, rank, TUTTI_UNREACHABLE, NULL, 0);
        return;
    }
    struct tutti_oob_connection *connection = tutti_hub_connect(hub, &survey->cards[rank].contact, rank);
    progress->waiting += connection != NULL;
    if (connection) {
        connection->first_asked = whom.first_asked;
        connection->snubs = whom.snubs;
        tutti_hub_send(connection, survey->type, survey->question, survey->size);
    } else if (means_gone(errno)) {
        give(survey, rank, TUTTI_GONE, NULL, 0);
    } else {
        progress->own_error = errno;
    }
}

static void ask_again(struct progress *progress, struct tutti_hub *hub) {
    for (int i = progress->put_off_count - 1; i >= 0; i--) {
        struct put_off entry = progress->put_off[i];
        if (tutti_now() < entry.due)
            continue;
        progress->put_off[i] = progress->put_off[--progress->put_off_count];
        progress->waiting--;
        ask(progress, hub, entry);
    }
}

static bool is_skipped(const struct tutti_survey *survey, int rank) {
    return survey->skipped && survey->skipped[rank];
}

static bool is_asked(const struct tutti_survey *survey, int rank) {
    bool is_covered = survey->reaches_hosts && rank > survey->first && !is_skipped(survey, rank - 1) &&
                      share_a_host(survey, rank, rank - 1);
    return !is_skipped(survey, rank) && !is_covered;
}

static void end_waits(struct progress *progress, const struct tutti_hub *hub) {
    const struct tutti_survey *survey = progress->survey;
    for (struct tutti_oob_connection *connection = hub->connections; connection; connection = connection->next) {
        if (connection->dropped)
            continue;
        if (survey->reaches_hosts && connection->is_connected)
            conclude(progress, connection, TUTTI_ANSWERED, NULL, 0);
        else if (survey->patience && tutti_now() - connection->first_asked > survey->patience)
            conclude(progress, connection, survey->reaches_hosts ? TUTTI_UNREACHABLE : TUTTI_SILENT, NULL, 0);
    }
}

ncclResult_t tutti_survey_run(const struct tutti_survey *survey) {
    static const struct tutti_hub_handler handler = {on_message, on_closed};
    struct progress progress = {.survey = survey};
    struct tutti_hub hub;
    ncclResult_t result = tutti_hub_open(&hub, NULL, TUTTI_VISITOR, &handler, &progress);
    if (result)
        return result;
    hub.host_timeout = survey->host_timeout;
    hub.has_joined = true;
    for (int next = survey->first; !result && (next < survey->end || progress.waiting);) {
        for (; next < survey->end && progress.waiting < ASKED_AT_ONCE && !progress.own_error; next++)
            if (is_asked(survey, next))
                ask(&progress, &hub, (struct put_off){.rank = next, .first_asked = tutti_now()});
        if (progress.waiting)
            result = tutti_hub_poll(&hub, tutti_now() + CHECK_INTERVAL);
        ask_again(&progress, &hub);
        end_waits(&progress, &hub);
        if (!result && progress.own_error)
            result =
                TUTTI_FAIL(ncclSystemError, "cannot ask the other ranks: %s", tutti_errno_text(progress.own_error));
        for (size_t i = 0; i < TUTTI_LENGTH(survey->cancelled); i++)
            if (!result && survey->cancelled[i] && *survey->cancelled[i])
                result = TUTTI_FAIL(ncclRemoteError, "another thread ended the communicator");
    }
    tutti_hub_close(&hub);
    return result;
}

/* A root hangs up once it has spread the failure. */
void tutti_survey_tell_root(const struct tutti_contact *root, int rank, ncclResult_t result, const char *reason) {
    struct tutti_failure failure = {.result = result};
    char host[TUTTI_HOST_BYTES], cause[TUTTI_MESSAGE_BYTES];
    tutti_host_name(host, sizeof host);
    snprintf(cause, sizeof cause, "%s", reason);
    tutti_append(failure.message, sizeof failure.message, "rank %d (%s) failed in init: %s", rank, host, cause);
    if (tutti_survey_run(&(struct tutti_survey){.cards = &(struct tutti_card){.contact = *root},
                                                .end = 1,
                                                .type = TUTTI_FAILURE,
                                                .question = &failure,
                                                .size = sizeof failure,
                                                .patience = WAIT_FOR_ROOT}))
        tutti_set_last_error(cause);
}
