#include "core/comm/options.h"

#include "core/util/log.h"
#include "core/util/terms.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AT(field) offsetof(ncclConfig_t, field)

/* A struct's size includes padding, which is where later versions put new fields. Tutti's own header has NCCL 2.32's
 * fields under RCCL's version 2.30.4, so from there on the size decides. */
static size_t bytes_in_use(const ncclConfig_t *given) {
    const unsigned version = given->version;
    const bool ends_in_padding = version < NCCL_VERSION(2, 30, 5) && given->size <= AT(launchOrderImplicit);
    return tutti_min(given->size, version < NCCL_VERSION(2, 14, 0)   ? AT(blocking)
                                  : version < NCCL_VERSION(2, 17, 0) ? AT(cgaClusterSize)
                                  : version < NCCL_VERSION(2, 18, 0) ? AT(splitShare)
                                  : version < NCCL_VERSION(2, 25, 0) ? AT(trafficClass)
                                  : version < NCCL_VERSION(2, 27, 0) ? AT(commName)
                                  : version < NCCL_VERSION(2, 28, 0) ? AT(nChannelsPerNetPeer)
                                  : version < NCCL_VERSION(2, 29, 0) ? AT(graphUsageMode)
                                  : version < NCCL_VERSION(2, 30, 0) ? AT(maxP2pPeers)
                                  : ends_in_padding                  ? AT(graphStreamOrdering)
                                                                     : sizeof(ncclConfig_t));
}

static ncclResult_t check_fields(const ncclConfig_t *config) {
#define FIELD(name, least, most)                                                                                       \
    { #name, config->name, least, most }
    const struct {
        const char *name;
        int value, least, most;
    } fields[] = {FIELD(blocking, 0, 1),
                  FIELD(cgaClusterSize, 0, INT_MAX),
                  FIELD(minCTAs, 1, INT_MAX),
                  FIELD(maxCTAs, 1, INT_MAX),
                  FIELD(splitShare, 0, 1),
                  FIELD(collnetEnable, 0, 1),
                  FIELD(CTAPolicy, 0, INT_MAX),
                  FIELD(shrinkShare, 0, 1),
                  FIELD(nvlsCTAs, 1, INT_MAX),
                  FIELD(nChannelsPerNetPeer, 1, INT_MAX),
                  FIELD(nvlinkCentricSched, 0, 1),
                  FIELD(graphUsageMode, 0, 2),
                  FIELD(numRmaCtx, 0, INT_MAX),
                  FIELD(maxP2pPeers, 1, INT_MAX),
                  FIELD(graphStreamOrdering, 0, 1),
                  FIELD(launchOrderImplicit, 0, 1),
                  FIELD(numRmaSig, 0, INT_MAX),
                  FIELD(rmaEagerInit, 0, 1),
                  FIELD(hostCftMode, 0, ncclHostCftFallback),
                  FIELD(nvlsHostMode, 0, INT_MAX)};
    for (size_t i = 0; i < TUTTI_LENGTH(fields); i++) {
        int value = fields[i].value;
        if (value == NCCL_CONFIG_UNDEF_INT || (value >= fields[i].least && value <= fields[i].most))
            continue;
        if (fields[i].most == 1 || fields[i].most == INT_MAX)
            return TUTTI_FAIL(ncclInvalidArgument, "the config's %s is %d, but must be %d or %s", fields[i].name, value,
                              fields[i].least, fields[i].most == 1 ? "1" : "more");
        return TUTTI_FAIL(ncclInvalidArgument, "the config's %s is %d, but must be from %d to %d", fields[i].name,
                          value, fields[i].least, fields[i].most);
    }
    if (config->maxCTAs != NCCL_CONFIG_UNDEF_INT && config->minCTAs > config->maxCTAs)
        return TUTTI_FAIL(ncclInvalidArgument, "the config's minCTAs, %d, is above its maxCTAs, %d", config->minCTAs,
                          config->maxCTAs);
    return ncclSuccess;
}

static int given_or(int value, int otherwise) {
    return value == NCCL_CONFIG_UNDEF_INT ? otherwise : value;
}

ncclResult_t tutti_options_read(const ncclConfig_t *given, struct tutti_options *options) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (!given)
        return ncclSuccess;
    if (given->magic != config.magic)
        return TUTTI_FAIL(ncclInvalidArgument, "the config was not initialised with NCCL_CONFIG_INITIALIZER");
    memcpy(&config, given, bytes_in_use(given));
    ncclResult_t result = check_fields(&config);
    if (result)
        return result;
    options->blocking = config.blocking != 0;
    options->traffic_class = given_or(config.trafficClass, NCCL_NET_TRAFFIC_CLASS_UNDEF);
    options->max_ctas = given_or(config.maxCTAs, 0);
    options->forgoes_graph_mixing = config.graphUsageMode == 0 || config.graphUsageMode == 1;
    options->rma_contexts = config.numRmaCtx > 0 ? config.numRmaCtx : 1;
    options->rma_signals = config.numRmaSig > 0 ? config.numRmaSig : 1;
    snprintf(options->net_name, sizeof options->net_name, "%s", config.netName ? config.netName : "");
    snprintf(options->comm_name, sizeof options->comm_name, "%s", config.commName ? config.commName : "");
    return ncclSuccess;
}

ncclResult_t tutti_options_read_own(const tuttiOptions_t *given, struct tutti_options *options) {
    if (!given)
        return ncclSuccess;
    const int blocking = given->size >= sizeof *given ? given->blocking : 0;
    if (given->size < offsetof(tuttiOptions_t, blocking) || given->timeout < -1 || (unsigned)given->hostOnly > 1 ||
        (unsigned)blocking > 1)
        return TUTTI_FAIL(ncclInvalidArgument, "the options must start from TUTTI_OPTIONS_INITIALIZER, and have a "
                                               "timeout of -1 or more, and a hostOnly and a blocking of 0 or 1");
    options->always_blocks = blocking;
    options->timeout = given->timeout;
    options->host_only = given->hostOnly;
    return ncclSuccess;
}

void tutti_options_override(const struct tutti_options *options, struct tutti_settings *settings) {
    if (options->timeout >= 0)
        settings->timeout = options->timeout;
    if (options->always_blocks)
        settings->blocking = 1;
    if (options->host_only)
        settings->gpu = TUTTI_GPU_NONE;
    if (options->forgoes_graph_mixing && !getenv("NCCL_GRAPH_MIXING_SUPPORT"))
        settings->graph_mixing = false;
}
