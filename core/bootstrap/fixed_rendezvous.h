/* Rendezvous at a HOST:PORT that all ranks are told or can work out, so that no id has to be passed around. */
#ifndef TUTTI_BOOTSTRAP_FIXED_RENDEZVOUS_H
#define TUTTI_BOOTSTRAP_FIXED_RENDEZVOUS_H

#include "core/bootstrap/unique_id.h"

/* Resolves HOST:PORT, which came from `variable`. A name that is not known yet, as a pod's is until it runs, is
 * waited for unless `must_exist`. */
ncclResult_t tutti_rendezvous_resolve(const struct tutti_settings *settings, const char *place, const char *variable,
                                      bool must_exist, struct tutti_address *address);
/* Also fills in the rest of a rendezvous there, but for its job. The secret comes from TUTTI_JOB_KEY and the salt. */
ncclResult_t tutti_rendezvous_fix(const struct tutti_settings *settings, enum tutti_origin origin, const char *place,
                                  uint64_t salt, struct tutti_rendezvous *rendezvous);
/* Starts the rendezvous's root on this host, and leaves in `rendezvous` the address at which this process reaches it.
 */
ncclResult_t tutti_rendezvous_host(const struct tutti_settings *settings, struct tutti_rendezvous *rendezvous,
                                   struct tutti_root **root);
/* For messages: the variables that gave the place. */
const char *tutti_origin_variables(enum tutti_origin origin);

#endif
