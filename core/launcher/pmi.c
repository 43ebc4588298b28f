/* Version 1 of PMI: lines of text on the socket PMI_FD, which MPICH's mpiexec and srun --mpi=pmi2 both answer. */
#include "core/launcher/exchange.h"
#include "core/launcher/job.h"
#include "core/util/system.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LINE_BYTES = 1024, SPACE_BYTES = 257 };

static struct {
    pid_t owner; /* 0 until it has begun */
    int fd;
    ino_t socket;
    char space[SPACE_BYTES];
} session;

struct dialog {
    int64_t deadline;
    int error;
    char answer[LINE_BYTES];
};

/* The value is empty if the answer has no such field. */
static void read_field(const struct dialog *dialog, const char *name, char *value, size_t size) {
    const char *start = strstr(dialog->answer, name);
    start = start ? start + strlen(name) : "";
    snprintf(value, size, "%.*s", (int)strcspn(start, " "), start);
}

/* Sends a command and reads its answer. It does nothing after an error. */
TUTTI_PRINTF(3) static void ask(struct dialog *dialog, const char *expected, const char *format, ...) {
    char line[LINE_BYTES], field[32];
    TUTTI_FORMAT(line, sizeof line, format);
    if (dialog->error)
        return;
    size_t length = 0;
    dialog->error = tutti_exchange_bytes(session.fd, line, strlen(line), true, dialog->deadline);
    while (!dialog->error && length < sizeof dialog->answer - 1 &&
           !(dialog->error = tutti_exchange_bytes(session.fd, &dialog->answer[length], 1, false, dialog->deadline)) &&
           dialog->answer[length] != '\n')
        length++;
    dialog->answer[length] = '\0';
    read_field(dialog, "cmd=", field, sizeof field);
    bool is_expected = strcmp(field, expected) == 0;
    read_field(dialog, " rc=", field, sizeof field);
    if (!dialog->error && (!is_expected || strtol(field, NULL, 10)))
        dialog->error = EPROTO;
}

/* The program may have closed the socket, and have another by that number. */
static void end_session(void) {
    struct stat status;
    if (session.owner == getpid() && fstat(session.fd, &status) == 0 && status.st_ino == session.socket)
        ask(&(struct dialog){.deadline = tutti_deadline(1)}, "finalize_ack", "cmd=finalize\n");
}

static void begin_session(struct dialog *dialog, int fd) {
    struct stat status;
    session.fd = fd;
    dialog->error = fstat(fd, &status) ? errno : 0;
    if (dialog->error)
        return;
    session.socket = status.st_ino;
    ask(dialog, "response_to_init", "cmd=init pmi_version=1 pmi_subversion=1\n");
    ask(dialog, "my_kvsname", "cmd=get_my_kvsname\n");
    read_field(dialog, " kvsname=", session.space, sizeof session.space);
    if (!dialog->error && atexit(end_session) == 0)
        session.owner = getpid();
}

ncclResult_t tutti_pmi_exchange(struct tutti_exchange *exchange) {
    struct dialog dialog = {.deadline = exchange->deadline};
    int64_t fd;
    ncclResult_t result = tutti_job_number("PMI_FD", 0, INT_MAX, &fd);
    if (result)
        return result;
    if (!session.owner)
        begin_session(&dialog, (int)fd);
    if (exchange->rank == 0)
        ask(&dialog, "put_result", "cmd=put kvsname=%s key=%s value=%s\n", session.space, exchange->key,
            exchange->value);
    ask(&dialog, "barrier_out", "cmd=barrier_in\n");
    if (exchange->rank != 0) {
        ask(&dialog, "get_result", "cmd=get kvsname=%s key=%s\n", session.space, exchange->key);
        read_field(&dialog, " value=", exchange->value, sizeof exchange->value);
    }
    if (!dialog.error)
        return ncclSuccess;
    session.socket = 0; /* skips the finalize at exit, which would say that all is well */
    return tutti_exchange_fail(exchange, "PMI_FD, which serves one program for each rank", dialog.error);
}
