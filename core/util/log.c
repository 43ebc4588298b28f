#include "core/util/log.h"

#include "core/util/system.h"
#include "core/util/terms.h"
#include "plugins/common/descriptor.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

static atomic_int threshold = NCCL_LOG_WARN;
static _Thread_local char thread_error[TUTTI_MESSAGE_BYTES];

/* Under TUTTI_LOCK_LOG. */
static char process_error[TUTTI_MESSAGE_BYTES];
static char file_pattern[PATH_MAX];
static uint64_t warned[64];
static size_t warned_count;

void tutti_append(char *buffer, size_t size, const char *format, ...) {
    size_t used = strlen(buffer);
    TUTTI_FORMAT(buffer + used, size - used, format);
}

void tutti_expand_path(const char *pattern, char path[PATH_MAX]) {
    char host[HOST_NAME_MAX + 1];
    tutti_host_name(host, sizeof host);
    *path = '\0';
    for (const char *at = pattern; *at; at++) {
        if (at[0] == '%' && at[1] == '%')
            tutti_append(path, PATH_MAX, "%c", *++at);
        else if (at[0] != '%' || (at[1] != 'h' && at[1] != 'p'))
            tutti_append(path, PATH_MAX, "%c", *at);
        else if (*++at == 'h')
            tutti_append(path, PATH_MAX, "%s", host);
        else
            tutti_append(path, PATH_MAX, "%d", getpid());
    }
}

/* The file is opened for each line, so the library holds no descriptor and a forked child finds its own file. */
static int open_log_file(void) {
    char path[PATH_MAX];
    tutti_expand_path(file_pattern, path);
    tutti_fd_reserve_standard();
    return open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
}

void tutti_log_configure(ncclDebugLogLevel level, const char *file) {
    /* This runs before any plugin, launcher library or GPU runtime is loaded. None of them may get descriptor 2, or
     * messages would be written to its file. */
    tutti_fd_reserve_standard();
    threshold = (int)level;
    tutti_lock(TUTTI_LOCK_LOG);
    snprintf(file_pattern, sizeof file_pattern, "%s", file ? file : "");
    bool to_file = *file_pattern;
    int fd = to_file ? open_log_file() : -1;
    int error = errno;
    tutti_unlock(TUTTI_LOCK_LOG);
    if (fd >= 0)
        close(fd);
    else if (to_file)
        tutti_warn_once("cannot open NCCL_DEBUG_FILE=%s: %s. Messages go to stderr", file, tutti_errno_text(error));
}

/* A reader that has gone must not kill the program with SIGPIPE. */
static void write_quietly(int fd, const char *line, size_t length) {
    sigset_t pipe_signal, previous;
    sigemptyset(&pipe_signal);
    sigaddset(&pipe_signal, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_signal, &previous);
    if (TEMP_FAILURE_RETRY(write(fd, line, length)) < 0 && errno == EPIPE)
        sigtimedwait(&pipe_signal, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void print(ncclDebugLogLevel level, const char *text) {
    if ((int)level > threshold)
        return;
    int saved = errno;
    char line[TUTTI_MESSAGE_BYTES + 64];
    snprintf(line, sizeof line, "tutti[%d] %s: %s\n", getpid(), level == NCCL_LOG_WARN ? "WARN" : "INFO", text);
    tutti_lock(TUTTI_LOCK_LOG);
    int fd = *file_pattern ? open_log_file() : -1;
    tutti_unlock(TUTTI_LOCK_LOG);
    write_quietly(fd < 0 ? STDERR_FILENO : fd, line, strlen(line));
    if (fd >= 0)
        close(fd);
    errno = saved;
}

void tutti_log(ncclDebugLogLevel level, const char *format, ...) {
    if ((int)level > threshold)
        return;
    char text[TUTTI_MESSAGE_BYTES];
    TUTTI_FORMAT(text, sizeof text, format);
    print(level, text);
}

void tutti_warn_once(const char *format, ...) {
    if (NCCL_LOG_WARN > threshold)
        return;
    char text[TUTTI_MESSAGE_BYTES];
    TUTTI_FORMAT(text, sizeof text, format);
    uint64_t hash = tutti_hash_text(0, text);
    bool seen = false;
    tutti_lock(TUTTI_LOCK_LOG);
    for (size_t i = 0; i < TUTTI_LENGTH(warned); i++)
        seen |= warned[i] == hash;
    if (!seen)
        warned[warned_count++ % TUTTI_LENGTH(warned)] = hash;
    tutti_unlock(TUTTI_LOCK_LOG);
    if (!seen)
        print(NCCL_LOG_WARN, text);
}

void tutti_report(const char *format, ...) {
    char text[TUTTI_MESSAGE_BYTES];
    TUTTI_FORMAT(text, sizeof text, format);
    tutti_set_last_error(text);
    print(NCCL_LOG_WARN, text);
}

void tutti_set_last_error(const char *text) {
    /* `text` may be the buffer that tutti_last_error returned. */
    size_t length = strnlen(text, sizeof thread_error - 1);
    memmove(thread_error, text, length);
    thread_error[length] = '\0';
    tutti_lock(TUTTI_LOCK_LOG);
    memcpy(process_error, thread_error, sizeof process_error);
    tutti_unlock(TUTTI_LOCK_LOG);
}

const char *tutti_last_error(void) {
    static _Thread_local char copy[TUTTI_MESSAGE_BYTES];
    if (*thread_error)
        return thread_error;
    tutti_lock(TUTTI_LOCK_LOG);
    memcpy(copy, process_error, sizeof copy);
    tutti_unlock(TUTTI_LOCK_LOG);
    return copy;
}
