/* Makes descriptors that a forked child drops. A child that kept its parent's sockets would hide the parent's death.
 *
 * Every descriptor made here is close-on-exec and non-blocking, and is closed with tutti_fd_close. None is 0, 1 or 2.
 * Functions that return one give -1 and set errno on failure. */
#ifndef TUTTI_COMMON_DESCRIPTOR_H
#define TUTTI_COMMON_DESCRIPTOR_H

/* Where the program has closed stdin, stdout or stderr, the next descriptor that anyone opens would take that number,
 * and get what is printed. This fills the gaps with placeholders, on which reads and writes fail with EBADF as before,
 * and which exec closes. Call it before opening a descriptor in another way, or before another library does. */
void tutti_fd_reserve_standard(void);
/* Gives a descriptor that was opened a moment ago another number, if it has one of those three. -1 passes through. */
int tutti_fd_avoid_standard(int fd);

int tutti_fd_socket(int family, int type);
int tutti_fd_accept(int listener);
/* Takes over a descriptor made elsewhere, and may give it another number. -1 passes through. */
int tutti_fd_adopt(int fd);
/* Closes a descriptor, unless it is -1, and preserves errno. */
void tutti_fd_close(int fd);

/* Works like strerror, but never reads the environment, so that any thread may call it. */
const char *tutti_errno_text(int error);

#endif
