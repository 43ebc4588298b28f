/* Recovery works as in ULFM. The survivors agree on the failed ranks, and shrink or grow a communicator that may have
 * failed into a new one. One rank starts a bootstrap root and puts the root's address into the KVS, where the others
 * get it. All callers keep the old communicator open. */
#ifndef TUTTI_RAS_RECOVERY_H
#define TUTTI_RAS_RECOVERY_H

#include "core/comm/child.h"

struct tutti_recovery {
    atomic_int successor;         /* a rank that has recovered without this one, or TUTTI_NO_RANK */
    uint32_t growths, agreements; /* made so far, which is the same on all ranks */
    /* Excluded ranks do not know of a shrink, so shrinks are counted per peer and per list of excluded ranks. */
    uint32_t *shrinks_with, *shrink_terms;
    size_t shrink_count, shrink_capacity;
    struct tutti_verdict *verdict; /* of an agreement that has not been settled, for the next try; or null */
    int verdict_leader;
    struct tutti_root *invitation_root; /* for the next grow; or null */
    struct tutti_rendezvous invitation;
};

extern const struct tutti_service tutti_recovery_service;

/* Does what tuttiCommGetFailedRanks does. */
ncclResult_t tutti_agree_on_failed_ranks(ncclComm_t comm, int *ranks, int *count);
/* These two create *child. `flags` are ncclCommShrink's. `id` is null on the old ranks that were given none. */
ncclResult_t tutti_shrink_add(struct tutti_group *group, ncclComm_t parent, const bool *excluded, int flags,
                              const struct tutti_options *options, ncclComm_t *child);
ncclResult_t tutti_grow_add(struct tutti_group *group, ncclComm_t parent, int nranks, const ncclUniqueId *id,
                            const struct tutti_options *options, ncclComm_t *child);
/* Starts the root for the next grow, unless it is running, and gives the id for the new ranks. */
ncclResult_t tutti_grow_invite(ncclComm_t parent, ncclUniqueId *id);

/* Commits a shrink or a grow (commit.c). A death can end the join on some ranks after others have finished it, so all
 * old ranks agree on whether they go on in the child. `result` is the result of this rank's join. */
ncclResult_t tutti_commit(struct tutti_child *child, ncclResult_t result);

#endif
