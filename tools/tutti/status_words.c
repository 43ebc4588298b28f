/* What the text and the JSON share. */
#include "tools/tutti/status_graph.h"

struct tutti_title name_comm(const struct comm *comm) {
    struct tutti_title title = tutti_comm_title(&comm->name);
    if (!*title.text)
        tutti_append(title.text, sizeof title.text, "communicator %d", comm->ordinal);
    return title;
}

struct tutti_signature in_job_terms(const struct comm *comm, struct tutti_signature call) {
    if (tutti_has_root(call.collective) && (int)call.root < comm->nranks && comm->members[call.root].process)
        call.root = (uint32_t)comm->members[call.root].rank->number;
    return call;
}

struct tutti_call_entry find_last_call(const struct member *member) {
    struct tutti_call_entry known = {0};
    if (member->status)
        return member->status->last_call;
    FOR_EACH_MEMBER (peer, member->comm) {
        const struct tutti_signature *call = peer->status ? &peer->status->made_by_all : NULL;
        if (call && call->sequence &&
            (!known.signature.sequence || tutti_is_before(known.signature.sequence, call->sequence)))
            known.signature = *call;
    }
    return known;
}

const char *describe_main_thread(const struct process *process) {
    switch (process->status ? process->status->main_thread : 0) {
    case 'R':
        return "running";
    case 'S':
        return "asleep";
    case 'D':
        return "waiting for a disk or a device";
    default:
        return NULL;
    }
}
