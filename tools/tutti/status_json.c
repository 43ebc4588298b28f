/* Prints a whole diagnosis as one line of JSON. */
#include "tools/tutti/escape.h"
#include "tools/tutti/status_graph.h"

static const char *const presences[] = {
    [PRESENT] = "present", [STOPPED] = "stopped", [SILENT] = "silent", [UNREACHABLE] = "unreachable", [GONE] = "gone"};

static const char *comma(size_t index) {
    return index ? ", " : "";
}

/* With a survey, the items are indices of its ranks. */
static void print_list(const char *name, const struct survey *survey, const struct list *list) {
    printf("\"%s\": [", name);
    FOR_EACH_ITEM (item, list)
        printf("%s%d", comma(item_at), survey ? survey->ranks[item]->number : (int)item);
    putchar(']');
}

static void print_call(const struct comm *comm, struct tutti_signature call) {
    call = in_job_terms(comm, call);
    tutti_signature_write_json(stdout, &call);
    printf(", \"communicator\": %d", comm->ordinal);
}

static void print_rank(const struct rank *rank, int samples) {
    const struct process *process = rank->process;
    printf("{\"rank\": %d, \"host\": ", rank->number);
    print_json_string(process->card.host);
    printf(", \"pid\": %d, \"state\": \"%s\"", process->card.pid, presences[presence_of(process)]);
    if (describe_main_thread(process))
        printf(", \"main_thread\": \"%s\"", describe_main_thread(process));
    fputs(", \"last_calls\": [", stdout);
    for (size_t i = 0, shown = 0; i < rank->members_count; i++) {
        const struct member *member = rank->members[i];
        const struct tutti_signature call = find_last_call(member).signature;
        if (!call.sequence)
            continue;
        printf("%s{", comma(shown++));
        print_call(member->comm, call);
        if (member->status)
            printf(", \"seconds_ago\": %d", (int)(member->status->active_since / TUTTI_SECOND));
        putchar('}');
    }
    putchar(']');
    if (samples)
        printf(", \"times_last\": %d", rank->times_last);
    putchar('}');
}

static void print_comm(const struct comm *comm) {
    printf("%s{\"id\": %d, \"name\": ", comma((size_t)comm->ordinal - 1), comm->ordinal);
    print_json_string(comm->name.given);
    fputs(", \"origin\": ", stdout);
    print_json_string(comm->name.origin);
    fputs(", \"ranks\": [", stdout);
    for (int i = 0; i < comm->nranks; i++)
        if (comm->members[i].process)
            printf("%s%d", comma((size_t)i), comm->members[i].rank->number);
        else
            printf("%snull", comma((size_t)i));
    fputs("]}", stdout);
}

static void print_blocked_call(const struct survey *survey, const struct blocked_call *call) {
    if (call->function) {
        fputs("\"call\": ", stdout);
        print_json_string(call->function);
        printf(", \"communicator\": %d", call->comm->ordinal);
    } else {
        print_call(call->comm, call->entry.signature);
    }
    printf(", \"queued\": %s, \"seconds\": %.1f, ", call->is_queued ? "true" : "false",
           (double)call->longest_wait / TUTTI_SECOND);
    print_list("ranks", survey, &call->waiters);
    fputs(", ", stdout);
    print_list("waiting_for", survey, &call->awaited);
}

static void print_causes(const struct diagnosis *diagnosis) {
    const struct survey *survey = diagnosis->survey;
    fputs("\"culprits\": [", stdout);
    for (size_t i = 0; i < diagnosis->culprits_count; i++) {
        printf("%s{\"state\": \"%s\", ", comma(i), presences[diagnosis->culprits[i].presence]);
        print_list("ranks", survey, &diagnosis->culprits[i].ranks);
        fputs(", ", stdout);
        print_list("holds_up", survey, &diagnosis->culprits[i].held_up);
        putchar('}');
    }
    fputs("], \"deadlocks\": [", stdout);
    for (size_t i = 0; i < diagnosis->deadlocks_count; i++) {
        printf("%s{", comma(i));
        print_list("cycle", NULL, &diagnosis->deadlocks[i].cycle);
        fputs(", ", stdout);
        print_list("holds_up", survey, &diagnosis->deadlocks[i].held_up);
        putchar('}');
    }
    fputs("], \"failures\": [", stdout);
    for (size_t i = 0; i < diagnosis->failures_count; i++) {
        printf("%s{\"message\": ", comma(i));
        print_json_string(diagnosis->failures[i].message);
        fputs(", ", stdout);
        print_list("ranks", survey, &diagnosis->failures[i].ranks);
        putchar('}');
    }
    putchar(']');
}

void print_json(const struct diagnosis *diagnosis, int samples) {
    const struct survey *survey = diagnosis->survey;
    putchar('{');
    if (samples)
        printf("\"samples\": %d, ", samples);
    print_causes(diagnosis);
    fputs(", \"blocked\": [", stdout);
    for (size_t i = 0; i < diagnosis->calls_count; i++) {
        printf("%s{", comma(i));
        print_blocked_call(survey, &diagnosis->calls[i]);
        putchar('}');
    }
    fputs("], \"communicators\": [", stdout);
    for (size_t i = 0; i < survey->comms_count; i++)
        if (survey->comms[i]->ordinal)
            print_comm(survey->comms[i]);
    fputs("], \"ranks\": [", stdout);
    for (size_t i = 0; i < survey->ranks_count; i++) {
        fputs(comma(i), stdout);
        print_rank(survey->ranks[i], samples);
    }
    puts("]}");
}
