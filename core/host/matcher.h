/* The matcher pairs receives with messages by source and tag. The executor owns it, from the first call that needs it.
 *
 * Messages with tag 0 are plain ones, and stay on their connection until a plain receive takes them. For a receive from
 * any source, the matcher only finds a peer whose next message no earlier receive will take, and the scheduler does the
 * rest (tutti_backend.last_held). Other tags go over tagged links (tagged_link.h). */
#ifndef TUTTI_HOST_MATCHER_H
#define TUTTI_HOST_MATCHER_H

#include "core/host/executor.h"

/* These are the host back end's functions for a message that is held, or that has a tag and another rank as its peer.
 * Messages must start in the order of their calls. After a failure, the matcher may only be freed. */
enum tutti_progress tutti_matcher_start(struct tutti_operation *message);
enum tutti_progress tutti_matcher_advance(struct tutti_operation *message);
void tutti_matcher_list_waits(const struct tutti_operation *message, struct tutti_waits *waits);
void tutti_matcher_list_wakers(const struct tutti_operation *message, struct tutti_wakers *wakers);

/* It may be null. */
void tutti_matcher_free(struct tutti_matcher *matcher);

#endif
