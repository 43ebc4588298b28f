/* What an ncclUniqueId holds, and the addresses on which roots and ranks listen. */
#ifndef TUTTI_BOOTSTRAP_UNIQUE_ID_H
#define TUTTI_BOOTSTRAP_UNIQUE_ID_H

#include "core/bootstrap/root.h"
#include "core/util/settings.h"

/* Unless its root made the id, that may not be listening yet, and ranks wait for it. Under NCCL_COMM_ID, rank 0 starts
 * it as it joins. */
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
    uint64_t comm_id;        /* what a grow has settled on; or 0 */
    struct tutti_job_id job;
};

enum { TUTTI_ID_TEXT_BYTES = 2 * NCCL_UNIQUE_ID_BYTES + 1 };

ncclUniqueId tutti_id_pack(const struct tutti_rendezvous *rendezvous);
/* Gives the root, with no need of the settings. Returns false for an id that Tutti did not make. */
bool tutti_id_peek(const ncclUniqueId *id, struct tutti_contact *root);
/* Where NCCL_COMM_ID is set, an id that Tutti did not make stands for it. */
ncclResult_t tutti_id_unpack(const ncclUniqueId *id, const struct tutti_settings *settings,
                             struct tutti_rendezvous *rendezvous);
/* From TUTTI_JOB_KEY, for a rendezvous whose id is not passed around. */
struct tutti_secret tutti_secret_from_key(const struct tutti_settings *settings, uint64_t salt);
/* Starts a root for one communicator, at a new contact. */
ncclResult_t tutti_rendezvous_create(const struct tutti_settings *settings, const struct tutti_job_id *job,
                                     struct tutti_rendezvous *rendezvous);
/* What ncclGetUniqueId gives. */
ncclResult_t tutti_id_create(const struct tutti_settings *settings, ncclUniqueId *id);
void tutti_id_to_text(const ncclUniqueId *id, char text[TUTTI_ID_TEXT_BYTES]);
bool tutti_id_from_text(const char *text, ncclUniqueId *id);

/* Makes a contact with a new secret and port 0. Its address is on the interface that the settings name; or else the
 * one that leads to `towards`, if that is not null; or else the best there is. */
ncclResult_t tutti_contact_create(const struct tutti_settings *settings, const struct tutti_address *towards,
                                  struct tutti_contact *contact);
/* The same at a given address. */
ncclResult_t tutti_contact_beside(const struct tutti_address *address, struct tutti_contact *contact);
/* Starts a root for ranks that are all on this host. */
ncclResult_t tutti_rendezvous_host_locally(const struct tutti_settings *settings, bool lasting,
                                           struct tutti_rendezvous *rendezvous, struct tutti_root **root);

#endif
