#include "core/ras/ras.h"

/* In this order, the control thread reports a dead rank before it reports a timeout. The on_leave hooks run in reverse,
 * so peers hear of a mismatch before they hear of an abort. */
static ncclResult_t attach(ncclComm_t comm) {
    static const struct tutti_service *const services[] = {
        &tutti_failure_detector_service, &tutti_link_check_service,
        &tutti_watchdog_service,         &tutti_flight_recorder_service,
        &tutti_recovery_service,         &tutti_kvs_service,
        &tutti_status_service,           NULL};
    struct tutti_ras *ras = comm->ras = calloc(1, sizeof *ras);
    if (!ras)
        return TUTTI_OUT_OF_MEMORY("a communicator");
    TAILQ_INIT(&ras->kvs.entries);
    ras->recovery.successor = TUTTI_NO_RANK;
    comm->peers.report_mismatch = tutti_mismatch_report;
    for (size_t i = 0; services[i]; i++)
        tutti_control_add_service(&comm->control, services[i], comm);
    return ncclSuccess;
}

static void close_ras(ncclComm_t comm) {
    struct tutti_ras *ras = comm->ras;
    tutti_root_stop(ras->recovery.invitation_root);
    free(ras->recovery.verdict);
    free(ras->recovery.shrinks_with);
    free(ras->recovery.shrink_terms);
    tutti_kvs_close(&ras->kvs);
    free(ras->watchdog.peers);
    free(ras->link_check.peers);
}

const struct tutti_ras_table tutti_ras = {attach, close_ras, tutti_kvs_all_gather, tutti_kvs_share_root};
