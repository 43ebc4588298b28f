/* The names that the text and the JSON share. */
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
