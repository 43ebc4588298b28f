#include "core/mem/fd_socket.h"

#include "core/util/system.h"
#include "core/util/unix_socket.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_SILENT = 64 };

struct message {
    struct tutti_secret secret;
    struct tutti_fd_name name;
};

struct tutti_passed_fd {
    TAILQ_ENTRY(tutti_passed_fd) node;
    int connection; /* the accepted socket; -1 once its message has come */
    int fd;         /* if it is kept unmapped; or -1 */
    struct tutti_fd_name name;
    struct tutti_mapping mapping;
};

void tutti_fd_socket_open(struct tutti_fd_socket *fd_socket, int rank, struct tutti_peer_info *info) {
    uint64_t hash = 0;
    int listener = -1;
    *fd_socket = (struct tutti_fd_socket){.secret = info->contact.secret, .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&fd_socket->passed);
    int error = tutti_random(&hash, sizeof hash) ? EIO : tutti_ipc_try_listen(rank, hash | 1, &listener);
    fd_socket->listener = tutti_fd_adopt(listener);
    info->fd_socket = fd_socket->listener < 0 ? 0 : hash | 1;
    if (!info->fd_socket)
        tutti_warn_once("shared memory is not used, since a Unix socket cannot be opened: %s",
                        tutti_errno_text(error ? error : errno));
}

void tutti_mapping_release(struct tutti_mapping *mapping) {
    if (mapping->start)
        munmap(mapping->start, mapping->size);
    mapping->start = NULL;
}

static void discard(struct tutti_fd_socket *fd_socket, struct tutti_passed_fd *entry) {
    TAILQ_REMOVE(&fd_socket->passed, entry, node);
    tutti_fd_close(entry->connection);
    tutti_fd_close(entry->fd);
    tutti_mapping_release(&entry->mapping);
    free(entry);
}

void tutti_fd_socket_close(struct tutti_fd_socket *fd_socket) {
    TUTTI_FOR_EACH_SAFE (entry, &fd_socket->passed, node)
        discard(fd_socket, entry);
    tutti_fd_close(fd_socket->listener);
    fd_socket->listener = -1;
}

int tutti_fd_socket_post(const struct tutti_peer_info *to, int to_rank, struct tutti_fd_name name, int fd) {
    return tutti_ipc_try_send(to_rank, to->fd_socket, &(struct message){to->contact.secret, name},
                              sizeof(struct message), fd);
}

/* The receiver's backlog is full only until its control thread gets a turn. */
int tutti_fd_socket_post_retrying(const struct tutti_peer_info *to, int to_rank, struct tutti_fd_name name, int fd) {
    int64_t deadline = tutti_now() + TUTTI_SECOND;
    int error;
    while ((error = tutti_fd_socket_post(to, to_rank, name, fd)) == EAGAIN && tutti_now() < deadline)
        tutti_sleep(TUTTI_MILLISECOND);
    return error;
}

static bool map(int fd, bool writable, struct tutti_mapping *mapping) {
    struct stat status;
    if (fstat(fd, &status) != 0)
        return false;
    void *start = mmap(NULL, (size_t)status.st_size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (start == MAP_FAILED)
        return false;
    mapping->start = start;
    mapping->size = (size_t)status.st_size;
    madvise(start, mapping->size, MADV_DONTFORK);
    return true;
}

/* Receives and maps the descriptor, if it has come. Returns false if the entry is to be discarded. */
static bool unpack(const struct tutti_fd_socket *fd_socket, struct tutti_passed_fd *entry) {
    struct message message;
    int fd = -1;
    int error =
        entry->connection < 0 ? EAGAIN : tutti_ipc_try_receive(entry->connection, &message, sizeof message, &fd);
    if (error)
        return error == EAGAIN;
    tutti_fd_close(entry->connection);
    entry->connection = -1;
    entry->name = message.name;
    const bool is_trusted = tutti_secrets_match(&message.secret, &fd_socket->secret);
    if (is_trusted && message.name.conn_index == TUTTI_FD_UNMAPPED)
        return (entry->fd = tutti_fd_adopt(fd)) >= 0;
    bool mapped = is_trusted && map(fd, message.name.writable, &entry->mapping);
    close(fd);
    return mapped;
}

static struct tutti_passed_fd *find(const struct tutti_fd_socket *fd_socket, const struct tutti_fd_name *name) {
    struct tutti_passed_fd *entry = TAILQ_FIRST(&fd_socket->passed);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that TAILQ_REMOVE updates the head */
    while (entry && (entry->connection >= 0 || memcmp(&entry->name, name, sizeof *name) != 0))
        entry = TAILQ_NEXT(entry, node);
    return entry;
}

/* Each descriptor is mapped and closed as it is accepted, so that many senders do not take many descriptors. For the
 * same reason, accepting stops once `last` has come, unless that is null. */
static void collect(struct tutti_fd_socket *fd_socket, const struct tutti_fd_name *last) {
    int silent = 0;
    TUTTI_FOR_EACH_SAFE (entry, &fd_socket->passed, node)
        if (!unpack(fd_socket, entry) || (entry->connection >= 0 && ++silent > MAX_SILENT))
            discard(fd_socket, entry);
    for (int error = 0; (!error || error == EACCES) && !(last && find(fd_socket, last));) {
        struct tutti_passed_fd *entry = malloc(sizeof *entry);
        if (!entry)
            return;
        *entry = (struct tutti_passed_fd){.connection = -1, .fd = -1};
        TAILQ_INSERT_HEAD(&fd_socket->passed, entry, node);
        error = tutti_ipc_try_accept(fd_socket->listener, &entry->connection, &entry->mapping.owner);
        if (error || !unpack(fd_socket, entry))
            discard(fd_socket, entry);
    }
}

bool tutti_fd_socket_take(struct tutti_fd_socket *fd_socket, struct tutti_fd_name name, struct tutti_mapping *mapping) {
    pthread_mutex_lock(&fd_socket->lock);
    collect(fd_socket, NULL);
    struct tutti_passed_fd *entry = find(fd_socket, &name);
    bool found = entry != NULL;
    if (found) {
        *mapping = entry->mapping;
        entry->mapping.start = NULL;
        discard(fd_socket, entry);
    }
    pthread_mutex_unlock(&fd_socket->lock);
    return found;
}

int tutti_fd_socket_take_fd(struct tutti_fd_socket *fd_socket, struct tutti_fd_name name) {
    pthread_mutex_lock(&fd_socket->lock);
    collect(fd_socket, &name);
    struct tutti_passed_fd *entry = find(fd_socket, &name);
    const int fd = entry ? entry->fd : -1;
    if (entry) {
        entry->fd = -1;
        discard(fd_socket, entry);
    }
    pthread_mutex_unlock(&fd_socket->lock);
    return fd;
}
