/* A survey is what the processes of a job have told `tutti status`. It starts from some processes of this host, and
 * spreads to every process that shares a communicator with one that it has reached. */
#ifndef TUTTI_COMMAND_STATUS_SURVEY_H
#define TUTTI_COMMAND_STATUS_SURVEY_H

#include "core/ras/status.h"
#include "tools/tutti/status_list.h"

/* What tells the ranks of one process apart. Each is tried if the one before is the same for two of a communicator. */
enum thread_key { HAS_ONE_RANK, BY_THREAD, BY_DEVICE, BY_JOB_RANK };

/* A process that the survey has heard of. The survey owns it. */
struct process {
    struct tutti_card card;
    bool is_wanted;  /* it belongs to the job that the user has asked about */
    pid_t local_pid; /* if /proc shows it in this network namespace; or 0 */
    bool is_stopped; /* as /proc says */
    enum thread_key thread_key;
    uint64_t init; /* the communicator that its file says it is joining, or 0 */
    bool was_refused, is_overdue;
    struct process *same_job; /* a step towards the one that stands for its job; or null */
    /* It listens once for each communicator. These are the listeners that have not been tried. */
    struct tutti_card *contacts;
    size_t contacts_count, contacts_capacity;
    struct tutti_oob_connection *connection;
    int questions;                       /* that it has yet to answer */
    struct tutti_process_status *status; /* null unless it has answered in the last round */
    struct rank **ranks;
    size_t ranks_count, ranks_capacity;
};

enum presence { PRESENT, STOPPED, SILENT, UNREACHABLE, GONE };

/* A rank of the job is a process, or one of its threads. Its process owns it. */
struct rank {
    struct process *process;
    enum thread_key thread_key;
    int thread;                    /* its value */
    int number;                    /* its job rank in its largest communicator */
    int comm_size;                 /* of that one */
    size_t index;                  /* in the survey's list */
    int times_last;                /* with --watch */
    const struct member **members; /* in its open communicators, the one with the newest call first */
    size_t members_count, members_capacity;
};

struct member {
    struct comm *comm;
    struct process *process; /* null if none is known to have this rank */
    struct rank *rank;
    int job_rank;
    const struct tutti_comm_status *status; /* null if its process has not answered, or no longer has it */
    struct {
        uint32_t collective; /* the number of the one that it was in, or 0 */
        bool was_idle_on_gpu;
    } before; /* in the round before, with --watch */
};

struct comm {
    uint64_t id;
    int nranks;
    struct member *members;
    struct process *informant; /* the first that told of it */
    struct tutti_comm_name name;
    int ordinal;             /* among those that are open, from 1; or 0 if no rank has it any more */
    bool has_cards;          /* some are asked for, or have come */
    bool lacks_root;         /* it is in init, and its root has not said who has come */
    struct list asked_roots; /* by a hash of their cards */
};

struct survey {
    struct tutti_event_loop loop;
    void *process_tree, *comm_tree; /* for tsearch */
    struct process **processes;
    struct comm **comms;
    struct rank **ranks; /* those of the last round, by number */
    size_t processes_count, processes_capacity, comms_count, comms_capacity, ranks_count, ranks_capacity;
    int open_comms, root_questions;
    int error; /* an errno value that has kept it from asking */
};

/* Returns false after complaining. */
bool survey_open(struct survey *survey);
void survey_close(struct survey *survey);
/* Returns the process that a card names. The card is a way to reach it unless its address is loopback on another host.
 */
struct process *survey_add_card(struct survey *survey, const struct tutti_card *card, bool is_from_this_host);
void unite_jobs(struct process *one, struct process *other);
struct process *find_job(struct process *process);
/* Asks all wanted processes, and those that their answers lead to. Returns false after complaining. */
bool survey_ask(struct survey *survey, int64_t patience);
enum presence presence_of(const struct process *process);

/* ---- status_find.c ---- */

/* Adds this user's processes on this host. Those that are `pid` or its descendants are wanted, or all if it is 0.
 * Returns false after complaining if there is none. */
bool find_processes(struct survey *survey, pid_t pid);
/* Looks for new communicators in the wanted processes of this host. Returns false if they have all ended. */
bool find_processes_again(struct survey *survey);

/* ---- status_ranks.c ---- */

/* Links the members with the last round's answers, and lists the job's ranks. */
void list_ranks(struct survey *survey);
struct comm *find_comm(const struct survey *survey, uint64_t id);

static inline bool has_made_a_call(const struct member *member) {
    return member->status && member->status->last_call.signature.sequence;
}

#define FOR_EACH_MEMBER(each, comm)                                                                                    \
    for (struct member * (each) = (comm)->members; (each) < (comm)->members + (comm)->nranks; (each)++)

#endif
