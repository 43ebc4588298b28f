/* The wait-for graph of a survey, and what it shows. Its vertices are the ranks, and after them the calls that are
 * blocked. An edge leads from a rank to each call that it is in, and from a call to each rank that it waits for. So the
 * ranks that are in one collective count as one, whatever way its algorithm passes the wait along.
 *
 * Lists hold indices of ranks in the survey, or of calls, and are sorted unless they are a cycle. */
#ifndef TUTTI_COMMAND_STATUS_GRAPH_H
#define TUTTI_COMMAND_STATUS_GRAPH_H

#include "tools/tutti/status_survey.h"

/* A collective with all the ranks that are blocked in it, or one rank's messages. */
struct blocked_call {
    const struct comm *comm;
    const char *function;          /* of an init or a recovery; or null */
    struct tutti_call_entry entry; /* of any other call */
    bool is_queued;                /* in a host queue or on a GPU, so the program may be doing something else */
    bool has_both_directions;
    bool is_any_source;          /* any one of the ranks that it waits for would end it */
    const struct member *member; /* of the first waiter */
    int64_t longest_wait;
    struct list waiters, awaited;
    struct list absent; /* from an init, by their numbers in the communicator */
};

/* Ranks that wait for nobody, and are alike in what they have done. They are waited for, or do not answer. */
struct culprits {
    struct list ranks, held_up;
    const struct blocked_call *call; /* the largest that waits for them, or null */
    const struct member *member;     /* the first rank's, in that call's communicator; or null */
    enum presence presence;
};

struct deadlock {
    struct list cycle, held_up;
};

/* The ranks whose communicators have failed with one message. */
struct failure {
    const char *message;
    struct list ranks;
};

struct diagnosis {
    const struct survey *survey;
    struct blocked_call *calls;
    struct culprits *culprits; /* those that hold up the most come first */
    struct deadlock *deadlocks;
    struct failure *failures;
    size_t calls_count, calls_capacity, culprits_count, culprits_capacity;
    size_t deadlocks_count, deadlocks_capacity, failures_count, failures_capacity;
};

/* The diagnosis is good until the survey's next round. */
struct diagnosis diagnose(const struct survey *survey);
void diagnosis_free(struct diagnosis *diagnosis);

/* ---- status_calls.c ---- */

void list_blocked_calls(struct diagnosis *diagnosis, const struct comm *comm);
/* Returns the wait of a call's first waiter that concerns a rank, since its messages differ. */
struct tutti_call_entry find_wait_for(const struct blocked_call *call, const struct member *member);
/* Returns true if the member has answered, and has yet to make that collective call. */
bool has_yet_to_call(const struct member *member, const struct blocked_call *call);

/* ---- status_lateness.c. A sample is two rounds of the survey, one straight after the other. ---- */

void begin_sample(const struct survey *survey);
void end_sample(const struct diagnosis *diagnosis);

/* ---- status_text.c and status_json.c. `samples` is 0 without --watch. ---- */

void print_text(const struct diagnosis *diagnosis, int samples);
void print_json(const struct diagnosis *diagnosis, int samples);

/* ---- status_words.c has what those two share. ---- */

/* Gives "'world'", "split 1 (color 0)" or "communicator 2". */
struct tutti_title name_comm(const struct comm *comm);
/* Returns the call with its root's number in the job. */
struct tutti_signature in_job_terms(const struct comm *comm, struct tutti_signature call);
/* Returns the last call that a member has made. If it does not answer, that is the last that its peers know it to have
 * made. The call is numbered 0 if there is none. */
struct tutti_call_entry find_last_call(const struct member *member);
/* Returns null if it is not known. */
const char *describe_main_thread(const struct process *process);

#endif
