/* Chooses a communicator's network. As in NCCL, NCCL_NET_PLUGIN lists only external plugins. Tutti's own networks
 * always follow: libfabric on EFA and Slingshot, then IB, and then sockets. */
#include "core/transport/plugin/network.h"

#include "core/bootstrap/job_id.h"
#include "plugins/common/rdma_cards.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>
#include <strings.h>
#include <sys/auxv.h>

/* Each pattern has the names that one vendor's network has had. Tutti's own drives the same cards. */
static const struct alias {
    const char *pattern, *own;
} aliases[] = {{"@(OFI|Libfabric|AWS Libfabric)", "OFI"},
               {"IBext*", "IB"},
               {"@(IB-CAST|ROCM-IB)", "IB"},
               {"RCCL-ANP", "IB"},
               {"gIB", "IB"}};

struct search {
    const struct tutti_network_request *request;
    const char *wanted;        /* a network's name, or null for any */
    const struct alias *alias; /* of that name, or null */
    struct tutti_network *network;
    char passed_over[TUTTI_MESSAGE_BYTES];
    bool sites_plugin_failed;
};

/* This decides what is worth a warning. A plugin that nobody named often lacks its file, hardware or library. */
enum expectation { MAY_FAIL, FOR_FABRIC_CARDS, SHOULD_LOAD_IF_THERE, SHOULD_WORK };

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
}

static bool is_wanted(struct search *search, const char *title, const char *name) {
    const struct alias *alias = search->alias;
    if (!search->wanted || strcasecmp(name, search->wanted) == 0 ||
        (alias && (matches(alias->pattern, name) || strcmp(name, alias->own) == 0)))
        return true;
    tutti_append(search->passed_over, sizeof search->passed_over, " [%s: its name is %s]", title, name);
    return false;
}

/* Many builds of libfabric lack the card's provider, and offer TCP or verbs, which Tutti drives better itself. The
 * devices of the providers cxi and efa are known by their names. */
static bool has_fabric_provider(const struct tutti_network *network) {
    const char *provider = tutti_job_variable("FI_PROVIDER");
    ncclNetProperties_v12_t device;
    return (provider && *provider != '^') || (!tutti_plugin_properties(&network->plugin, *network->usable, &device) &&
                                              device.name && matches("@(cxi[0-9]*|*-rdm)", device.name));
}

static bool consider_file(struct search *search, const char *title, const struct tutti_plugin_file *file,
                          enum expectation expectation) {
    struct tutti_network *network = search->network;
    const char *problem = file->plugin.table ? tutti_network_start(search->request, file, network) : file->problem;
    if (!problem) {
        /* Some plugins learn their name in init. */
        bool is_right = is_wanted(search, title, network->name);
        if (is_right && (expectation != FOR_FABRIC_CARDS || !file->is_own || has_fabric_provider(network)))
            return true;
        tutti_network_close(network);
        if (!is_right)
            return false;
        problem = "libfabric offers neither the provider efa nor cxi. FI_LOG_LEVEL=info shows why";
    }
    bool is_sites = expectation == SHOULD_LOAD_IF_THERE && file->exists;
    search->sites_plugin_failed |= is_sites;
    if (expectation == SHOULD_WORK || (file->plugin.table ? network->misconfigured : is_sites))
        tutti_warn_once("the network plugin %s is not used: %s", title, problem);
    else
        tutti_log(NCCL_LOG_INFO, "the network plugin %s is not used: %s", title, problem);
    if (expectation != SHOULD_LOAD_IF_THERE || file->exists)
        tutti_append(search->passed_over, sizeof search->passed_over, " [%s: %s]", title, problem);
    return false;
}

/* If a vendor's plugin does not work, Tutti's own of the same name gets its turn. */
static bool consider(struct search *search, const char *item, enum expectation expectation) {
    struct tutti_plugin_file file;
    tutti_network_load(search->request, item, false, &file);
    if (consider_file(search, item, &file, expectation))
        return true;
    if (!file.exists || file.is_own)
        return false;
    tutti_network_load(search->request, item, true, &file);
    return file.is_own && consider_file(search, item, &file, expectation);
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

static bool consider_list(struct search *search, const char *list, enum expectation expectation) {
    char item[PATH_MAX];
    while (tutti_network_next_item(&list, item) && strcasecmp(item, "none") != 0)
        if (consider(search, item, expectation))
            return true;
    return false;
}

/* The list ends at "none". */
static bool is_listed(const struct search *search, const char *name) {
    char item[PATH_MAX];
    for (const char *list = search->request->settings->net_plugin; list && tutti_network_next_item(&list, item);) {
        if (strcasecmp(item, "none") == 0)
            return strcmp(name, "none") == 0;
        if (strcmp(item, name) == 0)
            return true;
    }
    return false;
}

/* A network's name leads to its file, but must not be a path. */
static bool consider_by_name(struct search *search) {
    char item[NAME_MAX];
    snprintf(item, sizeof item, "%s", search->alias ? search->alias->own : search->wanted);
    for (char *letter = item; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return strcmp(item, "socket") != 0 && !strpbrk(item, "/.") && !is_listed(search, item) &&
           consider(search, item, MAY_FAIL);
}

/* In NCCL libfabric is an external plugin, so people set "none" to do without it. It comes before IB, since a host with
 * its cards may also have an Ethernet port that does RoCE. */
static bool consider_by_cards(struct search *search) {
    if (tutti_host_has_efa_card() || tutti_host_has_slingshot_card()) {
        if (is_listed(search, "none"))
            tutti_append(search->passed_over, sizeof search->passed_over, " [ofi: NCCL_NET_PLUGIN=none leaves it out]");
        else if (!is_listed(search, "ofi") && consider(search, "ofi", FOR_FABRIC_CARDS))
            return true;
    }
    return !is_listed(search, "ib") && consider(search, "ib", MAY_FAIL);
}

static bool consider_plugins(struct search *search) {
    const char *list = search->request->settings->net_plugin;
    if (list && consider_list(search, list, SHOULD_WORK))
        return true;
    /* A fully static program can load a plugin only if the host has the C library that it was built with. */
    if (!search->wanted && !getauxval(AT_BASE)) {
        tutti_append(search->passed_over, sizeof search->passed_over,
                     " a static program loads only the plugins in NCCL_NET_PLUGIN");
        return false;
    }
    if (!list && consider_list(search, TUTTI_DEFAULT_PLUGINS, SHOULD_LOAD_IF_THERE))
        return true;
    return search->wanted ? consider_by_name(search) : consider_by_cards(search);
}

static bool consider_sockets(struct search *search) {
    static const char title[] = "built-in sockets";
    struct tutti_plugin_file file;
    tutti_network_load(search->request, NULL, true, &file);
    if (!is_wanted(search, title, file.plugin.name))
        return false;
    const char *problem = tutti_network_start(search->request, &file, search->network);
    if (problem)
        tutti_append(search->passed_over, sizeof search->passed_over, " [%s: %s]", title, problem);
    return !problem;
}

static void explain_fallback(const struct search *search, char reason[TUTTI_MESSAGE_BYTES]) {
    if (search->wanted || search->request->settings->ib_disable)
        return;
    if (search->sites_plugin_failed || tutti_host_has_rdma_card())
        tutti_append(reason, TUTTI_MESSAGE_BYTES, "%s:%.800s",
                     search->sites_plugin_failed ? "a network plugin is installed" : "this host has RDMA devices",
                     search->passed_over);
}

ncclResult_t tutti_network_choose(const struct tutti_network_request *request, struct tutti_network *network) {
    const struct tutti_settings *settings = request->settings;
    struct search search = {
        .request = request, .wanted = settings->net ? settings->net : request->name, .network = network};
    for (size_t i = 0; search.wanted && i < TUTTI_LENGTH(aliases); i++)
        if (matches(aliases[i].pattern, search.wanted))
            search.alias = &aliases[i];
    if (consider_plugins(&search))
        return ncclSuccess;
    if (consider_sockets(&search)) {
        explain_fallback(&search, network->fallback_reason);
        return ncclSuccess;
    }
    if (search.wanted)
        return TUTTI_FAIL(ncclInvalidUsage, "%s asks for the network %s, which no plugin provides. Tried:%s",
                          settings->net ? "NCCL_NET" : "netName", search.wanted, search.passed_over);
    return TUTTI_FAIL(ncclSystemError, "no network can be used. Tried:%s", search.passed_over);
}
