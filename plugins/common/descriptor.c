#include "plugins/common/descriptor.h"

#include "plugins/common/array.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <unistd.h>

/* Held from making a descriptor until it is recorded, so that no fork falls in between. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t fork_hooks = PTHREAD_ONCE_INIT;
static bool *owned; /* by descriptor number */
static size_t capacity;

static void lock_table(void) {
    pthread_mutex_lock(&lock);
}

static void unlock_table(void) {
    pthread_mutex_unlock(&lock);
}

static void drop_in_child(void) {
    for (size_t fd = 0; fd < capacity; fd++) {
        if (owned[fd])
            close((int)fd);
        owned[fd] = false;
    }
    unlock_table();
}

static void install_fork_hooks(void) {
    pthread_atfork(lock_table, unlock_table, drop_in_child);
}

void tutti_fd_reserve_standard(void) {
    int saved = errno;
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++) {
        int placeholder = fcntl(fd, F_GETFD) < 0 ? open("/dev/null", O_PATH | O_CLOEXEC) : -1;
        if (placeholder > STDERR_FILENO) /* another thread has filled the gap */
            close(placeholder);
    }
    errno = saved;
}

int tutti_fd_avoid_standard(int fd) {
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    tutti_fd_reserve_standard();
    return moved;
}

static void begin_record(void) {
    tutti_fd_reserve_standard();
    pthread_once(&fork_hooks, install_fork_hooks);
    lock_table();
}

static int end_record(int fd) {
    fd = tutti_fd_avoid_standard(fd);
    if (fd >= 0 && !TUTTI_RESERVE(owned, capacity, fd + 1)) {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    if (fd >= 0)
        owned[fd] = true;
    unlock_table();
    return fd;
}

int tutti_fd_socket(int family, int type) {
    begin_record();
    return end_record(socket(family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

int tutti_fd_accept(int listener) {
    begin_record();
    return end_record(accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
}

int tutti_fd_adopt(int fd) {
    if (fd < 0)
        return -1;
    begin_record();
    return end_record(fd);
}

void tutti_fd_close(int fd) {
    if (fd < 0)
        return;
    int saved = errno;
    lock_table();
    if ((size_t)fd < capacity)
        owned[fd] = false;
    close(fd);
    unlock_table();
    errno = saved;
}

const char *tutti_errno_text(int error) {
    if (error == EMFILE)
        return "Too many open files (raise `ulimit -n`)";
#if __GLIBC__ > 2 || __GLIBC_MINOR__ >= 32
    const char *text = strerrordesc_np(error);
    return text ? text : "Unknown error";
#else
    return strerror(error);
#endif
}
