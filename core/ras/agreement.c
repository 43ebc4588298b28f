/* The lowest surviving rank leads. Every other rank votes for it, and waits for its verdict. The verdict lists the
 * ranks that are gone and so cannot vote. If the leader dies, the next rank takes over. A rank that already has a
 * verdict puts it in its vote, and the new leader adopts it, so no two survivors differ. */
#include "core/ras/agreement.h"

#include "core/ras/kvs.h"
#include "core/ras/status.h"

/* This is the state of one call to decide or settle. */
struct poll {
    const struct tutti_agreement *agreement;
    bool *asked, *unreachable; /* by rank */
    bool has_answer, met_silence;
    ncclResult_t result;
};

static size_t verdict_bytes(int32_t count) {
    return sizeof(struct tutti_verdict) + (size_t)count * sizeof(int32_t);
}

static ncclResult_t begin(struct poll *poll, const struct tutti_agreement *agreement) {
    size_t nranks = (size_t)agreement->comm->nranks;
    *poll = (struct poll){.agreement = agreement, .asked = calloc(2 * nranks, sizeof(bool))};
    if (!poll->asked)
        return TUTTI_OUT_OF_MEMORY("the list of failed ranks");
    poll->unreachable = poll->asked + nranks;
    for (size_t rank = 0; rank < nranks; rank++)
        poll->asked[rank] = !agreement->members || agreement->members[rank];
    return ncclSuccess;
}

static bool read_verdict(const struct tutti_agreement *agreement, const void *payload, size_t size) {
    const struct tutti_verdict *given = payload;
    if (size < sizeof *given || given->count < 0 || given->count > agreement->comm->nranks ||
        size != verdict_bytes(given->count))
        return false;
    memcpy(agreement->verdict, payload, size);
    for (int i = 0; i < given->count; i++)
        if (agreement->verdict->ranks[i] < 0 || agreement->verdict->ranks[i] >= agreement->comm->nranks)
            return false;
    return true;
}

static void take_verdict(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    struct poll *poll = context;
    const struct tutti_agreement *agreement = poll->agreement;
    poll->met_silence |= reply == TUTTI_UNREACHABLE;
    if (poll->has_answer || poll->result || (reply == TUTTI_ANSWERED && !size))
        return;
    if (reply == TUTTI_GONE || reply == TUTTI_UNREACHABLE)
        agreement->verdict->ranks[agreement->verdict->count++] = rank;
    else if (!(poll->has_answer = read_verdict(agreement, payload, size)))
        poll->result = tutti_kvs_fail(agreement->comm, agreement->function, rank, reply);
}

static void note_answer(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    struct poll *poll = context;
    poll->has_answer = reply == TUTTI_ANSWERED;
    poll->met_silence |= reply == TUTTI_UNREACHABLE;
    if (reply == TUTTI_SILENT && !poll->result)
        poll->result = tutti_kvs_fail(poll->agreement->comm, poll->agreement->function, rank, reply);
}

static void note_settled(void *context, int rank, enum tutti_reply reply, const void *payload, size_t size) {
    note_answer(context, rank, size ? TUTTI_GONE : reply, payload, size);
}

static ncclResult_t ask(struct poll *poll, struct tutti_key key, int first, int end, __typeof__(note_answer) *take) {
    ncclComm_t comm = poll->agreement->comm;
    struct tutti_rpc rpc = tutti_kvs_request(comm, &key, first, end);
    rpc.asked = poll->asked;
    rpc.unreachable = poll->unreachable;
    rpc.cancelled[1] = poll->agreement->cancelled;
    rpc.take = take;
    rpc.context = poll;
    ncclResult_t result =
        poll->agreement->members ? tutti_rpc_run(&rpc) : tutti_status_run_rpc(comm, poll->agreement->function, &rpc);
    if (poll->met_silence)
        comm->control.saw_silence = true;
    return result ? result : poll->result;
}

static struct tutti_key key_of(const struct tutti_agreement *agreement, enum tutti_key_kind kind, int subject) {
    return (struct tutti_key){kind, agreement->generation, subject};
}

static ncclResult_t publish(const struct tutti_agreement *agreement, const struct tutti_verdict *verdict) {
    size_t size = verdict_bytes(verdict->count);
    ncclResult_t result =
        tutti_kvs_put(agreement->comm, key_of(agreement, TUTTI_KEY_VOTE, TUTTI_ANY_SUBJECT), verdict, size);
    return result ? result : tutti_kvs_put(agreement->comm, key_of(agreement, TUTTI_KEY_VERDICT, 0), verdict, size);
}

/* Each silent host costs a host timeout, so after the first the others are found all at once. */
static ncclResult_t follow_a_leader(struct poll *poll, int *leader) {
    const struct tutti_agreement *agreement = poll->agreement;
    ncclComm_t comm = agreement->comm;
    for (bool has_probed = false; *leader < comm->rank; ++*leader) {
        if (!poll->asked[*leader])
            continue;
        ncclResult_t result = tutti_kvs_put(comm, key_of(agreement, TUTTI_KEY_VOTE, *leader), NULL, 0);
        if (!result)
            result = ask(poll, key_of(agreement, TUTTI_KEY_VERDICT, 0), *leader, *leader + 1, take_verdict);
        if (!result && poll->met_silence && !has_probed) {
            has_probed = true;
            result = tutti_kvs_probe(comm, poll->asked, poll->unreachable);
        }
        if (result || poll->has_answer)
            return result;
    }
    return ncclSuccess;
}

static int compare_ranks(const void *a, const void *b) {
    return *(const int32_t *)a - *(const int32_t *)b;
}

ncclResult_t tutti_agreement_decide(struct tutti_agreement *agreement) {
    ncclComm_t comm = agreement->comm;
    struct poll poll;
    ncclResult_t result = begin(&poll, agreement);
    agreement->leader = 0;
    agreement->verdict = result ? NULL : calloc(1, verdict_bytes(comm->nranks));
    if (!result)
        result = agreement->verdict ? follow_a_leader(&poll, &agreement->leader)
                                    : TUTTI_OUT_OF_MEMORY("the list of failed ranks");
    if (!result && !poll.has_answer)
        result = ask(&poll, key_of(agreement, TUTTI_KEY_VOTE, comm->rank), comm->rank + 1, comm->nranks, take_verdict);
    if (!result) {
        qsort(agreement->verdict->ranks, (size_t)agreement->verdict->count, sizeof(int32_t), compare_ranks);
        result = publish(agreement, agreement->verdict);
    }
    if (result) {
        free(agreement->verdict);
        agreement->verdict = NULL;
    }
    free(poll.asked);
    return result;
}

/* The leader checks that all ranks have the verdict, and puts TUTTI_KEY_SETTLED. If the leader is gone or gives up,
 * each rank checks for itself. */
ncclResult_t tutti_agreement_settle(const struct tutti_agreement *agreement) {
    ncclComm_t comm = agreement->comm;
    struct tutti_key settled = key_of(agreement, TUTTI_KEY_SETTLED, 0);
    bool leads = agreement->leader == comm->rank;
    struct poll poll;
    int readers = -1;
    ncclResult_t result = begin(&poll, agreement);
    if (result)
        return result;
    for (int i = 0; i < agreement->verdict->count; i++)
        poll.asked[agreement->verdict->ranks[i]] = false;
    for (int rank = 0; rank < comm->nranks; rank++)
        readers += poll.asked[rank];
    if (!leads)
        result = ask(&poll, settled, agreement->leader, agreement->leader + 1, note_settled);
    /* No rank has this subject, so only a vote that holds the verdict, and has TUTTI_ANY_SUBJECT, matches the key. */
    if (!result && !poll.has_answer)
        result = ask(&poll, key_of(agreement, TUTTI_KEY_VOTE, comm->nranks), 0, comm->nranks, note_answer);
    if (!result)
        result = tutti_kvs_put(comm, settled, NULL, 0);
    if (!result && leads)
        tutti_kvs_await_readers(comm, settled, readers);
    free(poll.asked);
    return result;
}

void tutti_agreement_give_up(const struct tutti_agreement *agreement, int readers) {
    ncclComm_t comm = agreement->comm;
    if (agreement->leader != comm->rank)
        return;
    tutti_kvs_withhold(comm, key_of(agreement, TUTTI_KEY_SETTLED, 0));
    tutti_kvs_await_readers(comm, key_of(agreement, TUTTI_KEY_VERDICT, 0), readers);
}

void tutti_agreement_object(const struct tutti_agreement *agreement, enum tutti_objection objection) {
    int32_t verdict[] = {objection, 1, agreement->comm->rank};
    publish(agreement, (const struct tutti_verdict *)verdict);
}
