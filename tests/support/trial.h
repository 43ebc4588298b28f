/* One collective on seeded data, checked bit for bit against the scalar reference. Every rank passes the same form.
 * A thread that has entered a GPU makes the call there. */
#ifndef TUTTI_TESTS_TRIAL_H
#define TUTTI_TESTS_TRIAL_H

#include "core/util/terms.h"

struct trial_form {
    enum tutti_collective collective; /* up to TUTTI_ALL_TO_ALL */
    ncclDataType_t type;
    int op; /* up to TUTTI_PRE_MUL_SUM */
    size_t count;
    int root;
    uint64_t in_place, mapped; /* a bit per rank. On a GPU, the second means registered. */
    bool bias;
    bool exact; /* values that reduce to the same bits in any order */
    bool fnuz;
    uint64_t seed;
    uint64_t at_next_block; /* a bit per rank: in place, it uses the next rank's block and not its own */
    uint64_t as_bytes;      /* a bit per rank: it gives uint8 to a call that only moves data */
    const ncclCollConfig_t *config;
};

/* Makes the call. In a group, end that before trial_finish, which checks and frees. */
struct trial *trial_start(const struct trial_form *form, ncclComm_t comm);
void trial_finish(struct trial *trial);
/* Gives the error of a call that fails. One that does not must be right. */
ncclResult_t try_trial(const struct trial_form *form, ncclComm_t comm);
void run_trial(const struct trial_form *form, ncclComm_t comm);

/* Any collective, of up to about `largest` bytes per block. Sizes are often near one at which the library changes its
 * ways. */
struct trial_form draw_trial(uint64_t *state, int nranks, size_t largest);
/* Draws and runs some. The values are exact if the order of a reduction may be other than the ranks'. */
void run_random_trials(ncclComm_t comm, int trials, size_t largest);

bool is_in_rank_order(const char *algorithm);
/* For a job's `before`: ranks 0 and 1 share a pretended host, and so on. */
struct rank;
void enter_node_of_two(struct rank *self);

#endif
