/* Paths over a plugin's connection.
 *
 * A transfer's first message is a header, with the data if that is small. Larger data follows in bare pieces. They go
 * through buffers of the path's own, unless the plugin can use the program's at no cost. */
#ifndef TUTTI_LINK_NET_PATH_H
#define TUTTI_LINK_NET_PATH_H

#include "core/boot/wire.h"
#include "core/link/path.h"
#include "core/link/registry.h"

/* Takes over the connection. `secret` is the receiver's, which every header shows. Null, with the cause in *problem,
 * on failure. */
struct tutti_path *tutti_net_path_open(struct tutti_registry *registry, void *connection, bool sends,
                                       const struct tutti_secret *secret, const char **problem);

#endif
