#include "core/transport/inbox.h"

#include "core/util/ipc_socket.h"
#include "core/util/system.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_SILENT = 64 };

struct note {
    struct tutti_secret secret;
    struct tutti_parcel_name name;
};

struct tutti_parcel {
    struct tutti_parcel *next;
    int connection; /* -1 once the note has come */
    struct tutti_parcel_name name;
    struct tutti_mapping mapping;
};

void tutti_inbox_open(struct tutti_inbox *inbox, int rank, struct tutti_card *card) {
    uint64_t hash = 0;
    int listener = -1;
    *inbox = (struct tutti_inbox){.secret = card->contact.secret, .lock = PTHREAD_MUTEX_INITIALIZER};
    int error = tutti_random(&hash, sizeof hash) ? EIO : tutti_ipc_try_listen(rank, hash | 1, &listener);
    inbox->listener = tutti_fd_adopt(listener);
    card->inbox = inbox->listener < 0 ? 0 : hash | 1;
    if (!card->inbox)
        tutti_warn_once("shared memory is not used, since a Unix socket cannot be opened: %s",
                        tutti_errno_text(error ? error : errno));
}

void tutti_mapping_release(struct tutti_mapping *mapping) {
    if (mapping->start)
        munmap(mapping->start, mapping->size);
    mapping->start = NULL;
}

static void discard(struct tutti_parcel **link) {
    struct tutti_parcel *parcel = *link;
    *link = parcel->next;
    tutti_fd_close(parcel->connection);
    tutti_mapping_release(&parcel->mapping);
    free(parcel);
}

void tutti_inbox_close(struct tutti_inbox *inbox) {
    while (inbox->parcels)
        discard(&inbox->parcels);
    tutti_fd_close(inbox->listener);
    inbox->listener = -1;
}

int tutti_inbox_post(const struct tutti_card *to, int to_rank, struct tutti_parcel_name name, int fd) {
    return tutti_ipc_try_send(to_rank, to->inbox, &(struct note){to->contact.secret, name}, sizeof(struct note), fd);
}

/* The inbox is full only until the receiver's watcher gets its turn. */
int tutti_inbox_post_patiently(const struct tutti_card *to, int to_rank, struct tutti_parcel_name name, int fd) {
    int64_t deadline = tutti_now() + TUTTI_SECOND;
    int error;
    while ((error = tutti_inbox_post(to, to_rank, name, fd)) == EAGAIN && tutti_now() < deadline)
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

/* False if the parcel is worthless. */
static bool unpack(const struct tutti_inbox *inbox, struct tutti_parcel *parcel) {
    struct note note;
    int fd = -1;
    int error = parcel->connection < 0 ? EAGAIN : tutti_ipc_try_receive(parcel->connection, &note, sizeof note, &fd);
    if (error)
        return error == EAGAIN;
    tutti_fd_close(parcel->connection);
    parcel->connection = -1;
    parcel->name = note.name;
    bool mapped = tutti_secrets_match(&note.secret, &inbox->secret) && map(fd, note.name.writable, &parcel->mapping);
    close(fd);
    return mapped;
}

/* Each parcel is unpacked as it is accepted, so that a crowd of senders needs no crowd of descriptors. */
static void collect(struct tutti_inbox *inbox) {
    int silent = 0;
    for (struct tutti_parcel **link = &inbox->parcels; *link;) {
        if (unpack(inbox, *link) && ((*link)->connection < 0 || ++silent <= MAX_SILENT))
            link = &(*link)->next;
        else
            discard(link);
    }
    for (int error = 0; !error || error == EACCES;) {
        struct tutti_parcel *parcel = malloc(sizeof *parcel);
        if (!parcel)
            return;
        *parcel = (struct tutti_parcel){.next = inbox->parcels, .connection = -1};
        inbox->parcels = parcel;
        error = tutti_ipc_try_accept(inbox->listener, &parcel->connection, &parcel->mapping.owner);
        if (error || !unpack(inbox, parcel))
            discard(&inbox->parcels);
    }
}

bool tutti_inbox_take(struct tutti_inbox *inbox, struct tutti_parcel_name name, struct tutti_mapping *mapping) {
    pthread_mutex_lock(&inbox->lock);
    collect(inbox);
    struct tutti_parcel **link = &inbox->parcels;
    while (*link && (!(*link)->mapping.start || memcmp(&(*link)->name, &name, sizeof name) != 0))
        link = &(*link)->next;
    bool found = *link != NULL;
    if (found) {
        *mapping = (*link)->mapping;
        (*link)->mapping.start = NULL;
        discard(link);
    }
    pthread_mutex_unlock(&inbox->lock);
    return found;
}
