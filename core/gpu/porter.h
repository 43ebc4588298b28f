/* The porter thread maps and unmaps peers' registered buffers, and in the end frees the communicator's holdings.
 *
 * Unmapping and freeing wait for every kernel on the device, and one of those may be stuck in another communicator. And
 * memory that a peer has mapped is freed only when the peer has unmapped it. So nothing waits long for the porter,
 * which can outlive its communicator. */
#ifndef TUTTI_GPU_PORTER_H
#define TUTTI_GPU_PORTER_H

#include "core/gpu/loans.h"

/* On success it owns the holdings. */
ncclResult_t tutti_porter_start(struct tutti_mesh *mesh, struct tutti_holdings *holdings,
                                struct tutti_porter **started);
/* An offer or a recall. */
void tutti_porter_add(struct tutti_porter *porter, int from, const struct tutti_loan_note *note);
/* It touches the mesh no more. */
void tutti_porter_silence(struct tutti_porter *porter);
void tutti_porter_dismiss(struct tutti_porter *porter);

#endif
