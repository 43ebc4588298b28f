/* A rendezvous at a fixed HOST:PORT, as with NCCL_COMM_ID or MASTER_ADDR. Every rank is told the address or can work it
 * out, so no unique id has to be passed around. */
#ifndef TUTTI_BOOTSTRAP_FIXED_RENDEZVOUS_H
#define TUTTI_BOOTSTRAP_FIXED_RENDEZVOUS_H

#include "core/bootstrap/unique_id.h"

/* Resolves HOST:PORT, which came from `variable`. Unless `must_exist` is set, it waits for a name that DNS does not
 * know yet, such as that of a pod that is still starting. */
ncclResult_t tutti_rendezvous_resolve(const struct tutti_settings *settings, const char *host_port,
                                      const char *variable, bool must_exist, struct tutti_address *address);
/* Resolves HOST:PORT, and fills in all of the rendezvous but its job. The secret is from TUTTI_JOB_KEY and the salt. */
ncclResult_t tutti_rendezvous_fix(const struct tutti_settings *settings, enum tutti_origin origin,
                                  const char *host_port, uint64_t salt, struct tutti_rendezvous *rendezvous);
/* Starts the root on this host, and stores in `rendezvous` the address at which this process reaches it. */
ncclResult_t tutti_rendezvous_host(const struct tutti_settings *settings, struct tutti_rendezvous *rendezvous,
                                   struct tutti_root **root);
/* For each origin, this names the variables that gave the address, for use in messages. */
extern const char *const tutti_origin_variables[TUTTI_ORIGIN_COUNT];

#endif
