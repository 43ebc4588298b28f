/* The bootstrap root: a thread that gathers every rank's peer info, and broadcasts the whole array back.
 *
 * The root adds each rank, as it arrives, to a tree of the earlier ranks, and keeps connections only to the top few.
 * The peer infos travel down that tree, and until then the tree carries the news of any rank's death. Whoever starts a
 * root must either stop it or release it. */
#ifndef TUTTI_BOOTSTRAP_ROOT_H
#define TUTTI_BOOTSTRAP_ROOT_H

#include "core/bootstrap/observer.h"

struct tutti_root;

/* Starts a root, and fills in the contact's port if it is 0. Only a lasting root serves more than one communicator. */
ncclResult_t tutti_root_start(struct tutti_contact *contact, bool lasting, struct tutti_root **started);
/* Starts a root for one communicator of one job. It turns other jobs' ranks away, which does not disturb the rest. */
ncclResult_t tutti_root_start_for_job(struct tutti_contact *contact, const struct tutti_job_id *job,
                                      struct tutti_root **started);
/* Says who a child's first ranks will be: the ranks of the parent that `members` marks, or all if that is null. The
 * root can then name those that have not come. Call it once, before any rank is told of the root. */
void tutti_root_expect(struct tutti_root *root, const struct tutti_peer_info *parent, int nranks, const bool *members);
/* Stops the root and frees it. Null is ignored. */
void tutti_root_stop(struct tutti_root *root);
/* Detaches the root, which frees itself once it has served its communicator. */
void tutti_root_release(struct tutti_root *root);
/* A launcher calls this when a rank has exited, so that any rendezvous that needs the rank fails. */
void tutti_root_rank_exited(struct tutti_root *root, int rank);

#endif
