/* A rendezvous root: a thread that gathers every rank's peer info, and hands the peer infos back.
 *
 * It hangs each rank, as it arrives, into a tree of those that came before, and holds only the top few connections.
 * The peer infos flows down that tree, and until then the tree carries the news of any death. */
#ifndef TUTTI_BOOTSTRAP_ROOT_H
#define TUTTI_BOOTSTRAP_ROOT_H

#include "core/bootstrap/protocol.h"

struct tutti_root;

/* A port of 0 in contact is replaced. A lasting root serves one communicator after another; any other serves one. */
ncclResult_t tutti_root_start(struct tutti_contact *contact, bool lasting, struct tutti_root **started);
/* The same for one communicator, where ranks of another job may come. They are told so, and the rest go on. */
ncclResult_t tutti_root_start_for_job(struct tutti_contact *contact, const struct tutti_job_id *job,
                                      struct tutti_root **started);
/* Ends and frees it. Null is ignored. */
void tutti_root_stop(struct tutti_root *root);
/* Instead: leaves it to free itself when it has served. */
void tutti_root_release(struct tutti_root *root);
/* For a launcher: this rank has exited, so any rendezvous that lacks it must fail. */
void tutti_root_rank_exited(struct tutti_root *root, int rank);

/* With several roots, each gathers consecutive ranks. */
static inline int tutti_root_of(int rank, int nranks, int root_count) {
    return (int)((int64_t)rank * root_count / nranks);
}

#endif
