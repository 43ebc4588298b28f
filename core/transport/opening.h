/* The steps by which a channel gets its path. Failures go to the communicator's health. */
#ifndef TUTTI_TRANSPORT_OPENING_H
#define TUTTI_TRANSPORT_OPENING_H

#include "core/transport/links.h"

/* For the thread that runs calls, until channel->path is set. */
enum tutti_progress tutti_channel_open(struct tutti_channel *channel);

/* For the watcher: a TUTTI_LINK_* message. False if it makes no sense. */
bool tutti_links_on_note(struct tutti_links *links, int from, enum tutti_message type,
                         const struct tutti_link_note *note);

#endif
