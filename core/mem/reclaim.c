#include "core/mem/reclaim.h"

#include "core/util/list.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#define RETRY_INTERVAL (250 * TUTTI_MILLISECOND)

struct waiting_file {
    TAILQ_ENTRY(waiting_file) node;
    int fd;
};

/* TUTTI_LOCK_MEMORY guards it. A forked child starts afresh, since it has neither the thread nor the descriptors. */
static struct backlog {
    unsigned fork_depth;
    bool has_thread;
    size_t count;
    TAILQ_HEAD(, waiting_file) files;
} backlog = {.files = TAILQ_HEAD_INITIALIZER(backlog.files)};

static void lock_backlog(void) {
    tutti_lock(TUTTI_LOCK_MEMORY);
    if (backlog.fork_depth == tutti_fork_depth)
        return;
    TUTTI_FREE_ALL(&backlog.files, node);
    backlog = (struct backlog){.fork_depth = tutti_fork_depth, .files = TAILQ_HEAD_INITIALIZER(backlog.files)};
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

/* Punching a large hole takes long, so the files are tried without the lock. */
static void *outwait_children(void *unused) {
    for (size_t left = 1; left;) {
        tutti_sleep(RETRY_INTERVAL);
        lock_backlog();
        for (size_t untried = backlog.count; untried; untried--) {
            struct waiting_file *file = TUTTI_POP(&backlog.files, node);
            tutti_unlock(TUTTI_LOCK_MEMORY);
            bool reclaimed = !file || try_to_reclaim(file->fd);
            lock_backlog();
            backlog.count -= reclaimed;
            if (reclaimed)
                free(file);
            else
                TAILQ_INSERT_TAIL(&backlog.files, file, node);
        }
        backlog.has_thread = (left = backlog.count) > 0;
        tutti_unlock(TUTTI_LOCK_MEMORY);
    }
    return NULL;
}

/* If the file cannot be queued for the thread, its pages are freed when the peers unmap it. */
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
        file->fd = fd;
        TAILQ_INSERT_TAIL(&backlog.files, file, node);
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
