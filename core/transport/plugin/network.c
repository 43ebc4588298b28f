#include "core/transport/plugin/network.h"

#include "core/topo/cpus.h"
#include "core/util/system.h"
#include "plugins/common/handshake.h"
#include "plugins/common/host.h"
#include "plugins/common/rdma_cards.h"
#include "plugins/net-socket/socket.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/auxv.h>

static _Thread_local char complaint[TUTTI_MESSAGE_BYTES];
static _Thread_local bool complaint_is_new, holds_warnings;
/* This is set while the thread starts a plugin, whose warnings are then logged as information. */
static _Thread_local const struct tutti_settings *starting_with;

TUTTI_PRINTF(5)
static void log_for_plugin(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format,
                           ...) {
    char text[TUTTI_MESSAGE_BYTES];
    TUTTI_FORMAT(text, sizeof text, format);
    if (level == NCCL_LOG_WARN) {
        memcpy(complaint, text, sizeof complaint);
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

/* Returns null, or what is wrong. So does start. */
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
    ncclResult_t result = tutti_plugin_init(plugin, request->comm_id, log_for_plugin);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    return result;
}

static const char *start(const struct tutti_network_request *request, const struct tutti_plugin_file *file,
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

static void load(const struct tutti_network_request *request, const char *item, struct tutti_plugin_file *file) {
    if (item) {
        tutti_lock(TUTTI_LOCK_ENVIRONMENT); /* for its constructors */
        tutti_plugin_file_load(item, request->settings->net_abi, file);
        tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
    } else {
        *file = (struct tutti_plugin_file){
            .plugin = {.version = TUTTI_NEWEST_ABI, .table = &tutti_net_socket, .close_ends_requests = true},
            .exists = true,
            .origin = "built in"};
        tutti_plugin_adapt(&file->plugin, false);
    }
}

ncclResult_t tutti_network_try(const struct tutti_network_request *request, const char *item,
                               struct tutti_network *network, char reason[TUTTI_MESSAGE_BYTES]) {
    struct tutti_plugin_file file;
    load(request, item, &file);
    const char *problem = file.plugin.table ? start(request, &file, network) : file.problem;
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

struct search {
    const struct tutti_network_request *request;
    const char *wanted; /* a network's name, or null for any */
    struct tutti_network *network;
    char passed_over[TUTTI_MESSAGE_BYTES];
    bool has_warned, sites_plugin_failed;
};

/* This decides what is worth a warning. A plugin that nobody named often lacks its file, hardware or library. */
enum expectation { MAY_FAIL, SHOULD_LOAD_IF_THERE, SHOULD_WORK };

static bool is_wanted(struct search *search, const char *title, const struct tutti_plugin *plugin) {
    const char *name = plugin->name;
    if (!search->wanted || strcasecmp(name, search->wanted) == 0)
        return true;
    tutti_append(search->passed_over, sizeof search->passed_over, " [%s: its name is %s]", title, name);
    return false;
}

static bool consider(struct search *search, const char *item, enum expectation expectation) {
    struct tutti_plugin_file file;
    load(search->request, item, &file);
    const char *title = item ? item : "built-in sockets", *problem = file.problem;
    /* Some plugins learn their name in init, so only the built-in one is judged before it. */
    if (!item && !is_wanted(search, title, &file.plugin))
        return false;
    if (file.plugin.table)
        problem = start(search->request, &file, search->network);
    if (!problem && is_wanted(search, title, &search->network->plugin))
        return true;
    if (!problem) {
        tutti_network_close(search->network);
        return false;
    }
    bool is_news =
        file.plugin.table ? item && search->network->misconfigured : expectation == SHOULD_LOAD_IF_THERE && file.exists;
    search->has_warned |= expectation == SHOULD_WORK || is_news;
    search->sites_plugin_failed |= expectation == SHOULD_LOAD_IF_THERE && file.exists;
    if (expectation == SHOULD_WORK || is_news)
        tutti_warn_once("the network plugin %s is not used: %s", title, problem);
    else
        tutti_log(NCCL_LOG_INFO, "the network plugin %s is not used: %s", title, problem);
    if (expectation == SHOULD_WORK || file.exists)
        tutti_append(search->passed_over, sizeof search->passed_over, " [%s: %s]", title, problem);
    return false;
}

bool tutti_network_next_item(const char **list, char item[PATH_MAX]) {
    *list += strspn(*list, ", ");
    size_t length = strcspn(*list, ",");
    while (length && (*list)[length - 1] == ' ')
        length--;
    snprintf(item, PATH_MAX, "%.*s", (int)length, *list);
    *list += length;
    return length > 0;
}

static bool consider_named(struct search *search, const char *list) {
    char item[PATH_MAX];
    while (tutti_network_next_item(&list, item) && strcasecmp(item, "none") != 0)
        if (consider(search, item, SHOULD_WORK))
            return true;
    return false;
}

static bool consider_defaults(struct search *search) {
    char item[NAME_MAX] = "ib";
    /* A fully static program can load a plugin only if the host has the C library that it was built with. */
    if (!search->wanted && !getauxval(AT_BASE))
        return false;
    if (consider(search, "librccl-net.so", SHOULD_LOAD_IF_THERE))
        return true;
    if (search->wanted && strcasecmp(search->wanted, tutti_net_socket.name) == 0)
        return false;
    /* A network's name leads to its file, but must not be a path. */
    if (search->wanted && !strpbrk(search->wanted, "/."))
        snprintf(item, sizeof item, "%s", search->wanted);
    for (char *letter = item; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return consider(search, item, MAY_FAIL);
}

static void explain_fallback(const struct search *search, char reason[TUTTI_MESSAGE_BYTES]) {
    const struct tutti_settings *settings = search->request->settings;
    const struct tutti_assignment *ib_disable = tutti_settings_find(settings, "NCCL_IB_DISABLE");
    if (search->wanted || search->has_warned || (ib_disable && strcmp(ib_disable->value, "0") != 0))
        return;
    if (!search->sites_plugin_failed && !tutti_host_has_rdma_card())
        return;
    tutti_append(reason, TUTTI_MESSAGE_BYTES, "%s",
                 search->sites_plugin_failed ? "a network plugin is installed:" : "this host has RDMA devices:");
    if (settings->net_plugin)
        tutti_append(reason, TUTTI_MESSAGE_BYTES, " NCCL_NET_PLUGIN=%.200s leaves out the plugin ib",
                     settings->net_plugin);
    else if (!getauxval(AT_BASE))
        tutti_append(reason, TUTTI_MESSAGE_BYTES, " a static program loads only the plugins in NCCL_NET_PLUGIN");
    else
        tutti_append(reason, TUTTI_MESSAGE_BYTES, "%.700s",
                     *search->passed_over ? search->passed_over : " the plugin ib is not installed");
}

ncclResult_t tutti_network_choose(const struct tutti_network_request *request, struct tutti_network *network) {
    const struct tutti_settings *settings = request->settings;
    struct search search = {
        .request = request, .wanted = settings->net ? settings->net : request->name, .network = network};
    if (settings->net_plugin ? consider_named(&search, settings->net_plugin) : consider_defaults(&search))
        return ncclSuccess;
    if (consider(&search, NULL, MAY_FAIL)) {
        explain_fallback(&search, network->fallback_reason);
        return ncclSuccess;
    }
    if (search.wanted)
        return TUTTI_FAIL(ncclInvalidUsage, "%s asks for the network %s, which no plugin provides. Tried:%s",
                          settings->net ? "NCCL_NET" : "netName", search.wanted, search.passed_over);
    return TUTTI_FAIL(ncclSystemError, "no network can be used. Tried:%s", search.passed_over);
}

static long read_number(const struct tutti_settings *settings, const char *name, long fallback) {
    const struct tutti_assignment *found = tutti_settings_find(settings, name);
    return found ? strtol(found->value, NULL, 10) : fallback;
}

/* Sites raise NCCL_IB_TIMEOUT to ride out flaps, which the default must not undo. With several devices, the default
 * also leaves a vendor's plugin the time to report a failed one. */
int tutti_network_host_timeout(const struct tutti_network *network, const struct tutti_settings *settings) {
    enum { LONGEST = 3600 };
    if (tutti_settings_find(settings, "TUTTI_HOST_TIMEOUT") || strcmp(network->name, "Socket") == 0)
        return settings->host_timeout;
    long exponent = read_number(settings, "NCCL_IB_TIMEOUT",
                                strcmp(network->name, "IB") == 0 || network->usable_count > 1 ? 20 : 1);
    long tries = 1 + (long)tutti_min((size_t)read_number(settings, "NCCL_IB_RETRY_CNT", 7), 7);
    int64_t outage = exponent < 1 || exponent > 31 ? LONGEST : (4096LL << exponent) * tries / TUTTI_SECOND;
    return (int)tutti_max((size_t)settings->host_timeout, tutti_min((size_t)outage * 5 / 4, LONGEST));
}
