/* Parts of a test that run in a forked child, where cmocka's assertions still work: one that fails ends the child. */
#ifndef TUTTI_TESTS_FORKED_H
#define TUTTI_TESTS_FORKED_H

#include <sys/types.h>

/* The child is killed when the test ends. */
pid_t start_child(void (*body)(void *), void *argument);
/* Waits, and fails the test unless the child's body returned. Gives what the child wrote to stderr. */
char *finish_child(pid_t child);
char *run_child(void (*body)(void *), void *argument);
/* In a child, gives what it has written to stderr so far. */
char *read_own_stderr(void);
/* For a child in which another library is known to leak. */
void overlook_leaks(void);

/* Makes it fail with EPERM, for the calling thread and those that it starts. */
void forbid_system_call(unsigned system_call);

/* Of this process. */
int count_descriptors(void);

#endif
