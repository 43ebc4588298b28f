/* Tries each network plugin that is named or installed, and shows which one a communicator would take. */
#include "core/transport/plugin/folders.h"
#include "core/transport/plugin/network.h"
#include "tools/tutti/info.h"
#include "tools/tutti/output.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static void print_device(const struct tutti_plugin *plugin, int device) {
    ncclNetProperties_v12_t properties;
    ncclResult_t result = tutti_plugin_properties(plugin, device, &properties);
    if (result) {
        print_escaped_line("    %d: cannot be described: %s", device, tutti_network_take_warning(result));
        return;
    }
    char details[TUTTI_MESSAGE_BYTES] = "";
    if (properties.speed > 0)
        tutti_append(details, sizeof details, ", %g Gbit/s", properties.speed / 1000.0);
    if (properties.pciPath)
        tutti_append(details, sizeof details, ", %s", properties.pciPath);
    if (properties.netDeviceType != NCCL_NET_DEVICE_HOST)
        tutti_append(details, sizeof details, " (not usable: the host cannot drive it)");
    print_escaped_line("    %d: %s%s", device, properties.name ? properties.name : "(no name)", details);
}

/* Null stands for the built-in sockets. */
static void print_plugin(const struct tutti_network_request *request, const char *item) {
    struct tutti_network network;
    char reason[TUTTI_MESSAGE_BYTES];
    if (tutti_network_try(request, item, &network, reason) != ncclSuccess) {
        print_escaped_line("  %s", item ? item : "Socket (built in)");
        print_escaped_line("    no devices: %s", reason);
        return;
    }
    print_escaped_line("  %s (%s), ABI %d", network.name, network.origin, network.plugin.version);
    for (int device = 0; device < network.device_count; device++)
        print_device(&network.plugin, device);
    tutti_network_close(&network);
}

static void print_named_plugins(const struct tutti_network_request *request, const char *list) {
    char item[PATH_MAX];
    while (tutti_network_next_item(&list, item) && strcasecmp(item, "none") != 0)
        print_plugin(request, item);
}

/* Gives the folder's real path, if it exists and did not come before. */
static bool is_new_folder(int index, const char *folder, char real[PATH_MAX]) {
    char earlier[PATH_MAX], earlier_real[PATH_MAX];
    if (!realpath(folder, real))
        return false;
    for (int i = 0; i < index; i++)
        if (tutti_plugin_folder(i, earlier) && realpath(earlier, earlier_real) && strcmp(earlier_real, real) == 0)
            return false;
    return true;
}

static const char plugin_names[] = "lib[nr]ccl-net*.so";

static int is_plugin(const struct dirent *entry) {
    return fnmatch(plugin_names, entry->d_name, 0) == 0;
}

static bool is_link_to_plugin_beside(const char *path) {
    char target[NAME_MAX + 1] = "";
    return readlink(path, target, sizeof target - 1) > 0 && fnmatch(plugin_names, target, FNM_PATHNAME) == 0;
}

static void print_folder(const struct tutti_network_request *request, const char *folder) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_plugin, alphasort);
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX] = "";
        tutti_append(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        if (!is_link_to_plugin_beside(path))
            print_plugin(request, path);
        free(entries[i]);
    }
    free(entries);
}

static void print_installed_plugins(const struct tutti_network_request *request) {
    char folder[PATH_MAX], real[PATH_MAX];
    for (int index = 0; tutti_plugin_folder(index, folder); index++)
        if (is_new_folder(index, folder, real))
            print_folder(request, real);
}

ncclResult_t print_networks(const struct tutti_settings *settings) {
    struct tutti_network_request request = {.settings = settings, .traffic_class = NCCL_NET_TRAFFIC_CLASS_UNDEF};
    puts("\nNetworks");
    print_named_plugins(&request, settings->net_plugin ? settings->net_plugin : TUTTI_DEFAULT_PLUGINS);
    print_installed_plugins(&request);
    print_plugin(&request, NULL);
    struct tutti_network network;
    ncclResult_t result = tutti_network_choose(&request, &network);
    if (result) {
        puts("  In use: none");
        return result;
    }
    print_escaped_line("  In use: %s (%s)", network.name, network.origin);
    tutti_network_close(&network);
    return ncclSuccess;
}
