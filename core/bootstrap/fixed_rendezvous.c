#include "core/bootstrap/fixed_rendezvous.h"

#include "core/util/system.h"
#include "plugins/common/descriptor.h"
#include "plugins/common/loopback.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>

#define LOOKUP_INTERVAL (250 * TUTTI_MILLISECOND)

const char *const tutti_origin_variables[] = {"", "NCCL_COMM_ID", "MASTER_ADDR, MASTER_PORT", "SLURM_STEP_NODELIST",
                                              "PALS_APINFO"};

static bool is_transient(const char *problem) {
    return strcmp(problem, gai_strerror(EAI_NONAME)) == 0 || strcmp(problem, gai_strerror(EAI_NODATA)) == 0 ||
           strcmp(problem, gai_strerror(EAI_AGAIN)) == 0;
}

ncclResult_t tutti_rendezvous_resolve(const struct tutti_settings *settings, const char *host_port,
                                      const char *variable, bool must_exist, struct tutti_address *address) {
    int64_t deadline = tutti_deadline(settings->timeout);
    const char *problem;
    while ((problem = tutti_address_resolve(host_port, tutti_settings_family(settings), address))) {
        if (must_exist || !is_transient(problem))
            return TUTTI_FAIL(ncclInvalidArgument, "%s (%s) is not a usable HOST:PORT or [IPV6]:PORT: %s%s", host_port,
                              variable, problem, must_exist ? ". Set NCCL_COMM_ID instead" : "");
        if (tutti_now() >= deadline)
            return TUTTI_FAIL(ncclTimeout, "cannot find the address of %s (%s) within %d s (TUTTI_TIMEOUT): %s",
                              host_port, variable, settings->timeout, problem);
        tutti_warn_once("cannot find the address of %s (%s) yet: %s. Waiting for the name to appear", host_port,
                        variable, problem);
        tutti_sleep(LOOKUP_INTERVAL);
    }
    const char *port = strrchr(host_port, ':') + 1;
    if (port[strspn(port, "0123456789")])
        tutti_warn_once("the port of %s (%s) counts as %d", host_port, variable, address->port);
    return ncclSuccess;
}

/* Replaces the root's address with this host's best one. Other hosts may know this host by another address, so the root
 * listens on all of them, unless the settings allow only loopback. */
static ncclResult_t use_own_address(const struct tutti_settings *settings, struct tutti_rendezvous *rendezvous) {
    struct tutti_contact own;
    ncclResult_t result = tutti_contact_create(settings, NULL, &own);
    if (result)
        return result;
    own.address.port = rendezvous->root.address.port;
    rendezvous->root.address = own.address;
    rendezvous->listens_everywhere = !tutti_address_is_loopback(&own.address);
    return ncclSuccess;
}

ncclResult_t tutti_rendezvous_fix(const struct tutti_settings *settings, enum tutti_origin origin,
                                  const char *host_port, uint64_t salt, struct tutti_rendezvous *rendezvous) {
    *rendezvous = (struct tutti_rendezvous){.root.secret = tutti_secret_from_key(settings, salt), .origin = origin};
    bool must_exist = origin == TUTTI_FROM_SLURM || origin == TUTTI_FROM_PALS;
    ncclResult_t result = tutti_rendezvous_resolve(settings, host_port, tutti_origin_variables[origin], must_exist,
                                                   &rendezvous->root.address);
    if (!result && tutti_is_loopback_unasked(host_port, &rendezvous->root.address))
        return use_own_address(settings, rendezvous);
    return result;
}

static bool is_elsewhere(struct tutti_address address) {
    address.port = 0;
    int fd = tutti_tcp_listen(&address);
    bool elsewhere = fd < 0 && errno == EADDRNOTAVAIL;
    tutti_fd_close(fd);
    return elsewhere;
}

ncclResult_t tutti_rendezvous_host(const struct tutti_settings *settings, struct tutti_rendezvous *rendezvous,
                                   struct tutti_root **root) {
    if (is_elsewhere(rendezvous->root.address)) {
        tutti_warn_once("%s (%s) is not an address of this host, which holds the rendezvous. The other ranks can join "
                        "only if it is forwarded here, as by NAT or a Kubernetes Service",
                        tutti_address_format(&rendezvous->root.address).text,
                        tutti_origin_variables[rendezvous->origin]);
        ncclResult_t result = use_own_address(settings, rendezvous);
        if (result)
            return result;
    }
    struct tutti_contact contact = rendezvous->root;
    if (rendezvous->listens_everywhere)
        memset(contact.address.ip, 0, sizeof contact.address.ip);
    return tutti_root_start_for_job(&contact, &rendezvous->job, root);
}
