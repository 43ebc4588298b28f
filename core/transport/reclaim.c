#include "core/transport/reclaim.h"

#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define RETRY_INTERVAL (250 * TUTTI_MILLISECOND)

struct waiting_file {
    struct waiting_file *next;
    int fd;
};

/* Under TUTTI_LOCK_MEMORY. A forked child starts afresh, since it has neither the thread nor the descriptors. */
static struct backlog {
    unsigned fork_depth;
    bool has_thread;
    size_t count;
    struct waiting_file *files;
} backlog;

static void lock_backlog(void) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    if (backlog.fork_depth == tutti_fork_depth)
        return;
    for (struct waiting_file *file; (file = backlog.files); free(file))
        backlog.files = file->next;
    backlog = (struct backlog){.fork_depth = tutti_fork_depth};
}

int tutti_reclaim_prepare(int mapped_fd) {
    char path[64];
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", mapped_fd);
    int fd = flock(mapped_fd, LOCK_SH | LOCK_NB) == 0 ? tutti_fd_adopt(open(path, O_RDWR | O_CLOEXEC)) : -1;
    tutti_fd_close(mapped_fd);
    return fd;
}

static bool try_to_reclaim(int fd) {
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return false;
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, lseek(fd, 0, SEEK_END));
    tutti_fd_close(fd);
    return true;
}

/* A large hole takes long, so the files are tried without the lock. */
static void *outwait_children(void *unused) {
    for (bool goes_on = true; goes_on;) {
        tutti_sleep(RETRY_INTERVAL);
        lock_backlog();
        struct waiting_file *untried = backlog.files;
        backlog.files = NULL;
        tutti_unlock(TUTTI_LOCK_MEMORY);
        for (struct waiting_file *file; (file = untried);) {
            untried = file->next;
            bool reclaimed = try_to_reclaim(file->fd);
            lock_backlog();
            if (reclaimed) {
                backlog.count--;
                free(file);
            } else {
                file->next = backlog.files;
                backlog.files = file;
            }
            goes_on = backlog.count > 0;
            backlog.has_thread = goes_on;
            tutti_unlock(TUTTI_LOCK_MEMORY);
        }
    }
    return NULL;
}

/* If it cannot wait, the pages go when the peers' mappings do. */
void tutti_reclaim(int fd) {
    if (try_to_reclaim(fd))
        return;
    pthread_t thread;
    struct waiting_file *file = malloc(sizeof *file);
    lock_backlog();
    if (file && !backlog.has_thread && !tutti_thread_start(&thread, "tutti-reclaim", outwait_children, NULL)) {
        pthread_detach(thread);
        backlog.has_thread = true;
    }
    if (file && backlog.has_thread) {
        *file = (struct waiting_file){backlog.files, fd};
        backlog.files = file;
        backlog.count++;
    } else {
        free(file);
        tutti_fd_close(fd);
    }
    tutti_unlock(TUTTI_LOCK_MEMORY);
}

size_t tutti_reclaim_backlog(void) {
    lock_backlog();
    size_t count = backlog.count;
    tutti_unlock(TUTTI_LOCK_MEMORY);
    return count;
}
