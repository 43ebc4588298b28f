/* Helpers for IPv4 and IPv6 addresses and non-blocking TCP sockets. Descriptors follow the rules of descriptor.h. */
#ifndef TUTTI_COMMON_TCP_H
#define TUTTI_COMMON_TCP_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

/* An address has no padding, and may be sent between hosts. */
struct tutti_address {
    uint16_t family;
    uint16_t port;
    uint8_t ip[16];
};

struct tutti_address_text {
    char text[64];
};

/* An interface's index means nothing to another host, so an address does not carry one. All IPv6 link-local addresses
 * are taken to be on this interface: the one that a resolved address has named, or that has been chosen; or else 0. */
extern atomic_uint tutti_link_local_interface;

/* Returns false if the socket address is neither IPv4 nor IPv6. */
bool tutti_address_from(const struct sockaddr *from, struct tutti_address *address);
/* Reads HOST:PORT or [IPV6]:PORT. family may be AF_UNSPEC. Returns null, or what is wrong. */
const char *tutti_address_resolve(const char *text, int family, struct tutti_address *address);
struct tutti_address_text tutti_address_format(const struct tutti_address *address);
bool tutti_address_is_loopback(const struct tutti_address *address);
/* An RDMA card's GID is such an address too. */
static inline bool tutti_ipv6_is_link_local(const uint8_t ip[16]) {
    return ip[0] == 0xfe && (ip[1] & 0xc0) == 0x80;
}
/* This is false for all of IPv4. */
bool tutti_address_is_link_local(const struct tutti_address *address);
/* Finds the local address from which remote would be reached, without sending anything. Returns an errno value. */
int tutti_address_towards(const struct tutti_address *remote, struct tutti_address *local);

/* Port 0 in address is replaced by the one that the system chose. A connection is offered to accept only once it
 * has sent something, so that silent strangers cost nothing. */
int tutti_tcp_listen(struct tutti_address *address);
/* Fails with EAGAIN when no connection waits. */
int tutti_tcp_accept(int listener);
/* Starts to connect. Until that is done, sends fail with EAGAIN; if it fails, they give its error. */
int tutti_tcp_connect(const struct tutti_address *address);
/* Makes close send a reset, for an end that has nothing left to send. After an ordinary close one end would hold its
 * port for a minute (TIME_WAIT), and a program that makes communicators quickly would run out of ports. */
void tutti_tcp_reset_on_close(int fd);
/* Undoes tutti_tcp_reset_on_close. */
void tutti_tcp_deliver_on_close(int fd);
/* With unread input, closing would reset the connection, and drop what has yet to be delivered. */
void tutti_tcp_discard_input(int fd);
/* Returns whether the peer has closed its half, and acknowledged all that was written. */
bool tutti_tcp_is_spent(int fd);
/* Returns whether the peer has closed its half, or the connection has failed. It consumes no data and no error. */
bool tutti_tcp_has_ended(int fd);

/* After shutdown(SHUT_WR), returns whether the other host has yet to acknowledge something. */
bool tutti_tcp_is_delivering(int fd);

/* Turns on keepalive probes at that interval, and leaves it to the caller when to give up. */
void tutti_tcp_keep_alive(int fd, int seconds);
struct tutti_tcp_silence {
    int64_t milliseconds; /* since the other host was last heard */
    bool is_unanswered;   /* it has been asked since */
};
struct tutti_tcp_silence tutti_tcp_silence(int fd);
/* Returns whether the error means that the other host is unreachable or silent, and so may still be running. */
bool tutti_error_is_silence(int error);
/* Returns whether a non-blocking call that failed with this error should simply be tried again later. */
bool tutti_should_retry(int error);

/* Acknowledges what has arrived, and has the kernel hold later acknowledgements back where it may. */
void tutti_tcp_acknowledge(int fd);
/* Returns how many more bytes the peer's kernel will take even if its program reads nothing. The result is negative if
 * some bytes that were written are waiting for that program. */
int64_t tutti_tcp_room(int fd);
/* While this is enabled, the socket is writable only if it has sent all that it was given. */
void tutti_tcp_poll_for_empty(int fd, bool enabled);
/* Returns how many of the bytes that were written the peer's kernel has yet to acknowledge, or INT_MAX if unknown. */
int tutti_tcp_unacknowledged(int fd);
/* Replaces BBR, which is slow at very short round trips, with Reno. Returns false if it changed nothing. */
bool tutti_tcp_replace_bbr(int fd);
/* Returns a very large value if the round trip is not known. */
int64_t tutti_tcp_shortest_round_trip_us(int fd);

#endif
