#include "plugins/net-ib/pacing.h"

#include "plugins/common/clock.h"

#include <string.h>

/* A peer that may be healthy gets its turn first. Both pauses are shorter than the 5 s of a probe. */
enum { PAUSE_FOR_ALL = 3, PAUSE_FOR_SILENT = 4 };

static union ibv_gid *find_silent(struct ib_pacing *pacing, const union ibv_gid *peer) {
    for (union ibv_gid *gid = pacing->silent; gid < pacing->silent + IB_SILENT_PEERS; gid++)
        if (memcmp(gid->raw, peer->raw, sizeof gid->raw) == 0)
            return gid;
    return NULL;
}

bool ib_pacing_allows(struct ib_pacing *pacing, const union ibv_gid *peer) {
    pthread_mutex_lock(&pacing->lock);
    int pause = find_silent(pacing, peer) ? PAUSE_FOR_SILENT : pacing->failures_in_a_row > 1 ? PAUSE_FOR_ALL : 0;
    bool allows = tutti_plugin_now_ms() >= pacing->failed_ms + pause * pacing->blocked_ms;
    pthread_mutex_unlock(&pacing->lock);
    return allows;
}

void ib_pacing_record(struct ib_pacing *pacing, const union ibv_gid *peer, bool was_silent, double began_ms) {
    pthread_mutex_lock(&pacing->lock);
    union ibv_gid *known = find_silent(pacing, peer);
    if (was_silent) {
        pacing->failed_ms = tutti_plugin_now_ms();
        pacing->blocked_ms = pacing->failed_ms - began_ms;
    }
    if (was_silent && !known) {
        pacing->silent[pacing->next_silent++ % IB_SILENT_PEERS] = *peer;
        pacing->failures_in_a_row++;
    } else if (!was_silent) {
        pacing->failures_in_a_row = 0;
        if (known)
            *known = (union ibv_gid){0};
    }
    pthread_mutex_unlock(&pacing->lock);
}
