/* Works out which members of different communicators are one rank of the job. */
#include "tools/tutti/status_survey.h"

static void link_statuses(const struct survey *survey, const struct process *process) {
    for (int i = 0; process->status && i < process->status->comm_count; i++) {
        const struct tutti_comm_status *status = &process->status->comms[i];
        struct comm *comm = find_comm(survey, status->comm);
        if (status->nranks != comm->nranks)
            continue;
        comm->members[status->rank].status = status;
        comm->members[status->rank].job_rank = status->own.job_rank;
        if (!comm->ordinal || (!*comm->name.given && *status->name.given))
            comm->name = status->name;
        comm->ordinal = -1;
    }
}

static int compare_processes(const void *a, const void *b) {
    return memcmp(a, b, sizeof(struct process *));
}

static void find_threads(const struct comm *comm) {
    struct process **processes = allocate((size_t)comm->nranks, sizeof(struct process *));
    for (int i = 0; i < comm->nranks; i++)
        processes[i] = comm->members[i].process;
    qsort(processes, (size_t)comm->nranks, sizeof(struct process *), compare_processes);
    for (int i = 1; i < comm->nranks; i++)
        if (processes[i] && processes[i] == processes[i - 1] && !processes[i]->thread_key)
            processes[i]->thread_key = BY_THREAD;
    free(processes);
}

static int read_key(const struct tutti_comm_status *status, enum thread_key key) {
    return key == BY_THREAD ? status->thread : key == BY_DEVICE ? status->device : status->own.job_rank;
}

static bool has_equal_keys(const struct tutti_process_status *status, enum thread_key key) {
    for (const struct tutti_comm_status *one = status->comms; one < status->comms + status->comm_count; one++)
        for (const struct tutti_comm_status *other = status->comms; other < one; other++)
            if (one->comm == other->comm && read_key(one, key) == read_key(other, key))
                return true;
    return false;
}

/* Job ranks come last, since communicators that are not related may number a process's threads differently. */
static void choose_thread_key(struct process *process) {
    while (process->status && process->thread_key && process->thread_key < BY_JOB_RANK &&
           has_equal_keys(process->status, process->thread_key))
        process->thread_key++;
}

/* Adds the rank to the survey's list if it is not there, and numbers it if no larger communicator has. */
static struct rank *find_rank(struct survey *survey, struct process *process, const struct tutti_comm_status *status,
                              int job_rank, int comm_size) {
    const enum thread_key key = status || !process->thread_key ? process->thread_key : BY_JOB_RANK;
    const int thread = !key ? 0 : status ? read_key(status, key) : job_rank;
    struct rank *rank = NULL;
    for (size_t i = 0; i < process->ranks_count; i++)
        if (process->ranks[i]->thread_key == key && process->ranks[i]->thread == thread)
            rank = process->ranks[i];
    if (!rank) {
        rank = APPEND(process->ranks) = allocate(1, sizeof *rank);
        *rank = (struct rank){process, key, .thread = thread};
    }
    if (!rank->comm_size)
        APPEND(survey->ranks) = rank;
    if (comm_size >= rank->comm_size) {
        rank->comm_size = comm_size;
        rank->number = job_rank;
    }
    return rank;
}

/* Job ranks are settled during init, so until then any other communicator numbers its members better. */
static void add_ranks(struct survey *survey, struct comm *comm) {
    bool has_joined = false;
    FOR_EACH_MEMBER (member, comm)
        has_joined |= member->status && member->status->has_joined;
    FOR_EACH_MEMBER (member, comm) {
        if (!member->process)
            continue;
        const int job_rank = has_joined || (member->process->thread_key && member->job_rank >= 0)
                                 ? member->job_rank
                                 : (int)(member - comm->members);
        struct rank *rank = member->rank =
            find_rank(survey, member->process, member->status, job_rank, has_joined ? comm->nranks + 1 : 1);
        APPEND(rank->members) = member;
    }
}

static int compare_ranks(const void *a, const void *b) {
    const struct rank *one = *(struct rank *const *)a, *other = *(struct rank *const *)b;
    return one->number != other->number ? one->number - other->number
                                        : one->process->card.pid - other->process->card.pid;
}

static int compare_members(const void *a, const void *b) {
    const struct member *one = *(const struct member *const *)a, *other = *(const struct member *const *)b;
    if (!has_made_a_call(one) || !has_made_a_call(other))
        return has_made_a_call(other) - has_made_a_call(one);
    return (one->status->active_since > other->status->active_since) -
           (one->status->active_since < other->status->active_since);
}

static bool is_listed(const struct process *process) {
    for (size_t i = 0; i < process->ranks_count; i++)
        if (process->ranks[i]->comm_size)
            return true;
    return false;
}

void list_ranks(struct survey *survey) {
    for (size_t i = 0; i < survey->ranks_count; i++) {
        survey->ranks[i]->comm_size = 0;
        survey->ranks[i]->members_count = 0;
    }
    survey->ranks_count = 0;
    survey->open_comms = 0;
    for (size_t i = 0; i < survey->comms_count; i++) {
        survey->comms[i]->ordinal = 0;
        FOR_EACH_MEMBER (member, survey->comms[i])
            member->status = NULL;
    }
    for (size_t i = 0; i < survey->processes_count; i++)
        link_statuses(survey, survey->processes[i]);
    for (size_t i = 0; i < survey->comms_count; i++) {
        if (survey->comms[i]->ordinal) {
            survey->comms[i]->ordinal = ++survey->open_comms;
            find_threads(survey->comms[i]);
        }
    }
    for (size_t i = 0; i < survey->processes_count; i++)
        choose_thread_key(survey->processes[i]);
    for (size_t i = 0; i < survey->comms_count; i++)
        if (survey->comms[i]->ordinal)
            add_ranks(survey, survey->comms[i]);
    /* If all the ranks of a communicator are stopped, only their files tell of them. */
    for (size_t i = 0; i < survey->processes_count; i++) {
        struct process *process = survey->processes[i];
        if (process->is_wanted && process->connection && !process->status && !is_listed(process))
            find_rank(survey, process, NULL, process->card.job_rank, 1);
    }
    if (survey->ranks_count)
        qsort(survey->ranks, survey->ranks_count, sizeof(struct rank *), compare_ranks);
    for (size_t i = 0; i < survey->ranks_count; i++) {
        struct rank *rank = survey->ranks[i];
        rank->index = i;
        if (rank->members_count)
            qsort(rank->members, rank->members_count, sizeof(struct member *), compare_members);
    }
}
