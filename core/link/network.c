#include "core/link/network.h"

#include "core/base/system.h"
#include "core/link/plugin_file.h"
#include "plugins/common/host.h"
#include "plugins/net-socket/socket.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static _Thread_local char complaint[TUTTI_MESSAGE_BYTES];
static _Thread_local bool complaint_is_new;
/* Set while this thread starts a plugin. Its warnings are then only the reason that it is passed over. */
static _Thread_local const struct tutti_settings *starting_with;

TUTTI_PRINTF(5)
static void log_for_plugin(ncclDebugLogLevel level, unsigned long flags, const char *file, int line, const char *format,
                           ...) {
    char text[TUTTI_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (level == NCCL_LOG_WARN) {
        memcpy(complaint, text, sizeof complaint);
        complaint_is_new = true;
    }
    tutti_log(level == NCCL_LOG_WARN && starting_with ? NCCL_LOG_INFO : level, "%s", text);
}

const char *tutti_network_take_complaint(ncclResult_t result) {
    if (!complaint_is_new)
        snprintf(complaint, sizeof complaint, "the plugin returned error %d and gave no reason", (int)result);
    complaint_is_new = false;
    return complaint;
}

static const char *find_setting(const char *name) {
    const struct tutti_assignment *given = starting_with ? tutti_settings_find(starting_with, name) : NULL;
    return given ? given->value : NULL;
}

static void connect_built_in_plugin(void) {
    tutti_plugin_setting_source = find_setting;
}

static void hand_over_settings(const struct tutti_settings *settings, const ncclNet_v12_t *plugin) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, connect_built_in_plugin);
    if (plugin == &tutti_net_socket)
        return;
    tutti_lock(TUTTI_LOCK_ENVIRONMENT);
    tutti_settings_export(settings);
    tutti_unlock(TUTTI_LOCK_ENVIRONMENT);
}

static bool is_usable(const ncclNetProperties_v12_t *device) {
    return device->netDeviceType == NCCL_NET_DEVICE_HOST && (device->ptrSupport & NCCL_PTR_HOST) &&
           (!device->maxP2pBytes || device->maxP2pBytes >= TUTTI_NET_PIECE_BYTES);
}

/* These return null, or what is wrong. */
static const char *pick_device(struct tutti_network *network) {
    ncclResult_t result = network->plugin->devices(&network->device_count);
    for (network->device = 0; !result && network->device < network->device_count; network->device++) {
        ncclNetProperties_v12_t properties = {0};
        result = network->plugin->getProperties(network->device, &properties);
        if (!result && is_usable(&properties))
            return NULL;
    }
    if (result || complaint_is_new)
        return tutti_network_take_complaint(result);
    return network->device_count > 0 ? "the host can drive none of its devices with host memory and 256 KiB messages"
                                     : "it found no device";
}

static const char *start(const struct tutti_network_request *request, const ncclNet_v12_t *plugin, const char *origin,
                         struct tutti_network *network) {
    ncclNetCommConfig_v12_t config = {request->traffic_class};
    *network = (struct tutti_network){0};
    tutti_append(network->origin, sizeof network->origin, "%s", origin);
    hand_over_settings(request->settings, plugin);
    starting_with = request->settings;
    complaint_is_new = false;
    ncclResult_t result = plugin->init(&network->context, request->comm_id, &config, log_for_plugin, NULL);
    if (!result)
        network->plugin = plugin;
    const char *problem = result ? tutti_network_take_complaint(result) : pick_device(network);
    if (problem)
        tutti_network_close(network);
    starting_with = NULL;
    complaint_is_new = false;
    return problem;
}

static void load(const char *item, struct tutti_plugin_file *file) {
    if (item)
        tutti_plugin_file_load(item, file);
    else
        *file = (struct tutti_plugin_file){.plugin = &tutti_net_socket, .exists = true, .origin = "built in"};
}

ncclResult_t tutti_network_try(const struct tutti_network_request *request, const char *item,
                               struct tutti_network *network, char reason[TUTTI_MESSAGE_BYTES]) {
    struct tutti_plugin_file file;
    load(item, &file);
    const char *problem = file.plugin ? start(request, file.plugin, file.origin, network) : file.problem;
    snprintf(reason, TUTTI_MESSAGE_BYTES, "%s", problem ? problem : "");
    return problem ? ncclSystemError : ncclSuccess;
}

void tutti_network_close(struct tutti_network *network) {
    if (network->plugin && network->plugin->finalize)
        network->plugin->finalize(network->context);
    network->plugin = NULL;
}

struct search {
    const struct tutti_network_request *request;
    const char *wanted; /* a network's name, or null for any */
    struct tutti_network *network;
    char passed_over[TUTTI_MESSAGE_BYTES];
};

/* A plugin that nobody named is often absent or without hardware, which is no cause for a warning. */
static bool consider(struct search *search, const char *item, bool named) {
    struct tutti_plugin_file file;
    load(item, &file);
    const char *title = item ? item : "built-in sockets", *problem = file.problem;
    if (file.plugin && search->wanted && strcasecmp(file.plugin->name, search->wanted) != 0) {
        tutti_append(search->passed_over, sizeof search->passed_over, " [%s: its name is %s]", title,
                     file.plugin->name);
        return false;
    }
    if (file.plugin)
        problem = start(search->request, file.plugin, file.origin, search->network);
    if (!problem)
        return true;
    if (named || (file.exists && !file.plugin))
        tutti_warn_once("the network plugin %s is not used: %s", title, problem);
    else
        tutti_log(NCCL_LOG_INFO, "the network plugin %s is not used: %s", title, problem);
    if (named || file.exists)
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
        if (consider(search, item, true))
            return true;
    return false;
}

static bool consider_defaults(struct search *search) {
    char item[NAME_MAX] = "ib";
    if (consider(search, "librccl-net.so", false))
        return true;
    if (search->wanted && strcasecmp(search->wanted, tutti_net_socket.name) == 0)
        return false;
    /* A network's name leads to its file, but must not be a path. */
    if (search->wanted && !strpbrk(search->wanted, "/."))
        snprintf(item, sizeof item, "%s", search->wanted);
    for (char *letter = item; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return consider(search, item, false);
}

ncclResult_t tutti_network_choose(const struct tutti_network_request *request, struct tutti_network *network) {
    const struct tutti_settings *settings = request->settings;
    struct search search = {request, settings->net ? settings->net : request->name, network, ""};
    if ((settings->net_plugin ? consider_named(&search, settings->net_plugin) : consider_defaults(&search)) ||
        consider(&search, NULL, false))
        return ncclSuccess;
    if (search.wanted)
        return TUTTI_FAIL(ncclInvalidUsage, "%s asks for the network %s, which no plugin provides. Tried:%s",
                          settings->net ? "NCCL_NET" : "netName", search.wanted, search.passed_over);
    return TUTTI_FAIL(ncclSystemError, "no network can be used. Tried:%s", search.passed_over);
}
