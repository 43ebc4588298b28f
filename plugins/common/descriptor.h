/* File descriptors that a forked child drops. A child that kept its parent's sockets would hide the parent's death.
 *
 * Every descriptor made here is close-on-exec and non-blocking, and is closed with tutti_fd_close. Functions that
 * return one give -1 and set errno on failure. */
#ifndef TUTTI_COMMON_DESCRIPTOR_H
#define TUTTI_COMMON_DESCRIPTOR_H

int tutti_fd_socket(int family, int type);
int tutti_fd_accept(int listener);
/* Takes over a descriptor made elsewhere. -1 passes through. */
int tutti_fd_adopt(int fd);
/* -1 is ignored. errno is kept. */
void tutti_fd_close(int fd);

/* Like strerror, but never reads the environment, so that any thread may call it. */
const char *tutti_errno_text(int error);

#endif
