/* Runs a function on every rank of a job, in forked processes or in the threads of one. Assertions work there. */
#ifndef TUTTI_TESTS_JOB_H
#define TUTTI_TESTS_JOB_H

#include "tests/support/harness.h"

#include <tutti.h>

struct rank {
    int rank, nranks;
    ncclComm_t comm; /* destroyed after the body, unless that sets it to null */
    ncclUniqueId id;
    const void *argument;
    struct board *board;
};

struct job {
    int nranks;
    void (*body)(struct rank *);
    void (*before)(struct rank *); /* may be null. It runs before the id is made. */
    const void *argument;
    bool threads;
    bool joins_by_itself; /* the body gets an id, and no communicator */
    bool makes_no_id;     /* not even that */
};

/* Fails the test as soon as a rank does. Gives what the ranks wrote to stderr. */
char *run_job(struct job job);
#define run_ranks(count, ...) run_job((struct job){.nranks = (count), .body = __VA_ARGS__})

/* These work without the library. All ranks call them. */
void meet(struct rank *self);
ncclUniqueId share_id(struct rank *self, int owner, ncclUniqueId id);
ncclUniqueId share_new_id(struct rank *self, int maker);

/* For `before`. Where Yama is on, siblings may not read each other unless they say so. */
void allow_pulls(struct rank *self);

/* Ends this rank's process by SIGKILL, which the job then expects. */
void die(struct rank *self);
void expect_death(struct rank *self);

/* Seconds on the monotonic clock, which all ranks share. */
double seconds_now(void);
/* Runs a job over shared memory, and again over the built-in sockets. */
char *on_both_transports(int nranks, void (*body)(struct rank *), const void *argument);

#define assert_ok(call) check_result(call, ncclSuccess, "", __FILE__, __LINE__)
/* The last error must contain `text`. */
#define assert_error(call, wanted, text) check_result(call, wanted, text, __FILE__, __LINE__)
void check_result(ncclResult_t result, ncclResult_t wanted, const char *text, const char *file, int line);

/* Polls a communicator while it is in `state`, and gives its next one. */
ncclResult_t await_change(ncclComm_t comm, ncclResult_t state);
/* Takes what a call has returned, and gives its result once it is no longer in progress. */
ncclResult_t await_result(ncclComm_t comm, ncclResult_t result);
/* Waits until the communicator has heard that a rank has left. */
void await_departure(ncclComm_t comm, int rank);
/* Checks a small all-reduce. */
void assert_comm_works(ncclComm_t comm);

#endif
