#include "plugins/common/tcp.h"

#include "plugins/common/descriptor.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

enum { SILENCE_SECONDS = 30, LONGEST_OUTAGE_MS = 2 * 24 * 3600 * 1000, RTO_MAX_MS_OPTION = 44 };

union socket_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

atomic_uint tutti_link_local_interface;

bool tutti_address_is_link_local(const struct tutti_address *address) {
    return address->family == AF_INET6 && tutti_ipv6_is_link_local(address->ip);
}

static socklen_t to_socket_address(const struct tutti_address *address, union socket_address *out) {
    memset(out, 0, sizeof *out);
    out->any.sa_family = address->family;
    if (address->family == AF_INET) {
        out->v4.sin_port = htons(address->port);
        memcpy(&out->v4.sin_addr, address->ip, sizeof out->v4.sin_addr);
        return sizeof out->v4;
    }
    out->v6.sin6_port = htons(address->port);
    memcpy(&out->v6.sin6_addr, address->ip, sizeof out->v6.sin6_addr);
    out->v6.sin6_scope_id = tutti_address_is_link_local(address) ? tutti_link_local_interface : 0;
    return sizeof out->v6;
}

bool tutti_address_from(const struct sockaddr *from, struct tutti_address *address) {
    union socket_address copy;
    if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
        return false;
    *address = (struct tutti_address){.family = from->sa_family};
    if (from->sa_family == AF_INET) {
        memcpy(&copy, from, sizeof copy.v4);
        address->port = ntohs(copy.v4.sin_port);
        memcpy(address->ip, &copy.v4.sin_addr, sizeof copy.v4.sin_addr);
    } else {
        memcpy(&copy, from, sizeof copy.v6);
        address->port = ntohs(copy.v6.sin6_port);
        memcpy(address->ip, &copy.v6.sin6_addr, sizeof copy.v6.sin6_addr);
    }
    return true;
}

const char *tutti_address_resolve(const char *text, int family, struct tutti_address *address) {
    const char *colon = strrchr(text, ':');
    long port = colon ? strtol(colon + 1, NULL, 10) : 0; /* as in NCCL, text may follow */
    if (port < 1 || port > UINT16_MAX)
        return "it does not end in a port from 1 to 65535";

    int length = (int)(colon - text);
    int bracket = length >= 2 && text[0] == '[' && colon[-1] == ']';
    char host[256];
    snprintf(host, sizeof host, "%.*s", length - 2 * bracket, text + bracket);

    struct addrinfo hints = {.ai_family = family, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    int error = getaddrinfo(host, NULL, &hints, &found);
    /* As in NCCL, NCCL_SOCKET_FAMILY does not rule out a host that has only the other family. */
    if (error && family != AF_UNSPEC) {
        hints.ai_family = AF_UNSPEC;
        error = getaddrinfo(host, NULL, &hints, &found);
    }
    if (error)
        return gai_strerror(error);
    bool usable = tutti_address_from(found->ai_addr, address);
    const bool is_link_local = usable && tutti_address_is_link_local(address);
    const unsigned interface = is_link_local ? ((const struct sockaddr_in6 *)found->ai_addr)->sin6_scope_id : 0;
    freeaddrinfo(found);
    if (!usable)
        return "the host has no IP address";
    if (is_link_local && !interface)
        return "a link-local address needs its interface, as in [fe80::1%eth0]";
    if (is_link_local)
        tutti_link_local_interface = interface;
    address->port = (uint16_t)port;
    return NULL;
}

struct tutti_address_text tutti_address_format(const struct tutti_address *address) {
    struct tutti_address_text out;
    char ip[INET6_ADDRSTRLEN] = "?";
    inet_ntop(address->family, address->ip, ip, sizeof ip);
    if (!address->port)
        snprintf(out.text, sizeof out.text, "%s", ip);
    else
        snprintf(out.text, sizeof out.text, address->family == AF_INET6 ? "[%s]:%u" : "%s:%u", ip, address->port);
    return out;
}

bool tutti_address_is_loopback(const struct tutti_address *address) {
    return address->family == AF_INET ? address->ip[0] == IN_LOOPBACKNET
                                      : memcmp(address->ip, &in6addr_loopback, sizeof address->ip) == 0;
}

static bool read_local_address(int fd, struct tutti_address *address) {
    union socket_address local = {0};
    socklen_t length = sizeof local;
    return getsockname(fd, &local.any, &length) == 0 && tutti_address_from(&local.any, address);
}

int tutti_address_towards(const struct tutti_address *remote, struct tutti_address *local) {
    union socket_address target;
    socklen_t length = to_socket_address(remote, &target);
    int fd = tutti_fd_socket(remote->family, SOCK_DGRAM);
    if (fd < 0)
        return errno;
    int error = connect(fd, &target.any, length) == 0 && read_local_address(fd, local) ? 0 : errno;
    tutti_fd_close(fd);
    if (!error)
        local->port = 0;
    return error;
}

static void set_option(int fd, int level, int option, int value) {
    setsockopt(fd, level, option, &value, sizeof value);
}

int tutti_tcp_listen(struct tutti_address *address) {
    union socket_address local;
    socklen_t length = to_socket_address(address, &local);
    int fd = tutti_fd_socket(address->family, SOCK_STREAM);
    if (fd < 0)
        return -1;
    if (address->port)
        set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, SILENCE_SECONDS);
    if (bind(fd, &local.any, length) == 0 && listen(fd, SOMAXCONN) == 0 && read_local_address(fd, address))
        return fd;
    tutti_fd_close(fd);
    return -1;
}

int tutti_tcp_accept(int listener) {
    int fd = tutti_fd_accept(listener);
    if (fd >= 0)
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    else if (errno == ECONNABORTED || errno == EPROTO || errno == EINTR)
        errno = EAGAIN;
    return fd;
}

int tutti_tcp_connect(const struct tutti_address *address) {
    union socket_address remote;
    socklen_t length = to_socket_address(address, &remote);
    int fd = tutti_fd_socket(address->family, SOCK_STREAM);
    if (fd < 0)
        return -1;
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    struct tutti_address own = {0};
    if (connect(fd, &remote.any, length) == 0 || errno == EINPROGRESS || errno == EINTR) {
        /* With nobody listening, the system may pick that very port as the source, and the socket meets itself. */
        if (!read_local_address(fd, &own) || memcmp(&own, address, sizeof own) != 0)
            return fd;
        tutti_tcp_reset_on_close(fd);
        errno = ECONNREFUSED;
    }
    tutti_fd_close(fd);
    return -1;
}

void tutti_tcp_reset_on_close(int fd) {
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
}

void tutti_tcp_deliver_on_close(int fd) {
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 0}, sizeof(struct linger));
}

void tutti_tcp_discard_input(int fd) {
    recv(fd, NULL, INT_MAX, MSG_TRUNC | MSG_DONTWAIT);
}

static struct tcp_info describe(int fd) {
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info;
}

int tutti_tcp_unacknowledged(int fd) {
    int bytes = 0;
    return ioctl(fd, SIOCOUTQ, &bytes) == 0 ? bytes : INT_MAX;
}

bool tutti_tcp_is_spent(int fd) {
    return describe(fd).tcpi_state == TCP_CLOSE_WAIT && !tutti_tcp_unacknowledged(fd);
}

bool tutti_tcp_has_ended(int fd) {
    int state = describe(fd).tcpi_state;
    return state == TCP_CLOSE_WAIT || state == TCP_CLOSE;
}

void tutti_tcp_acknowledge(int fd) {
    set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 1);
    set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 0);
}

bool tutti_tcp_replace_bbr(int fd) {
    char name[16] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
    return strncmp(name, "bbr", 3) == 0 && setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", 4) == 0;
}

/* Offsets in Linux's tcp_info, which goes on beyond libc's. */
enum info_field { SHORTEST_ROUND_TRIP = 148, PEERS_WINDOW = 228 };

/* -1 if the kernel has no such field. */
static int64_t read_info(int fd, enum info_field offset) {
    uint32_t words[PEERS_WINDOW / sizeof(uint32_t) + 1];
    socklen_t size = sizeof words;
    bool known = getsockopt(fd, IPPROTO_TCP, TCP_INFO, words, &size) == 0 && size > (socklen_t)offset;
    return known ? (int64_t)words[offset / sizeof *words] : -1;
}

int64_t tutti_tcp_shortest_round_trip_us(int fd) {
    int64_t microseconds = read_info(fd, SHORTEST_ROUND_TRIP);
    return microseconds < 0 ? INT64_MAX : microseconds;
}

/* The window counts from the last acknowledged byte. That is read first, since it can only move on. */
int64_t tutti_tcp_room(int fd) {
    int unsent = 0, unacknowledged = 0;
    ioctl(fd, SIOCOUTQNSD, &unsent);
    int64_t room = ioctl(fd, SIOCOUTQ, &unacknowledged) ? -unsent : read_info(fd, PEERS_WINDOW) - unacknowledged;
    return room > -unsent ? room : -unsent;
}

void tutti_tcp_poll_for_empty(int fd, bool enabled) {
    set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, enabled);
}

bool tutti_tcp_is_delivering(int fd) {
    return describe(fd).tcpi_state == TCP_FIN_WAIT1;
}

/* The user timeout takes the place of the limits on probes and on retransmissions. From Linux 6.15 the pause between
 * those can be bounded, so that the end of a long outage shows soon. */
void tutti_tcp_keep_alive(int fd, int seconds) {
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, seconds);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, seconds);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, LONGEST_OUTAGE_MS);
    set_option(fd, IPPROTO_TCP, RTO_MAX_MS_OPTION, seconds * 1000);
}

/* One probe may just be on its way. */
struct tutti_tcp_silence tutti_tcp_silence(int fd) {
    struct tcp_info info = describe(fd);
    return (struct tutti_tcp_silence){info.tcpi_last_ack_recv < info.tcpi_last_data_recv ? info.tcpi_last_ack_recv
                                                                                         : info.tcpi_last_data_recv,
                                      info.tcpi_probes > 1 || info.tcpi_retransmits};
}

bool tutti_error_is_silence(int error) {
    return error == ETIMEDOUT || error == EHOSTUNREACH || error == EHOSTDOWN || error == ENETUNREACH ||
           error == ENETDOWN;
}

bool tutti_should_retry(int error) {
    return error == EAGAIN || error == EINTR;
}
