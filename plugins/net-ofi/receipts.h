/* A failover repeats only the sends that have not ended, so a send must not end while its receive still needs the link.
 * ofi_rxm breaks that rule: the receiver of a large message ends the send with a notice, and ends its own receive only
 * once that notice has been acknowledged. So there, a large send also waits for a receipt, which is the number of the
 * connection's receives that have ended. */
#ifndef TUTTI_NET_OFI_RECEIPTS_H
#define TUTTI_NET_OFI_RECEIPTS_H

#include "plugins/net-ofi/connection.h"

/* Returns the size from which the provider's sends need receipts, or 0 if none does. */
uint16_t ofi_receipts_wanted_from(const struct fi_info *info);

/* The caller of the rest holds the endpoint's lock. The first is told that a data receive has ended. */
void ofi_receipts_note(const struct ofi_request *receive);
void ofi_receipts_send_due(struct ofi_endpoint *endpoint);
/* A closed receiver owes none. */
void ofi_receipts_drop(struct ofi_connection *connection);
/* Tells, for a request that has ended, whether the receipt that it needs has been sent, or has come. */
ncclResult_t ofi_receipts_test(const struct ofi_request *request, int *done);

#endif
