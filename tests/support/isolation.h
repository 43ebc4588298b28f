/* Network namespaces that a test makes for itself. They have no name, and go when their last holder does.
 *
 * Without the privilege to make one, a user namespace is made around it, in which the process is root. */
#ifndef TUTTI_TESTS_ISOLATION_H
#define TUTTI_TESTS_ISOLATION_H

#include <stdbool.h>
#include <sys/types.h>

/* Whether all that follows works here. Where it does not, a test skips. */
bool isolation_available(void);

/* Moves a forked child that has started no thread into a new namespace, which has only lo, and that up. */
bool isolate_network(void);

/* Runs shell commands that may name ip and nft, and fails the test if they fail. */
void configure_network(const char *commands);

/* Then also puts another folder in the place of one; or with null, an empty one. */
bool isolate_folder(const char *folder, const char *replacement);

/* Two namespaces, sides 0 and 1. Each has lo and one end of a veth pair, by this name and with these addresses. */
#define PAIR_INTERFACE "eth0"
#define PAIR_IPV4(side) ((side) ? "192.0.2.2" : "192.0.2.1")
#define PAIR_IPV6(side) ((side) ? "2001:db8::2" : "2001:db8::1")

struct network_pair {
    pid_t holder; /* the process that has these descriptors */
    int user;     /* -1 if no user namespace was needed */
    int sides[2];
};

/* Fails the test if it cannot. Note that begin_test has set NCCL_SOCKET_IFNAME to lo. */
struct network_pair network_pair_create(void);
void network_pair_destroy(struct network_pair *pair);
/* Moves a forked child that has started no thread to a side. */
bool network_pair_enter(const struct network_pair *pair, int side);
/* For a job's `before`, with the pair made: puts the rank on a side, as a host of its own. */
void network_pair_enter_as_host(const struct network_pair *pair, int side);
/* Drops the packets that come over the veth pair and meet an nft condition, which may be empty; and stops doing so.
 * They act on the caller's own side, or with a pair on both. */
void drop_packets(const struct network_pair *pair, const char *condition);
void pass_packets(const struct network_pair *pair);
/* Skips the test unless the above work. */
void require_packet_filter(void);
/* The words that make a shell command run on a side: run_shell("%s ip address", network_pair_prefix(&pair, 1)). */
char *network_pair_prefix(const struct network_pair *pair, int side);

#endif
