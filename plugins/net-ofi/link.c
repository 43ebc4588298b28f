#include "plugins/net-ofi/link.h"

#include "plugins/common/descriptor.h"

#include <limits.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

enum { PORT_ACTIVE = 4 };

static bool interface_is_down(const char *name) {
    struct ifreq request = {0};
    if (strlen(name) >= sizeof request.ifr_name)
        return false;
    memcpy(request.ifr_name, name, strlen(name));
    int fd = tutti_fd_socket(AF_UNIX, SOCK_DGRAM);
    bool is_down = fd >= 0 && ioctl(fd, SIOCGIFFLAGS, &request) == 0 && !(request.ifr_flags & IFF_RUNNING);
    tutti_fd_close(fd);
    return is_down;
}

/* A domain is a whole card, so it is down only if all of the card's ports are. A state reads like "4: ACTIVE". */
static bool card_is_down(const char *name) {
    for (int port = 1;; port++) {
        char path[PATH_MAX], state[32];
        snprintf(path, sizeof path, "/sys/class/infiniband/%s/ports/%d/state", name, port);
        FILE *file = fopen(path, "re");
        if (!file)
            return port > 1;
        bool is_down = fgets(state, sizeof state, file) && strtol(state, NULL, 10) < PORT_ACTIVE;
        fclose(file);
        if (!is_down)
            return false;
    }
}

bool ofi_link_is_down(const struct fi_info *info) {
    const char *card = info->nic && info->nic->device_attr ? info->nic->device_attr->name : NULL;
    return interface_is_down(info->domain_attr->name) || card_is_down(card ? card : info->domain_attr->name);
}
