#include "core/transport/plugin/network.h"

#include "core/topo/cpus.h"
#include "core/transport/plugin/logger.h"
#include "core/util/system.h"
#include "plugins/common/handshake.h"
#include "plugins/common/host.h"
#include "plugins/net-socket/socket.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local char complaint[TUTTI_MESSAGE_BYTES];
static _Thread_local bool complaint_is_new, holds_warnings;
/* This is set while the thread starts a plugin, whose warnings are then logged as information. */
static _Thread_local const struct tutti_settings *starting_with;

static void log_for_plugin(ncclDebugLogLevel level, const char *text) {
    if (level == NCCL_LOG_WARN) {
        snprintf(complaint, sizeof complaint, "%s", text);
        complaint_is_new = true;
    }
    tutti_log(level == NCCL_LOG_WARN && (starting_with || holds_warnings) ? NCCL_LOG_INFO : level, "%s", text);
}

const char *tutti_network_take_warning(ncclResult_t result) {
    if (!complaint_is_new)
        snprintf(complaint, sizeof complaint, "the plugin returned error %d and gave no reason", (int)result);
    complaint_is_new = false;
    return complaint;
}

void tutti_network_hold_warnings(const struct tutti_network *network, bool holds) {
    if (network->usable_count < 2 || holds == holds_warnings)
        return;
    if (!holds && complaint_is_new)
        tutti_log(NCCL_LOG_WARN, "%s", complaint);
    holds_warnings = holds;
    complaint_is_new = false;
}

void tutti_network_keep_warning(void) {
    holds_warnings = false;
}

static const char *find_setting(const char *name) {
    const struct tutti_assignment *given = starting_with ? tutti_settings_find(starting_with, name) : NULL;
    return given ? given->value : NULL;
}

static bool is_usable(const ncclNetProperties_v12_t *device) {
    return device->netDeviceType == NCCL_NET_DEVICE_HOST && (device->ptrSupport & NCCL_PTR_HOST) &&
           (!device->maxP2pBytes || device->maxP2pBytes >= TUTTI_NET_LONG_PIECE_BYTES);
}

/* The plugin's numbers count if they tell all devices apart. Otherwise a device's place in the list is its rail. */
static void number_rails(struct tutti_network *network) {
    uint32_t given = 0;
    for (const struct tutti_nic *nic = network->nics; nic < network->nics + network->usable_count; nic++)
        given |= nic->rail >= 0 && nic->rail < TUTTI_MAX_NET_DEVICES ? 1u << nic->rail : 0;
    for (int i = 0; i < network->usable_count; i++) {
        if (__builtin_popcount(given) < network->usable_count)
            network->nics[i].rail = i;
        network->rails |= 1u << network->nics[i].rail;
        network->device_on[network->nics[i].rail] = network->usable[i];
    }
}

/* Returns null, or what is wrong. So does tutti_network_start. */
static const char *list_devices(struct tutti_network *network) {
    const char *missing = tutti_plugin_adapt(&network->plugin, true);
    if (missing) {
        snprintf(complaint, sizeof complaint, "after init, the member `%s` of its table is null", missing);
        return complaint;
    }
    network->name = network->plugin.name;
    ncclResult_t result = network->plugin.devices(&network->device_count);
    for (int device = 0; !result && device < network->device_count && network->usable_count < TUTTI_MAX_NET_DEVICES;
         device++) {
        ncclNetProperties_v12_t properties;
        result = tutti_plugin_properties(&network->plugin, device, &properties);
        if (result || !is_usable(&properties))
            continue;
        network->nics[network->usable_count] = (struct tutti_nic){properties.pciPath, properties.railId};
        network->pointer_kinds[network->usable_count] = properties.ptrSupport;
        if (!network->usable_count || properties.speed < network->megabits_per_second)
            network->megabits_per_second = properties.speed > 0 ? properties.speed : 0;
        network->latency_us = properties.latency > network->latency_us ? properties.latency : network->latency_us;
        network->usable[network->usable_count++] = device;
    }
    number_rails(network);
    if (!result && network->usable_count)
        return NULL;
    if (!result && network->device_count > 0)
        return "the host can drive none of its devices with host memory and 1 MiB messages";
    return result || complaint_is_new ? tutti_network_take_warning(result) : "it found no device";
}

bool tutti_network_is_sockets(const struct tutti_network *network) {
    return strcmp(network->name, tutti_net_socket.name) == 0;
}

void tutti_network_describe(const struct tutti_network *network, const struct tutti_settings *settings,
                            struct tutti_peer_info *info) {
    const float longest_us = 1e6f;
    info->nics.all = network->rails;
    info->nics.megabits_per_second = tutti_network_is_sockets(network) ? 0 : (uint32_t)network->megabits_per_second;
    info->nics.latency_us = (uint32_t)(network->latency_us < longest_us ? network->latency_us + 0.5f : longest_us);
    info->nics.most_devices = (uint16_t)settings->net_devices;
    info->nics.keeps_to_rails = !settings->cross_nic;
    if (network->usable_count > 1)
        info->nics.near[false] = tutti_cpus_near_rails(network->nics, network->usable_count, info);
}

/* The ABI gives a device's name, but not its address. */
static void find_addresses(const struct tutti_settings *settings, struct tutti_network *network) {
    struct tutti_interfaces interfaces;
    if (!tutti_network_is_sockets(network) || (settings->socket_ifname && *settings->socket_ifname != '^') ||
        tutti_plugin_interfaces(&interfaces))
        return;
    for (int i = 0; i < network->usable_count && i < TUTTI_MAX_INTERFACES; i++) {
        ncclNetProperties_v12_t device;
        if (tutti_plugin_properties(&network->plugin, network->usable[i], &device) || !device.name)
            continue;
        for (int j = 0; j < interfaces.count; j++)
            if (strcmp(interfaces.list[j].name, device.name) == 0)
                network->addresses[i] = interfaces.list[j].address;
    }
}

/* A plugin's init may read and write the environment, which other ranks' threads must not be reading. */
static ncclResult_t init(const struct tutti_network_request *request, struct tutti_plugin *plugin) {
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    tutti_plugin_setting_source = find_setting;
    if (plugin->table != &tutti_net_socket)
        tutti_settings_export(request->settings);
    ncclResult_t result = tutti_plugin_init(plugin, request->comm_id, tutti_logger_for(plugin->table, log_for_plugin));
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    return result;
}

const char *tutti_network_start(const struct tutti_network_request *request, const struct tutti_plugin_file *file,
                                struct tutti_network *network) {
    *network = (struct tutti_network){.plugin = file->plugin};
    network->plugin.config.trafficClass = request->traffic_class;
    tutti_append(network->origin, sizeof network->origin, "%s", file->origin);
    starting_with = request->settings;
    complaint_is_new = false;
    ncclResult_t result = init(request, &network->plugin);
    network->started = !result;
    network->misconfigured = result == ncclInvalidArgument || result == ncclInvalidUsage;
    const char *problem = result ? tutti_network_take_warning(result) : list_devices(network);
    if (problem)
        tutti_network_close(network);
    else
        find_addresses(request->settings, network);
    starting_with = NULL;
    complaint_is_new = false;
    return problem;
}

void tutti_network_load(const struct tutti_network_request *request, const char *item, bool own_only,
                        struct tutti_plugin_file *file) {
    if (item) {
        tutti_lock(TUTTI_LOCK_ENVIRONMENT); /* for its constructors */
        (own_only ? tutti_plugin_file_load_own : tutti_plugin_file_load)(item, request->settings->net_abi, file);
        tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    } else {
        *file = (struct tutti_plugin_file){.plugin = {.version = TUTTI_NEWEST_ABI,
                                                      .table = &tutti_net_socket,
                                                      .close_ends_requests = true,
                                                      .find_socket = tutti_net_find_socket},
                                           .exists = true,
                                           .origin = "built in"};
        tutti_plugin_adapt(&file->plugin, false);
    }
}

ncclResult_t tutti_network_try(const struct tutti_network_request *request, const char *item,
                               struct tutti_network *network, char reason[TUTTI_MESSAGE_BYTES]) {
    struct tutti_plugin_file file;
    tutti_network_load(request, item, false, &file);
    const char *problem = file.plugin.table ? tutti_network_start(request, &file, network) : file.problem;
    snprintf(reason, TUTTI_MESSAGE_BYTES, "%s", problem ? problem : "");
    return problem ? ncclSystemError : ncclSuccess;
}

void tutti_network_close(struct tutti_network *network) {
    if (!network->started)
        return;
    network->started = false;
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    tutti_plugin_finalize(&network->plugin);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
}

/* Sites raise NCCL_IB_TIMEOUT to ride out flaps, which the default must not undo. With several devices, the default
 * also leaves a vendor's plugin the time to report a failed one. */
int tutti_network_host_timeout(const struct tutti_network *network, const struct tutti_settings *settings) {
    enum { LONGEST = 3600 };
    if (tutti_settings_find(settings, "TUTTI_HOST_TIMEOUT") || strcmp(network->name, "Socket") == 0)
        return settings->host_timeout;
    bool applies = tutti_settings_find(settings, "NCCL_IB_TIMEOUT") || strcmp(network->name, "IB") == 0 ||
                   network->usable_count > 1;
    int exponent = applies ? settings->ib_timeout : 1, tries = 1 + settings->ib_retry_count;
    int64_t outage = exponent == 0 ? LONGEST : (4096LL << exponent) * tries / TUTTI_SECOND;
    return (int)tutti_max((size_t)settings->host_timeout, tutti_min((size_t)outage * 5 / 4, LONGEST));
}
