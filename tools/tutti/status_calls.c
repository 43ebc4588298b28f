/* Finds a communicator's blocked calls, and the ranks that each waits for. */
#include "core/ras/ras.h"
#include "tools/tutti/status_graph.h"

static const char init[] = "init";

static bool is_collective(const struct blocked_call *call) {
    return !call->function && !tutti_has_peer(call->entry.signature.collective);
}

bool has_yet_to_call(const struct member *member, const struct blocked_call *call) {
    return is_collective(call) && member->status &&
           tutti_is_before(member->status->sequence, call->entry.signature.sequence);
}

struct tutti_call_entry find_wait_for(const struct blocked_call *call, const struct member *member) {
    TUTTI_FOR_EACH_WAIT (wait, call->member->status)
        if (tutti_has_peer(wait->signature.collective) && wait->peer == member - member->comm->members)
            return *wait;
    return call->entry;
}

/* `shared` lists the communicator's calls that several ranks may be in. */
static struct blocked_call *enter_call(struct diagnosis *diagnosis, struct list *shared, const struct member *member,
                                       struct blocked_call model, int64_t waited) {
    struct blocked_call *call = NULL;
    if (shared)
        FOR_EACH_ITEM (index, shared) {
            struct blocked_call *known = &diagnosis->calls[index];
            if (known->function && model.function
                    ? strcmp(known->function, model.function) == 0
                    : known->function == model.function &&
                          known->entry.signature.sequence == model.entry.signature.sequence)
                call = known;
        }
    if (!call) {
        if (shared)
            list_append(shared, diagnosis->calls_count);
        call = &APPEND(diagnosis->calls);
        *call = model;
        call->comm = member->comm;
        call->member = member;
    }
    call->is_queued |= model.is_queued || member->status->has_queued_calls;
    call->longest_wait = tutti_later(call->longest_wait, waited);
    list_append(&call->waiters, member->rank->index);
    return call;
}

/* If both ends are in one message, neither is waiting for the other's program. */
static bool is_matched(const struct member *member, const struct tutti_call_entry *wait) {
    const struct tutti_comm_status *peer = member->comm->members[wait->peer].status;
    if (peer)
        TUTTI_FOR_EACH_WAIT (other, peer)
            if (other->peer == member->status->rank && other->sends != wait->sends &&
                tutti_calls_match(&other->signature, &wait->signature))
                return true;
    return false;
}

/* Until the calls are settled, `awaited` holds numbers in the communicator. */
static void add_waits(struct diagnosis *diagnosis, struct list *shared, const struct member *member,
                      enum tutti_waiter waiter) {
    const struct tutti_waits *waits = &member->status->waits[waiter];
    size_t messages = SIZE_MAX;
    for (const struct tutti_call_entry *wait = waits->entries; wait < waits->entries + tutti_waits_listed(waits);
         wait++) {
        const struct blocked_call model = {.entry = *wait, .is_queued = waiter == TUTTI_DEVICE};
        if (is_collective(&model)) {
            list_append(&enter_call(diagnosis, shared, member, model, waits->since)->awaited, (size_t)wait->peer);
            continue;
        }
        if (messages == SIZE_MAX)
            messages = (size_t)(enter_call(diagnosis, NULL, member, model, waits->since) - diagnosis->calls);
        struct blocked_call *call = &diagnosis->calls[messages];
        call->has_both_directions |= wait->sends != call->entry.sends;
        if (tutti_signature_is_any_source(&wait->signature) && !call->is_any_source) {
            call->is_any_source = true;
            FOR_EACH_MEMBER (sender, member->comm) /* not all of them are listed */
                if (sender->status || (sender->process && presence_of(sender->process) != GONE))
                    list_append(&call->awaited, (size_t)(sender - member->comm->members));
        } else if (!is_matched(member, wait))
            list_append(&call->awaited, (size_t)wait->peer);
    }
}

static void add_member(struct diagnosis *diagnosis, struct list *shared, const struct member *member) {
    const struct tutti_comm_status *status = member->status;
    const struct tutti_rpc_wait *rpc = &status->rpc_wait;
    if (*rpc->function && rpc->since >= TUTTI_LONG_WAIT) {
        struct blocked_call *call =
            enter_call(diagnosis, shared, member, (struct blocked_call){.function = rpc->function}, rpc->since);
        for (int rank = rpc->first; rank < rpc->end; rank++)
            if (member->comm->members[rank].process && presence_of(member->comm->members[rank].process) != GONE)
                list_append(&call->awaited, (size_t)rank);
    }
    if (status->has_failed)
        return;
    if (!status->has_joined && status->active_since >= TUTTI_LONG_WAIT)
        enter_call(diagnosis, shared, member, (struct blocked_call){.function = init}, status->active_since);
    for (int waiter = 0; waiter < TUTTI_WAITER_COUNT; waiter++)
        add_waits(diagnosis, shared, member, (enum tutti_waiter)waiter);
}

/* Returns true if a member that the call waits for may have done its part a moment ago. */
static bool may_have_arrived(const struct member *member, const struct blocked_call *call) {
    return call->function == init ? member->process->status != NULL
                                  : is_collective(call) && member->status && !has_yet_to_call(member, call);
}

/* Ranks that may have arrived count only if no other is missing. */
static void settle(struct blocked_call *call) {
    const bool needs_all =
        call->function == init || (is_collective(call) && tutti_needs_all_ranks(&call->entry.signature));
    struct list peers = call->awaited, arrived = {0};
    call->awaited = (struct list){0};
    list_sort(&call->waiters);
    list_sort(&peers);
    for (int rank = 0; needs_all && rank < call->comm->nranks; rank++) {
        const struct member *member = &call->comm->members[rank];
        if (!member->process && call->function == init)
            list_append(&call->absent, (size_t)rank);
        else if (!member->status || has_yet_to_call(member, call))
            list_append(&peers, (size_t)rank);
    }
    FOR_EACH_ITEM (rank, &peers) {
        const struct member *member = &call->comm->members[rank];
        if (member->process && !list_has(&call->waiters, member->rank->index))
            list_append(may_have_arrived(member, call) ? &arrived : &call->awaited, member->rank->index);
    }
    if (!call->awaited.items_count)
        list_extend(&call->awaited, &arrived);
    list_sort(&call->awaited);
    free(peers.items);
    free(arrived.items);
}

void list_blocked_calls(struct diagnosis *diagnosis, const struct comm *comm) {
    struct list shared = {0};
    const size_t first = diagnosis->calls_count;
    FOR_EACH_MEMBER (member, comm)
        if (member->status)
            add_member(diagnosis, &shared, member);
    for (size_t i = first; i < diagnosis->calls_count; i++)
        settle(&diagnosis->calls[i]);
    free(shared.items);
}
