/* Paces a device's tries to connect a queue pair. On RoCE, the kernel waits in such a try for the neighbour lookup, for
 * a second if the path is dead, and the library makes all of its connections on one thread.
 *
 * So a failed try is followed by a pause, of a few times its own length, for the peers that have not answered. Once two
 * new peers in a row have been silent, the fault may be at this end, and the pause holds for all peers. Any thread may
 * call. */
#ifndef TUTTI_NET_IB_PACING_H
#define TUTTI_NET_IB_PACING_H

#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdbool.h>

enum { IB_SILENT_PEERS = 64 };

struct ib_pacing {
    pthread_mutex_t lock;
    union ibv_gid silent[IB_SILENT_PEERS]; /* the latest whose tries failed; zeros where there is none */
    unsigned next_silent, failures_in_a_row;
    double failed_ms, blocked_ms; /* when the last failed try ended, and how long it took */
};

bool ib_pacing_allows(struct ib_pacing *pacing, const union ibv_gid *peer);
void ib_pacing_record(struct ib_pacing *pacing, const union ibv_gid *peer, bool was_silent, double began_ms);

#endif
