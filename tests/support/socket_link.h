/* The socket plugin's shared object, driven through the version 12 ABI alone. */
#ifndef TUTTI_TESTS_SOCKET_LINK_H
#define TUTTI_TESTS_SOCKET_LINK_H

#include <stdbool.h>
#include <tutti/net.h>

#define SOCKET_PLUGIN_FILE "lib/tutti/librccl-net-socket.so"

/* Set by init_socket_plugin. */
extern const ncclNet_v12_t *socket_plugin;
/* What the plugin logged on this thread since then, a line for each message. */
extern _Thread_local char socket_plugin_log[4096];

/* Loads the plugin if need be, and gives its init's result. */
ncclResult_t init_socket_plugin(void **context);
ncclResult_t init_socket_plugin_for(uint64_t comm_id, void **context);

struct socket_link {
    void *context, *listener, *sender, *receiver;
    char handle[NCCL_NET_HANDLE_MAXSIZE];
};

/* The steps of making a connection on device 0. Each waits, and fails the test on an error. */
void socket_link_listen(struct socket_link *link);
void socket_link_connect(struct socket_link *link);
void socket_link_accept(struct socket_link *link);
/* init and those three: a connection from this process to itself. */
struct socket_link socket_link_open(void);
/* Closes what is not null, and finalizes. */
void socket_link_close(struct socket_link *link);

/* These give the request, or null for "not yet". */
void *socket_link_send(struct socket_link *link, const void *data, size_t size);
void *socket_link_receive(struct socket_link *link, void *data, size_t size);
/* Tests a request until it is done or fails. size may be null. */
ncclResult_t wait_for_request(void *request, int *size);
bool is_done_within(void *request, int polls);

/* Moves a forked child into a namespace in which the plugin takes an alias of lo for a second device. */
void enter_host_with_two_devices(void);
/* In such a namespace, drops the packets that meet an nft condition, until pass_packets(NULL). */
void drop_on_loopback(const char *condition);
/* The port of the link's receiver. */
int socket_link_port(const struct socket_link *link);

#endif
