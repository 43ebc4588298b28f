#include "tests/support/job.h"

#include "core/comm/comm.h"

#include <unistd.h>

void await_departure(ncclComm_t comm, int rank) {
    while (!tutti_peers_get(&comm->peers, rank)->has_left)
        usleep(1000);
}
