/* The last step of a shrink or a grow. A death can end the join on some ranks after others have finished it, so all old
 * ranks agree whether they go on in the new communicator. */
#ifndef TUTTI_COMM_COMMIT_H
#define TUTTI_COMM_COMMIT_H

#include "core/comm/comm.h"

struct tutti_commit {
    struct tutti_commit *next;
    const char *function;
    ncclComm_t parent, child;
    const bool *members;               /* by the parent's ranks */
    const struct tutti_secret *secret; /* of the join's root, once that is known */
    bool allows_minority;

    /* Its own. */
    pthread_t thread;
    bool has_thread;
    ncclResult_t result;
    char reason[TUTTI_MESSAGE_BYTES];
};

/* `result` is that of the joins. Gives the first failure. */
ncclResult_t tutti_commits_run(struct tutti_commit *commits, ncclResult_t result);

#endif
