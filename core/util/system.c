#include "core/util/system.h"

#include "core/util/log.h"
#include "core/util/terms.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <unistd.h>

ncclResult_t tutti_random(void *bytes, size_t size) {
    if (getentropy(bytes, size) != 0)
        return TUTTI_FAIL(ncclSystemError, "cannot get random bytes: %s", tutti_errno_text(errno));
    return ncclSuccess;
}

uint64_t tutti_hash(uint64_t seed, const void *bytes, size_t size) {
    uint64_t hash = (seed + size + 1) * TUTTI_HASH_MIXER;
    for (size_t i = 0; i < size; i++) {
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * TUTTI_HASH_MIXER;
        hash ^= hash >> 29;
    }
    return hash;
}

uint64_t tutti_hash_text(uint64_t seed, const char *text) {
    return tutti_hash(seed, text, text ? strlen(text) : 0);
}

void tutti_host_name(char *name, size_t size) {
    char full[HOST_NAME_MAX + 1] = "";
    gethostname(full, sizeof full - 1);
    snprintf(name, size, "%.*s", (int)strcspn(full, "."), full);
}

bool tutti_read_line(char *line, size_t size, const char *path_format, ...) {
    char path[PATH_MAX];
    TUTTI_FORMAT(path, sizeof path, path_format);
    FILE *file = fopen(path, "re");
    bool is_read = file && fgets(line, (int)size, file);
    if (file)
        fclose(file);
    return is_read;
}

/* The file reads "PID (NAME) STATE PARENT ...", where NAME may hold anything. */
struct tutti_process_stat tutti_process_stat(int pid) {
    char path[64], text[256] = "";
    snprintf(path, sizeof path, pid ? "/proc/%d/stat" : "/proc/self/stat", pid);
    FILE *file = fopen(path, "re");
    const char *name_end = file ? memrchr(text, ')', fread(text, 1, sizeof text - 4, file)) : NULL;
    if (file)
        fclose(file);
    return name_end ? (struct tutti_process_stat){name_end[2], (int)strtol(name_end + 3, NULL, 10)}
                    : (struct tutti_process_stat){0};
}

struct thread_body {
    void *(*run)(void *);
    void *argument;
};

static _Thread_local bool is_library_thread;

bool tutti_on_library_thread(void) {
    return is_library_thread;
}

static void *enter_thread(void *argument) {
    struct thread_body body = *(struct thread_body *)argument;
    free(argument);
    is_library_thread = true;
    return body.run(body.argument);
}

ncclResult_t tutti_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    struct thread_body *body = malloc(sizeof *body);
    if (!body)
        return TUTTI_OUT_OF_MEMORY("a thread");
    *body = (struct thread_body){run, argument};
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(thread, NULL, enter_thread, body);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error) {
        free(body);
        return TUTTI_FAIL(ncclSystemError, "cannot start the thread %s: %s", name, tutti_errno_text(error));
    }
    pthread_setname_np(*thread, name);
    return ncclSuccess;
}

ncclResult_t tutti_doorbell_open(int *doorbell) {
    *doorbell = tutti_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    return *doorbell < 0 ? TUTTI_FAIL(ncclSystemError, "cannot make an eventfd: %s", tutti_errno_text(errno))
                         : ncclSuccess;
}

void tutti_doorbell_ring(int doorbell) {
    eventfd_write(doorbell, 1);
}

void tutti_doorbell_clear(int doorbell) {
    eventfd_t rings;
    eventfd_read(doorbell, &rings);
}

unsigned tutti_fork_depth;
static pthread_mutex_t locks[TUTTI_LOCK_COUNT];
static pthread_once_t locks_made = PTHREAD_ONCE_INIT;

static void reset_locks(void) {
    for (int i = 0; i < TUTTI_LOCK_COUNT; i++)
        pthread_mutex_init(&locks[i], NULL);
    locks[TUTTI_LOCK_ENVIRONMENT] = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
}

/* The locks are not taken before a fork, since a plugin's init may fork while one is held. */
static void enter_child(void) {
    tutti_fork_depth++;
    reset_locks();
}

static void make_locks(void) {
    reset_locks();
    pthread_atfork(NULL, NULL, enter_child);
}

void tutti_lock(enum tutti_lock lock) {
    pthread_once(&locks_made, make_locks);
    pthread_mutex_lock(&locks[lock]);
}

void tutti_unlock(enum tutti_lock lock) {
    pthread_mutex_unlock(&locks[lock]);
}
