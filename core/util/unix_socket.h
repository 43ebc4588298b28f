/* Passes a file descriptor and a short note between processes of one user (SCM_RIGHTS), over a Unix socket whose
 * abstract name is made of a rank and a hash. No function blocks or logs. Each int result is 0 or an errno value:
 * EAGAIN means "try again", and EACCES means that the other process belongs to another user. */
#ifndef TUTTI_UTIL_UNIX_SOCKET_H
#define TUTTI_UTIL_UNIX_SOCKET_H

#include <stdint.h>
#include <sys/socket.h>
#include <sys/un.h>

socklen_t tutti_ipc_address(int rank, uint64_t hash, struct sockaddr_un *address);
/* `pid` may be null. It gets the other end's pid as this process sees it, or 0 if this process cannot see it. */
int tutti_ipc_check_peer(int connection, pid_t *pid);
int tutti_ipc_try_listen(int rank, uint64_t hash, int *listener);
int tutti_ipc_try_send(int rank, uint64_t hash, const void *note, size_t size, int fd);
int tutti_ipc_try_send_on(int connection, const void *note, size_t size, int fd);
/* Close *connection with tutti_fd_close. */
int tutti_ipc_try_accept(int listener, int *connection, pid_t *sender);
/* EMFILE means that the note came but there was no room for its descriptor. */
int tutti_ipc_try_receive(int connection, void *note, size_t size, int *fd);

#endif
