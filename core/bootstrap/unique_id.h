/* Creates, packs and unpacks the ncclUniqueId, which holds the address and the secret of a bootstrap root. This module
 * also chooses the addresses on which roots and ranks listen. */
#ifndef TUTTI_BOOTSTRAP_UNIQUE_ID_H
#define TUTTI_BOOTSTRAP_UNIQUE_ID_H

#include "core/bootstrap/root.h"
#include "core/util/settings.h"

/* The origin says where the root's address came from. Except with TUTTI_FROM_ROOT, the root may not be listening yet,
 * and ranks wait for it. Under NCCL_COMM_ID, rank 0 starts the root as it joins. */
enum tutti_origin {
    TUTTI_FROM_ROOT,
    TUTTI_FROM_COMM_ID,
    TUTTI_FROM_MASTER_ADDR,
    TUTTI_FROM_SLURM,
    TUTTI_FROM_PALS,
    TUTTI_ORIGIN_COUNT
};

struct tutti_rendezvous {
    struct tutti_contact root;
    enum tutti_origin origin;
    bool listens_everywhere; /* other hosts may know the root by another address */
    uint64_t comm_id;        /* the id that a grow has chosen for the new communicator; or 0 */
    struct tutti_job_id job;
};

enum { TUTTI_ID_TEXT_BYTES = 2 * NCCL_UNIQUE_ID_BYTES + 1 };

ncclUniqueId tutti_id_pack(const struct tutti_rendezvous *rendezvous);
/* Reads the root's contact without needing the settings. Returns false for an id that Tutti did not make. */
bool tutti_id_peek(const ncclUniqueId *id, struct tutti_contact *root);
/* If Tutti did not make the id and NCCL_COMM_ID is set, this returns the rendezvous at NCCL_COMM_ID. */
ncclResult_t tutti_id_unpack(const ncclUniqueId *id, const struct tutti_settings *settings,
                             struct tutti_rendezvous *rendezvous);
/* Derives a secret from TUTTI_JOB_KEY, for a rendezvous whose id is not passed around. */
struct tutti_secret tutti_secret_from_key(const struct tutti_settings *settings, uint64_t salt);
/* Starts a root for one communicator, at a new contact. */
ncclResult_t tutti_rendezvous_create(const struct tutti_settings *settings, const struct tutti_job_id *job,
                                     struct tutti_rendezvous *rendezvous);
/* Makes the id that ncclGetUniqueId returns. */
ncclResult_t tutti_id_create(const struct tutti_settings *settings, ncclUniqueId *id);
void tutti_id_to_text(const ncclUniqueId *id, char text[TUTTI_ID_TEXT_BYTES]);
bool tutti_id_from_text(const char *text, ncclUniqueId *id);

/* Makes a contact with a new secret and port 0. Its address is on the interface that the settings name. If they name
 * none, it is on the interface that leads to `towards`, or if that is null, on the best interface. */
ncclResult_t tutti_contact_create(const struct tutti_settings *settings, const struct tutti_address *towards,
                                  struct tutti_contact *contact);
/* Makes a contact with a new secret and port 0 at the given IP address. */
ncclResult_t tutti_contact_beside(const struct tutti_address *address, struct tutti_contact *contact);
/* Starts a root for ranks that are all on this host. */
ncclResult_t tutti_rendezvous_host_locally(const struct tutti_settings *settings, bool lasting,
                                           struct tutti_rendezvous *rendezvous, struct tutti_root **root);

#endif
